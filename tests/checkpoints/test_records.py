"""The stand-ins that the command line uses must answer exactly as transformers' objects do."""

import platformdirs
import pytest
import transformers

from jquant.checkpoints import configs
from jquant.checkpoints.files import Files
from jquant.checkpoints.quick_config import QuickConfig
from jquant.checkpoints.quick_tokenizer import QuickTokenizer
from jquant.converters import FAMILIES
from tests.pipelines import checkpoints

TEXTS = ["a b.", "  Où est-il ?\n\n", "<s>a</s> [MASK] <|endoftext|>", "日本語 🙂 isn't , so"]
CHAT = [{"role": "system", "content": "<b> é"}, {"role": "user", "content": "a\n"}]
TEMPLATES = [
    checkpoints.TEMPLATE,
    "{{ bos_token }}\n  {% for m in messages %}\n{{ m.content }}\n{% break %}\n{% endfor %}",
    "{% set seen = namespace(n=0) %}{% for m in messages %}{% set seen.n = seen.n + 1 %}{% endfor %}{{ seen.n }}",
    # The sample that a record is checked on has one message.
    "{% if messages[1] %}{% set seen = namespace(_n=0) %}{% endif %}a",
    "{% set seen = namespace() %}{% if messages[1] %}{% set seen._n = 0 %}{% endif %}a",
    "{% if messages[1] %}{{ dict.keys({'a': 1}) }}{% endif %}a",
    "{% for m in messages %}{{ m | tojson }}{% endfor %}",
    "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
    "{% if messages | length > 1 %}{{ raise_exception('one at a time') }}{% endif %}{{ tools is none }}",
]


@pytest.fixture(autouse=True)
def as_command_line(monkeypatch, tmp_path):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(configs, "_is_only_user", True)


def loaded_twice(source):
    return [configs.load_tokenizer(Files.locate(source)) for _ in range(2)]


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error), str(error)


def common_answers(tokenizer):
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    found = [len(tokenizer), tokenizer.get_vocab(), tokenizer.all_special_ids, tokenizer.model_max_length]
    found += [tokenizer.eos_token_id, tokenizer.mask_token, hasattr(tokenizer, "set_src_lang_special_tokens")]
    for batch in (TEXTS, pairs):
        found += [
            dict(tokenizer(batch, truncation=cut is not None, max_length=cut, verbose=False)) for cut in (6, None)
        ]
    for text in TEXTS:
        ids = tokenizer(text, verbose=False)["input_ids"]
        found += [ids, tokenizer.encode(text, add_special_tokens=False), tokenizer.convert_ids_to_tokens(ids[0])]
        found.append(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
    return found


def other_answers(tokenizer):
    ids = tokenizer.encode(TEXTS[-1])
    calls = [
        lambda: tokenizer.decode(ids),
        lambda: tokenizer.decode([ids, ids], clean_up_tokenization_spaces=True),
        lambda: tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(ids)),
        lambda: dict(tokenizer(*TEXTS[:2], return_offsets_mapping=True)),
        lambda: dict(tokenizer(TEXTS[-1], max_length=4)),
        lambda: dict(tokenizer("")),
        lambda: tokenizer(3),
        lambda: dict(tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)),
        lambda: tokenizer.get_added_vocab(),
    ]
    return list(map(outcome, calls))


@pytest.mark.parametrize("kind", ["byte", "byte_fallback", "t5", "word", "whisper"])
def test_a_second_load_answers_alike(kind, tmp_path):
    tokenizer = getattr(checkpoints, f"{kind}_tokenizer")()
    tokenizer.backend_tokenizer.enable_padding(length=30)
    tokenizer.save_pretrained(tmp_path)
    real, quick = loaded_twice(tmp_path)
    assert isinstance(quick, QuickTokenizer) and not isinstance(real, QuickTokenizer)
    assert common_answers(quick) == common_answers(real)
    assert "real" not in vars(quick) or kind == "whisper"
    assert other_answers(quick) == other_answers(real)


def test_chat_templates_answer_alike_and_an_edit_is_seen(tmp_path):
    checkpoints.byte_tokenizer().save_pretrained(tmp_path)
    for index, template in enumerate(TEMPLATES):
        (tmp_path / "chat_template.jinja").write_text(template)
        real, quick = loaded_twice(tmp_path)
        assert quick.chat_template == template and isinstance(quick, QuickTokenizer)
        ours, theirs = (outcome(lambda: dict(each.apply_chat_template(CHAT))) for each in (quick, real))  # noqa: B023
        assert ours == theirs
        assert ("real" in vars(quick)) == (index > 2)


def test_tokenizers_written_in_python_stay_as_they_are(tmp_path):
    checkpoints.marian_tokenizer().save_pretrained(tmp_path)
    assert [type(each).__name__ for each in loaded_twice(tmp_path)] == ["MarianTokenizer"] * 2


@pytest.mark.parametrize("model_type", sorted(set(FAMILIES) & set(transformers.CONFIG_MAPPING)))
def test_a_recorded_config_answers_alike(model_type):
    real, quick = (configs.with_defaults({"id2label": {"0": "a"}, "odd": [1.5, None]}, model_type) for _ in range(2))
    assert isinstance(quick, QuickConfig) and vars(quick)["odd"] == [1.5, None]
    for name in (*vars(real), *real.attribute_map, "head_dim", "layer_types", "num_labels", "text_config", "other"):
        assert getattr(quick, name, "absent") == getattr(real, name, "absent"), name
    assert configs.with_defaults({"odd": 2}, model_type).odd == 2


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-t5/t5-small",
        "openai/whisper-tiny",
    ],
)
def test_published_tokenizers_answer_alike(name):
    real, quick = loaded_twice(name)
    assert isinstance(quick, QuickTokenizer)
    assert (common_answers(quick), other_answers(quick)) == (common_answers(real), other_answers(real))
