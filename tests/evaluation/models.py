"""Tiny checkpoints with a tokenizer of whole words."""

import functools

import numpy as np
import tokenizers
import transformers

from tests import tiny

WORDS = [f"w{index}" for index in range(tiny.VOCABULARY - 4)]
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}


def words(count, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, count))


def with_tokenizer(model, template="$A"):
    """The model, a folder that holds it, and its tokenizer."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", "<mask>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", mask_token="<mask>"
    )
    folder = tiny.save(model)
    tokenizer.save_pretrained(folder)
    return model, folder, tokenizer


@functools.cache
def llama():
    return with_tokenizer(tiny.llama()[0], "<s> $A")


@functools.cache
def t5():
    model = tiny.build("T5ForConditionalGeneration", **T5)
    for name, parameter in model.named_parameters():
        # T5 does not scale its scores, so large queries would make attention one-hot.
        if name.endswith("Attention.q.weight"):
            parameter *= T5["d_kv"] ** -0.5
    return with_tokenizer(model, "$A </s>")


@functools.cache
def bert():
    return with_tokenizer(tiny.build("BertForMaskedLM", **BERT), "<s> $A </s>")
