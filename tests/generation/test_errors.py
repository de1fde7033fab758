import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
import jquant.generation
from jquant.errors import InputError, LogitsError
from tests import tiny
from tests.generation import models
from tests.generation.models import IDS, PROMPTS, model, slow


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": None}, "needs input_ids"),
        ({"input_ids": [[]]}, "empty"),
        ({"attention_mask": np.zeros_like(IDS)}, "Row 0 is empty"),
        ({"input_ids": [[5, 131]]}, "131, which is outside the vocabulary"),
        ({"input_ids": [[5, -1]]}, "-1, which is outside the vocabulary"),
        ({"max_new_tokens": 84}, "past the model's position table of 96"),
        ({"max_length": 97}, "past the model's position table of 96"),
        ({"min_new_tokens": 90}, "past the model's position table of 96"),
        ({"input_ids": tiny.token_ids(1, 96)}, "past the model's position table of 96"),
        ({"max_length": 13}, "pass max_new_tokens"),
        ({"max_new_tokens": -1}, "max_new_tokens must be a whole number"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be a whole number"),
        ({"max_tokens": 5}, "no option max_tokens"),
        ({"typical_p": 0.5}, "no option typical_p"),
        ({"output_scores": True}, "pass output_logprobs=True"),
        ({"do_sample": "no"}, "do_sample must be False or True"),
        ({"do_sample": True, "temperature": -1}, "temperature must be 0 or more"),
        ({"do_sample": True, "temperature": float("nan")}, "temperature must be 0 or more"),
        ({"do_sample": True, "top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"do_sample": True, "min_p": "0.1"}, "min_p must be from 0 to 1"),
        ({"do_sample": True, "num_beams": 2, "num_return_sequences": 3}, "raise num_beams"),
        ({"stop_strings": "a"}, "also pass `tokenizer`"),
        ({"stop_strings": ["a", ""]}, "stop_strings must be a non-empty string"),
        ({"stop_strings": [5]}, "stop_strings must be a non-empty string"),
        ({"stop_strings": "a", "tokenizer": "gpt2"}, "must be the model's tokenizer, not a str"),
        ({"prompt_cache": {}}, "must be a jquant.PromptCache"),
        ({"prompt_lookup_num_tokens": 63}, "whole number from 0 to 62"),
        ({"prompt_lookup_num_tokens": 3, "num_beams": 2}, "pass num_beams=1"),
        ({"prompt_lookup_num_tokens": 3, "assistant_model": "small"}, "not both"),
        ({"max_matching_ngram_size": 3}, "also pass prompt_lookup_num_tokens"),
        ({"num_assistant_tokens": 3}, "also pass assistant_model"),
        ({"assistant_model": "small"}, "assistant_model needs a loaded model"),
        ({"temperature": 0.5}, "also pass do_sample=True"),
        ({"length_penalty": 2}, "also pass num_beams"),
        ({"num_beams": 0}, "num_beams must be a whole number from 1"),
        ({"num_beams": 2, "early_stopping": "always"}, "early_stopping must be False or True or 'never'"),
        ({"num_beams": 2, "num_return_sequences": 3}, "raise num_beams"),
        ({"num_return_sequences": 2}, "pass do_sample=True"),
        ({"repetition_penalty": 0}, "repetition_penalty must be more than 0"),
        ({"bad_words_ids": [5]}, "list of non-empty lists"),
        ({"bad_words_ids": [[]]}, "list of non-empty lists"),
        ({"bad_words_ids": [[5, 131]]}, "bad_words_ids holds 131"),
        ({"forced_eos_token_id": 131}, "forced_eos_token_id holds 131"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
        ({"cache_dtype": "int4"}, "cache_dtype must be int8 or"),
        ({"seed": 1.5}, "seed must be a whole number"),
        ({"key": 1}, "for a number, pass `seed`"),
        ({"seed": 1, "key": np.zeros(2, np.uint32)}, "not both"),
        ({"logits_processor": abs}, "must be a list"),
        ({"logits_processor": [lambda history, logits: logits[0]]}, "must return logits of shape"),
        ({"decoder_input_ids": IDS}, "Only encoder-decoder models take decoder_input_ids"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        jquant.generate(model("learned"), **{"input_ids": IDS} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": tiny.token_ids(1, 65)}, "position table of 64"),
        ({"max_new_tokens": 64}, "position table of 64"),
        ({"decoder_input_ids": IDS[:2]}, "has 3 rows, but decoder_input_ids has 2"),
        ({"decoder_input_ids": IDS + 100}, "decoder_input_ids holds"),
        ({"decoder_start_token_id": 131}, "outside the vocabulary"),
        ({"encoder_outputs": np.zeros((3, 13, 64))}, "result of this model's `encode`"),
        ({"prompt_cache": jquant.generation.PromptCache()}, "Only decoder-only models"),
        ({"input_features": np.zeros((3, 8, 40))}, "A text model takes input_ids"),
    ],
)
def test_bad_arguments_of_an_encoder_decoder(arguments, message):
    with pytest.raises(InputError, match=message):
        jquant.generate(model("bart"), **{"input_ids": IDS} | arguments)


def test_a_model_without_a_language_head():
    with pytest.raises(InputError, match="language head"):
        jquant.generate(jquant.load(tiny.save(models.twin("rotary").model)), IDS)


def test_stream_refuses_before_it_is_read():
    with pytest.raises(InputError, match="call generate"):
        jquant.stream(model("learned"), IDS, output_logprobs=True)
    with pytest.raises(InputError, match="cannot run under jit"):
        jax.jit(lambda ids: jquant.stream(model("learned"), ids))(IDS)


def warned(ours, **arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jquant.generate(ours, **arguments, max_new_tokens=2)
    return [str(warning.message) for warning in caught if "generation settings" in str(warning.message)]


def test_what_a_checkpoint_asks_in_vain_gives_one_warning():
    configured = models.with_defaults(model("learned"), typical_p=0.5, max_time=3, num_beam_groups=1, use_cache=False)
    assert warned(configured, **PROMPTS) == [
        "The checkpoint's generation settings typical_p, max_time are not applied."
    ]
    assert "typical_p" not in warned(configured, **PROMPTS, typical_p=1.0)[0]
    assert "pass `tokenizer`" in warned(models.with_defaults(model("learned"), stop_strings=["a"]), **PROMPTS)[0]


def test_settings_of_the_prefix_warn_only_if_nobody_built_it():
    settings = {"forced_decoder_ids": [[1, 5]], "lang_to_id": {"<|en|>": 5}, "alignment_heads": [[0, 0]]}
    configured = models.with_defaults(model("bart"), **settings)
    assert warned(configured, **PROMPTS) == ["The checkpoint's generation settings forced_decoder_ids are not applied."]
    assert not warned(configured, **PROMPTS, decoder_input_ids=IDS[:, -2:])


_SEARCHES = [{}, {"do_sample": True, "seed": 0}, {"num_beams": 3}]


def spoil(value, tokens, history, logits):
    """Changes some logits of the last prompt, at the third step."""
    is_last = jnp.arange(len(logits))[:, None] >= len(logits) * 2 // 3
    return jnp.where((history.step == 2) & is_last & (jnp.arange(logits.shape[1]) < tokens), value, logits)


@pytest.mark.parametrize("search", _SEARCHES, ids=str)
@pytest.mark.parametrize(("value", "tokens"), [(np.nan, 1), (-np.nan, 1), (np.inf, 1), (-np.inf, 131)])
def test_logits_that_give_no_token_raise(search, value, tokens):
    processors = [jax.tree_util.Partial(spoil, np.float32(value), tokens)]
    options = PROMPTS | search | {"logits_processor": processors, "eos_token_id": []}
    with pytest.raises(LogitsError, match="row 2"):
        jquant.generate(model("learned"), **options)
    with pytest.raises(LogitsError, match="row 2"):
        list(jquant.stream(model("learned"), **options))


@pytest.mark.parametrize("search", [_SEARCHES[0], *map(slow, _SEARCHES[1:])], ids=str)
def test_a_model_that_gives_nan_raises_even_if_its_token_is_forced(search):
    theirs = models.build("learned")
    theirs.transformer.wte.weight[IDS[1, -3]] = np.nan
    broken, options = jquant.load(tiny.save(theirs)), search | {"max_new_tokens": 1, "forced_eos_token_id": 2}
    with pytest.raises(LogitsError, match="row 1"):
        jquant.generate(broken, **PROMPTS, **options)
    traced = jax.jit(lambda ours: jquant.generate(ours, **PROMPTS, **options))(broken)
    assert traced.sequences[:, -1].tolist() == [2, -1, 2]
