"""Tiny checkpoints with tokenizers. Each function gives a PyTorch model and its folder; leave both as they are."""

import functools
import io
import json
import string
import tempfile
import warnings
from pathlib import Path

import sentencepiece
import tokenizers
import transformers

from tests import tiny

_FOLDER = tempfile.TemporaryDirectory(prefix="jquant-tokenizers-")
_BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}{{ m.role[0] }}:{{ m.content }};"
    "{% endfor %}{{ '>' if add_generation_prompt }}"
)
SEQ2SEQ = {
    "d_model": 32,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 32),
}
BERT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}
PIECES = [(piece, -1.0) for piece in ("▁", *string.ascii_letters, ":")]


def _saved(architecture, tokenizer, **config):
    model = tiny.build(architecture, **{"vocab_size": len(tokenizer)} | config)
    folder = tiny.save(model)
    tokenizer.save_pretrained(folder)
    return model, folder


def with_files(folder, files, **config):
    """A copy of a checkpoint with these JSON files."""
    copy = tiny.edited(folder, **config)
    for name, content in files.items():
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text(json.dumps(content))
    return copy


def byte_tokenizer():
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *_BYTES])}
    return transformers.GPT2Tokenizer(
        vocabulary, [], pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="</s>"
    )


def byte_fallback_tokenizer():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁a", "a", "b", "."]
    return transformers.LlamaTokenizer({token: index for index, token in enumerate(tokens)}, [])


@functools.cache
def _sentencepiece_files(*extra):
    folder, model = Path(tempfile.mkdtemp(dir=_FOLDER.name)), io.BytesIO()
    sentences = ["the quick brown fox jumps over a lazy dog .", "a cat naps , and the dog naps on the mat ."]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=model, vocab_size=45, hard_vocab_limit=False, minloglevel=2
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = ["<pad>", "<s>", "</s>", "<unk>", *map(processor.id_to_piece, range(3, len(processor))), *extra]
    (folder / "pieces.spm").write_bytes(model.getvalue())
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    return str(folder / "pieces.spm"), str(folder / "vocab.json")


def marian_tokenizer(*tags, **languages):
    pieces, vocabulary = _sentencepiece_files(*tags)
    with warnings.catch_warnings(action="ignore"):
        return transformers.MarianTokenizer(pieces, pieces, vocabulary, **languages)


def m2m100_tokenizer():
    pieces, vocabulary = _sentencepiece_files()
    return transformers.M2M100Tokenizer(vocabulary, pieces)


def t5_tokenizer():
    return transformers.T5Tokenizer([("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *PIECES], extra_ids=0)


def word_tokenizer():
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", ":", *letters]
    return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}, do_lower_case=False)


def whisper_tokenizer():
    controls = ("startoftranscript", "en", "de", "ja", "translate", "transcribe", "startofprev", "nospeech")
    special = [f"<|{name}|>" for name in (*controls, "notimestamps")]
    vocabulary = {token: index for index, token in enumerate([*_BYTES, "<|endoftext|>", *special])}
    return transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special)


@functools.cache
def chat():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return _saved("GPT2LMHeadModel", tokenizer, **tiny.GPT2 | {"n_layer": 1, "n_positions": 48})


@functools.cache
def m2m100():
    tokenizer = m2m100_tokenizer()
    size = max(tokenizer.lang_code_to_id.values()) + 1
    settings = SEQ2SEQ | {"vocab_size": size, "max_position_embeddings": 32, "decoder_start_token_id": 2}
    return _saved("M2M100ForConditionalGeneration", tokenizer, **settings)


@functools.cache
def t5():
    presets = {
        "summarization": {"prefix": "sum: ", "max_length": 7, "min_length": 7},
        "translation_en_to_de": {"prefix": "de: ", "max_length": 6},
        "translation_en_to_fr": {"prefix": "fr: ", "max_length": 5},
    }
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    settings = sizes | {"eos_token_id": 1, "decoder_start_token_id": 0, "task_specific_params": presets}
    return _saved("T5ForConditionalGeneration", t5_tokenizer(), **settings)


@functools.cache
def bert(architecture="BertModel", labels=("LABEL_0",)):
    return _saved(architecture, word_tokenizer(), **BERT, id2label=dict(enumerate(labels)))


@functools.cache
def whisper(bands=80):
    """It hears one second at a time, and has no preprocessor file."""
    tokenizer = whisper_tokenizer()
    end, start = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|startoftranscript|>"])
    settings = SEQ2SEQ | {"decoder_layers": 2, "max_source_positions": 50, "max_target_positions": 32}
    settings |= {"num_mel_bins": bands, "vocab_size": len(tokenizer) + 51, "decoder_start_token_id": start}
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end) | {"begin_suppress_tokens": None}
    model, folder = _saved("WhisperForConditionalGeneration", tokenizer, **settings)
    return model, with_files(folder, {"generation_config.json": {"is_multilingual": True, "eos_token_id": end}})


def letter_tokenizer():
    path = Path(_FOLDER.name, "letters.json")
    path.write_text(
        json.dumps({token: index for index, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABCDE"])})
    )
    return transformers.Wav2Vec2CTCTokenizer(str(path))


_CTC = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@functools.cache
def wav2vec2():
    convs = {"conv_dim": (8, 8), "conv_kernel": (10, 4), "conv_stride": (5, 4), "num_conv_pos_embeddings": 8}
    return _saved("Wav2Vec2ForCTC", letter_tokenizer(), **_CTC, **convs, num_conv_pos_embedding_groups=2)


@functools.cache
def wav2vec2_bert():
    return _saved("Wav2Vec2BertForCTC", letter_tokenizer(), **_CTC, add_adapter=True, output_hidden_size=32)
