import numpy as np
import pytest
import safetensors.numpy
import torch

import jquant
from jquant.errors import CheckpointError, InputError, UnsupportedModelError
from tests.pipelines import checkpoints

TEXTS = ["a b", "the cat naps.", "dog"]


def states(text, **options):
    inputs = checkpoints.word_tokenizer()(text, return_tensors="pt", **options)
    return checkpoints.bert()[0](**inputs).last_hidden_state[0]


def sentence_model(pooling, *later, files=()):
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"type": kind if "." in kind else f"sentence_transformers.models.{kind}", "path": kind if index else ""}
        for index, kind in enumerate(kinds)
    ]
    return checkpoints.with_files(
        checkpoints.bert()[1], {"modules.json": modules, "Pooling/config.json": pooling, **dict(files)}
    )


def close(actual, expected):
    np.testing.assert_allclose(actual, torch.stack(expected).numpy(), atol=1e-4)


def test_a_bare_model_takes_the_mean_and_keeps_the_order():
    embed = jquant.pipeline(checkpoints.bert()[1])
    close(embed(TEXTS), [states(text).mean(0) for text in TEXTS])
    close(embed(TEXTS, pooling="cls", normalize=True), [states(t)[0] / states(t)[0].norm() for t in TEXTS])
    assert embed("a b").shape == (32,) and embed([]).shape == (0, 32)


def test_a_decoder_embeds_too():
    model, folder = checkpoints.chat()
    embed = jquant.pipeline(folder, "feature-extraction")
    expected = [model.transformer(torch.tensor([embed.tokenizer.encode(t)])).last_hidden_state[0, -1] for t in TEXTS]
    close(embed(TEXTS, pooling="lasttoken"), expected)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, lambda x: torch.cat([x[0], x.mean(0)])),
        ({"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}, lambda x: x.amax(0)),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode": ["lasttoken", "cls"]}, lambda x: torch.cat([x[-1], x[0]])),
        ({"pooling_mode": "weightedmean"}, lambda x: (w := torch.arange(1.0, len(x) + 1)) @ x / w.sum()),
    ],
)
def test_the_checkpoints_pooling(pooling, pool):
    close(jquant.pipeline(sentence_model(pooling))(TEXTS), [pool(states(text)) for text in TEXTS])


def test_dense_and_normalize_modules_also_after_saving(tmp_path):
    config = {"in_features": 32, "out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    folder = sentence_model({"pooling_mode": "cls"}, "Dense", "Normalize", files={"Dense/config.json": config})
    linear = torch.nn.Linear(32, 5).requires_grad_(False)
    tensors = {f"linear.{name}": value.numpy() for name, value in linear.state_dict().items()}
    safetensors.numpy.save_file(tensors, folder / "Dense/model.safetensors")
    expected = [torch.nn.functional.normalize(linear(states(text)[0]).tanh(), dim=0) for text in TEXTS]
    embed = jquant.pipeline(folder)
    close(embed(TEXTS), expected)
    jquant.save(embed.model, tmp_path / "saved")
    close(jquant.pipeline(tmp_path / "saved")(TEXTS), expected)
    safetensors.numpy.save_file({"linear.weight": tensors["linear.weight"]}, folder / "Dense/model.safetensors")
    with pytest.raises(CheckpointError, match=r"linear\.bias"):
        jquant.pipeline(folder)(TEXTS)


@pytest.mark.parametrize(("include", "skipped"), [(True, 0), (False, 3)])
def test_prompts(include, skipped):
    settings = {"prompts": {"query": "q: ", "document": "d: "}, "default_prompt_name": "document"}
    files = {"config_sentence_transformers.json": settings}
    embed = jquant.pipeline(sentence_model({"pooling_mode": "mean", "include_prompt": include}, files=files))
    close(embed(TEXTS), [states(f"d: {text}")[skipped:].mean(0) for text in TEXTS])
    close(embed(TEXTS, prompt_name="query"), [states(f"q: {text}")[skipped:].mean(0) for text in TEXTS])
    close(embed(TEXTS, prompt=""), [states(text).mean(0) for text in TEXTS])
    with pytest.raises(InputError, match="it has query, document"):
        embed(TEXTS, prompt_name="passage")


def test_long_text_is_cut_only_on_request_or_by_the_checkpoint():
    long, embed = "A cat naps. " * 9, jquant.pipeline(checkpoints.bert()[1])
    with pytest.raises(InputError, match="Text 2 has 83 tokens, and the model takes 32"):
        embed(["a", long])
    close(embed([long], truncate=True), [states(long, truncation=True, max_length=32).mean(0)])
    files = {"sentence_bert_config.json": {"max_seq_length": 9, "do_lower_case": True}}
    own = jquant.pipeline(sentence_model({"pooling_mode": "mean"}, files=files))
    close(own([long]), [states(long.lower(), truncation=True, max_length=9).mean(0)])


@pytest.mark.parametrize(
    ("pooling", "later", "message"),
    [
        ({"pooling_mode": "mean"}, ["LSTM"], "LSTM"),
        ({"pooling_mode": "mean"}, ["custom.Normalize"], "custom.Normalize"),
        ({"pooling_mode": "median"}, [], "median"),
        ({"pooling_mode_median_tokens": True}, [], "median"),
    ],
)
def test_what_is_not_implemented_is_an_error(pooling, later, message):
    with pytest.raises(UnsupportedModelError, match=message):
        jquant.pipeline(sentence_model(pooling, *later))("a")
