"""Generation, translation and summarization against transformers."""

import pytest
import torch

import jquant
from jquant.errors import InputError
from tests.pipelines import checkpoints


def reference(model, tokenizer, ids, skip=None, **options):
    sequence = model.generate(torch.tensor([ids]), do_sample=False, **options)[0]
    new = sequence[skip or (1 if model.config.is_encoder_decoder else len(ids)) :]
    return tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.fixture(scope="module")
def chat():
    return jquant.pipeline(checkpoints.chat()[1])


def test_a_list_gives_what_each_prompt_gives_alone(chat):
    model, prompts, options = checkpoints.chat()[0], ["hi", "a longer one"], {"max_new_tokens": 9}
    expected = [reference(model, chat.tokenizer, chat.tokenizer.encode(f"u:{text};>"), **options) for text in prompts]
    assert chat.task == "text-generation" and expected[0] != expected[1]
    assert chat(prompts, **options) == expected
    assert chat([{"role": "user", "content": "hi"}], **options) == expected[0]
    assert "".join(piece.text for piece in chat.stream(prompts[1], **options)) == expected[1]
    assert chat([]) == []


@pytest.mark.parametrize(("options", "reference_options"), [({}, {"max_length": 48}), ({"max_length": 14},) * 2])
def test_limits_count_each_prompts_own_length(chat, options, reference_options):
    model, prompts = checkpoints.chat()[0], ["hi", "a longer one"]
    expected = [reference(model, chat.tokenizer, chat.tokenizer.encode(text), **reference_options) for text in prompts]
    assert chat(prompts, chat=False, **options) == expected


def test_a_row_ends_at_its_end_token_whatever_pads_it(chat):
    [first] = next(chat.stream("hi", max_new_tokens=1)).tokens
    options = {"eos_token_id": first, "pad_token_id": 70, "max_new_tokens": 9}
    assert chat(["hi", "a longer one"], **options) == [chat("hi", max_new_tokens=1), chat("a longer one", **options)]


def test_a_streamed_prompt_keeps_tokens_that_are_also_padding(chat):
    options = {"chat": False, "max_new_tokens": 9, "pad_token_id": chat.tokenizer.convert_tokens_to_ids("!")}
    streamed = "".join(piece.text for piece in chat.stream("Hi! you!", **options))
    assert streamed == chat("Hi! you!", **options) != chat("Hi you", **options)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        (["a", 3], {}, "Expected a text"),
        ("a\udcff", {}, "not valid Unicode"),
        ("x" * 60, {}, "64 tokens"),
        ("a", {"target_language": "de"}, "takes no languages"),
        ("a", {"num_return_sequences": 2}, "one text for each"),
        ("a", {"output_logprobs": True}, "only text"),
        ("a", {"num_beams": "many"}, "num_beams"),
        ("a", {"min_length": "3"}, "min_length"),
        ([{"role": "user", "content": "a\udcff"}], {}, "not valid Unicode"),
        ([{"role": "tool", "content": "a"}], {}, "refuses this conversation"),
        ("a", {"max_length": 3}, "max_length is 3"),
    ],
)
def test_bad_requests_are_refused(chat, prompt, options, message):
    with pytest.raises(InputError, match=message):
        chat(prompt, **options)


def test_translation_with_language_tokens_and_beams():
    model, folder = checkpoints.m2m100()
    translate, tokenizer = jquant.pipeline(folder), checkpoints.m2m100_tokenizer()
    tokenizer.src_lang = "fr"
    # Random weights would otherwise pick the language tokens, which outnumber the others.
    others = [token for code, token in tokenizer.lang_code_to_id.items() if code != "de"]
    options = {"max_new_tokens": 8, "num_beams": 2, "suppress_tokens": others, "no_repeat_ngram_size": 1}
    ids, forced = tokenizer("the dog naps").input_ids, tokenizer.get_lang_id("de")
    expected = reference(model, tokenizer, ids, skip=2, forced_bos_token_id=forced, **options)
    options |= {"source_language": "fr", "target_language": "de"}
    assert translate.task == "translation" and expected
    assert translate("the dog naps", **options) == expected
    assert "".join(piece.text for piece in translate.stream("the dog naps", **options)) == expected


@pytest.mark.parametrize(
    ("task", "languages", "prefix", "limits"),
    [
        ("summarization", {}, "sum: ", {"max_length": 7, "min_length": 7}),
        ("translation", {"target_language": "de"}, "de: ", {"max_length": 6}),
        (None, {"source_language": "en", "target_language": "fr"}, "fr: ", {"max_length": 5}),
    ],
)
def test_presets_give_the_prefix_and_the_limits(task, languages, prefix, limits):
    model, folder = checkpoints.t5()
    write, texts = jquant.pipeline(folder, task), ["ab", "xyz Q"]
    options = {"no_repeat_ngram_size": 1, "suppress_tokens": [0, 1, 2]}
    expected = [
        reference(model, write.tokenizer, write.tokenizer.encode(prefix + t), **limits, **options) for t in texts
    ]
    assert write(texts, **languages, **options) == expected != write(texts, max_new_tokens=1, **languages, **options)
