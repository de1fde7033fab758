"""The harness's model class, through the real harness and against transformers."""

import json
import os
import subprocess
import sys
import types

import pytest
import torch

from jquant.errors import InputError
from tests.evaluation import models

QUESTIONS = [
    {
        "question": models.words(length, seed),
        "choices": [models.words(count, 10 * seed + index) for index, count in enumerate((1, 1, 3))],
        "answer": seed % 3,
    }
    # The last is too long for the context.
    for seed, length in enumerate((3, 9, 6, 20), 1)
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["w7"], "max_gen_toks": 6, "do_sample": False},
    },
}
METRICS = {"choice": "acc", "rolling": "word_perplexity", "writing": "exact_match"}
CONTEXT = 16
WITHOUT_PYTORCH = """
import runpy
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
runpy.run_module("jquant.evaluation.harness", run_name="__main__")
"""


@pytest.fixture(scope="module")
def task_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    for name, settings in TASKS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")},
            "test_split": "test",
            "doc_to_text": "question",
            "metric_list": [{"metric": METRICS[name]}],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | settings))
    return folder


@pytest.fixture(scope="module")
def outcome(task_folder):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    import jquant.evaluation.harness  # noqa: F401

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        # Otherwise even a local file is reported to a download counter.
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        return lm_eval.simple_evaluate(
            model="jquant",
            model_args=f"pretrained={models.llama()[1]},max_length={CONTEXT}",
            tasks=list(TASKS),
            task_manager=TaskManager(include_path=str(task_folder), include_defaults=False),
            batch_size=4,
            bootstrap_iters=0,
        )


def logprob(ids, count):
    """That of the last `count` ids, and whether they are the greedy ones."""
    logits = models.llama()[0](torch.tensor([ids[:-1]])).logits[0, -count:]
    wanted = torch.tensor(ids[-count:])
    return logits.log_softmax(1)[range(count), wanted].sum().item(), bool((logits.argmax(1) == wanted).all())


def encode(text):
    return models.llama()[2](text).input_ids


def requests(*arguments):
    return [types.SimpleNamespace(args=args) for args in arguments]


def test_multiple_choice(outcome):
    right = 0
    for question, sample in zip(QUESTIONS, outcome["samples"]["choice"], strict=True):
        expected = [
            logprob(encode(f"{question['question']} {choice}")[-CONTEXT - 1 :], len(choice.split()))[0]
            for choice in question["choices"]
        ]
        assert [response[0] for response in sample["filtered_resps"]] == pytest.approx(expected, abs=1e-3)
        right += expected.index(max(expected)) == question["answer"]
    assert outcome["results"]["choice"]["acc,none"] == right / len(QUESTIONS)


def test_rolling_predicts_each_token_once(outcome):
    for question, sample in zip(QUESTIONS, outcome["samples"]["rolling"], strict=True):
        ids = [1, *encode(question["question"])]
        expected = logprob(ids[: CONTEXT + 1], min(len(ids) - 1, CONTEXT))[0]
        if rest := len(ids[CONTEXT + 1 :]):
            expected += logprob(ids[-CONTEXT - 1 :], rest)[0]
        assert sample["filtered_resps"] == pytest.approx([expected], abs=1e-3)


def written(text):
    reference, _, tokenizer = models.llama()
    prompt = encode(text)[6 - CONTEXT :]
    ids = reference.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def test_generation(outcome):
    texts = [sample["filtered_resps"][0] for sample in outcome["samples"]["writing"]]
    assert texts == [written(question["question"]).split("w7")[0] for question in QUESTIONS]


def test_stop_strings_and_greedy_flags():
    from jquant.evaluation.harness import HarnessModel

    model = HarnessModel(models.llama()[1], max_length=CONTEXT, batch_size="4")
    prompts = [question["question"] for question in QUESTIONS]
    full = written(prompts[0])
    stop = " " + " ".join(full.split()[2:4])
    texts = model.generate_until(requests(*[(prompt, {"until": stop, "max_gen_toks": 6}) for prompt in prompts]))
    assert texts == [written(prompt).split(stop)[0] for prompt in prompts] and texts[0] != full
    first, second = full.split()[:2]
    pairs = [(prompts[0], f" {first} {second}"), (prompts[0], f" {first} w0 w0"), ("", "w5 w6"), ("w5", " w6")]
    found = model.loglikelihood(requests(*pairs))
    assert [is_greedy for _, is_greedy in found[:2]] == [True, False]
    assert found[2][0] == pytest.approx(logprob(encode("w5 w6"), 2)[0], abs=1e-3)
    with pytest.raises(InputError, match="max_length is 16"):
        model.loglikelihood(requests(("w1", " " + models.words(17))))
    with pytest.raises(InputError, match="lower max_gen_toks"):
        model.generate_until(requests(("w1", {"max_gen_toks": 16})))


@pytest.mark.slow
def test_encoder_decoder():
    from jquant.evaluation.harness import HarnessModel

    reference, folder, tokenizer = models.t5()
    pairs = [(models.words(7), " " + models.words(3, 1)), (models.words(3, 2), " " + models.words(5, 3))]
    for (context, answer), (found, _) in zip(pairs, HarnessModel(folder).loglikelihood(requests(*pairs)), strict=True):
        labels = tokenizer(answer, add_special_tokens=False, return_tensors="pt").input_ids
        loss = reference(tokenizer(context, return_tensors="pt").input_ids, labels=labels).loss
        assert found == pytest.approx(-loss.item() * labels.numel(), abs=1e-3)


@pytest.mark.slow
def test_command_runs_without_pytorch(task_folder, tmp_path):
    arguments = ["--model", "jquant", "--model_args", f"pretrained={models.llama()[1]},max_length={CONTEXT}"]
    arguments += ["--tasks", str(task_folder / "choice.yaml"), "--output_path", str(tmp_path)]
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_PYTORCH, *arguments],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    (saved,) = tmp_path.rglob("results*.json")
    assert json.loads(saved.read_text())["n-samples"]["choice"]["effective"] == len(QUESTIONS)
