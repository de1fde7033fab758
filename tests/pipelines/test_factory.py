import subprocess
import sys

import pytest

import jquant
from jquant.errors import InputError
from tests.pipelines import checkpoints


@pytest.mark.parametrize(
    ("architecture", "labels", "task"),
    [
        ("BertModel", ("a",), "feature-extraction"),
        ("BertForMaskedLM", ("a",), "fill-mask"),
        ("BertForSequenceClassification", ("a",), "text-ranking"),
        ("BertForSequenceClassification", ("a", "b"), "text-classification"),
        ("BertForTokenClassification", ("a", "b"), "token-classification"),
        ("BertForQuestionAnswering", ("a", "b"), "question-answering"),
    ],
)
def test_the_head_picks_the_task(architecture, labels, task):
    assert jquant.pipeline(checkpoints.bert(architecture, labels)[1]).task == task


def test_sentence_modules_outrank_the_head():
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": ""} for kind in ("Transformer", "Pooling")]
    folder = checkpoints.with_files(checkpoints.chat()[1], {"modules.json": modules})
    assert jquant.pipeline(folder).task == "feature-extraction"


def test_a_loaded_model_is_used_as_it_is():
    model = jquant.load(checkpoints.chat()[1])
    assert jquant.pipeline(model).model is model
    assert jquant.pipeline(model, tokenizer=checkpoints.byte_tokenizer()).tokenizer.chat_template is None
    assert jquant.pipeline(model, tokenizer=checkpoints.bert()[1]).tokenizer.mask_token == "[MASK]"
    with pytest.raises(InputError, match="already loaded; pass quantize"):
        jquant.pipeline(model, quantize="int8")
    with pytest.raises(InputError, match="pass its `tokenizer`"):
        jquant.pipeline(model.anonymous())
    with pytest.raises(InputError, match=r"cannot do fill-mask\. It can do text-generation, feature-extraction"):
        jquant.pipeline(model, "fill-mask")


def test_bad_arguments_are_refused_before_loading():
    with pytest.raises(InputError, match="no task 'dance'"):
        jquant.pipeline("./absent", "dance")
    with pytest.raises(InputError, match="model comes first"):
        jquant.pipeline("translation", model="./absent")
    with pytest.raises(InputError, match="batch_size"):
        jquant.pipeline("./absent", batch_size=0)


@pytest.mark.slow
def test_every_kind_of_pipeline_runs_without_pytorch():
    script = """
import sys
sys.modules["torch"] = None
import numpy as np, jquant
translate, embed, *speech = map(jquant.pipeline, sys.argv[1:])
print(type(translate("a dog", source_language="en", target_language="de", max_new_tokens=2)), embed("a").shape)
print([type(listen((np.sin(np.arange(4000.0)), 8000))) for listen in speech])
"""
    builders = (
        checkpoints.m2m100,
        checkpoints.bert,
        checkpoints.whisper,
        checkpoints.wav2vec2,
        checkpoints.wav2vec2_bert,
    )
    result = subprocess.run([sys.executable, "-c", script, *(b()[1] for b in builders)], capture_output=True, text=True)
    assert result.stdout == f"{str} (32,)\n{[str] * 3}\n", result.stderr
