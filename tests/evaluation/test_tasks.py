"""Translation and speech, and the files that hold their references."""

import pytest
import sacrebleu
import torch

import jquant
from jquant.cli import eval_files as files
from jquant.errors import InputError
from jquant.evaluation import Baseline, Speech, Text, Translation, evaluate
from jquant.evaluation.speech import word_error_rate
from tests import tiny
from tests.evaluation import models

SOURCES = [models.words(count, count) for count in (4, 7)]
REFERENCES = [models.words(count, 10 + count) for count in (5, 2)]


def test_teacher_forced_translation_skips_padding():
    reference, folder, tokenizer = models.t5()
    model = jquant.load(folder)
    inputs = tokenizer([f"w1 {source}" for source in SOURCES], padding=True, return_tensors="pt")
    labels = tokenizer(REFERENCES, padding=True, return_tensors="pt").input_ids
    loss = reference(inputs.input_ids, inputs.attention_mask, labels=labels.masked_fill(labels == 0, -100)).loss
    found = Baseline(model, [Translation(sources=SOURCES, references=REFERENCES, prompt="w1 {}").batch(model)]).fidelity
    assert found.perplexity == pytest.approx(loss.exp().item(), rel=1e-4) and found.positions == 9


def test_a_decoder_is_scored_on_the_reference_alone():
    batch = Translation(sources=["w1"], references=["w2 w3"], prompt="w0 {}").batch(jquant.load(models.llama()[1]))
    assert batch.inputs["input_ids"].tolist() == [[1, 4, 5, 6]] and batch.targets.tolist() == [[-1, -1, 6, 7]]


def test_bleu_does_not_depend_on_how_accents_are_encoded(monkeypatch):
    def translate(prompts, **options):
        return ["Ich m\xf6chte eine Tasse Tee."]

    translate.tokenizer = None
    monkeypatch.setattr(Translation, "_pipeline", lambda *_: translate)
    data = Translation(sources=["I would like a cup of tea."], references=["Ich mo\u0308chte\xa0eine Tasse Tee."])
    assert data.scores(jquant.load(models.t5()[1]))["bleu"] == pytest.approx(100)


@pytest.mark.slow
def test_bleu_is_that_of_transformers_translations():
    reference, folder, tokenizer = models.t5()
    folder = tiny.edited(folder)
    (folder / "generation_config.json").write_text(
        '{"decoder_start_token_id": 0, "eos_token_id": 2, "max_new_tokens": 8, "suppress_tokens": [0, 1, 2, 3]}'
    )
    rows = (torch.tensor([tokenizer(source).input_ids]) for source in SOURCES)
    written = (reference.generate(row, max_new_tokens=8, suppress_tokens=[0, 1, 2, 3])[0] for row in rows)
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in written]
    references = [texts[0], REFERENCES[1]]
    bleu = Translation(sources=SOURCES, references=references).scores(jquant.load(folder))["bleu"]
    assert bleu == pytest.approx(sacrebleu.corpus_bleu(texts, [references]).score) and 10 < bleu < 90


@pytest.mark.parametrize(
    ("references", "texts", "language", "expected"),
    [
        (["IN EIGHTEEN THIRTEEN", "it\N{RIGHT SINGLE QUOTATION MARK}s\nred"], ["In 1813.", "It's red!"], None, 0),
        (["red green blue", "cat"], ["red blue", ""], None, 50),
        (["red green", ""], ["red green", "thanks"], "en", 50),
        (["Schön, um acht"], ["schon um acht"], "de", 100 / 3),
    ],
)
def test_word_error_rate(references, texts, language, expected):
    assert word_error_rate(references, texts, language) == pytest.approx(expected)


def test_lines_must_pair_up(tmp_path):
    left, right = tmp_path / "left", tmp_path / "right"
    left.write_text("\na\u2028b \n\nc\n\n\n", "utf-8")
    right.write_text("\nx\n\ny")
    assert files.read_pairs(left, right, "utf-8") == (["a\u2028b", "c"], ["x", "y"])
    right.write_text("x\n\n\ny")
    with pytest.raises(InputError, match=r"Line 1 is blank only in .*left"):
        files.read_pairs(left, right, "utf-8")
    right.write_text("x\ny")
    with pytest.raises(InputError, match="has 4 lines but"):
        files.read_pairs(left, right, "utf-8")


def test_recordings_find_their_transcripts(tmp_path):
    for name in ("b.WAV", "b.txt", "a.1.flac", "a.1.txt", "._b.wav"):
        (tmp_path / name).write_text(name)
    assert files.read_recordings([tmp_path], None, "utf-8") == (
        [tmp_path / "a.1.flac", tmp_path / "b.WAV"],
        ["a.1.txt", "b.txt"],
    )
    (tmp_path / "b.txt").unlink()
    with pytest.raises(InputError, match=r"b\.WAV has no transcript"):
        files.read_recordings([tmp_path], None, "utf-8")
    with pytest.raises(InputError, match="2 recordings but 1 transcripts"):
        Speech(recordings=["a.wav", "b.wav"], transcripts=["words"])


@pytest.mark.hub
@pytest.mark.shared
def test_whisper(shared):
    clip = shared / "data" / "LJ002-0020.wav"
    data = Speech(recordings=[clip, clip], transcripts=["IN EIGHTEEN THIRTEEN", "IN EIGHTEEN FORTY"], language="en")
    (result,) = evaluate("openai/whisper-tiny", data, speed=False).results
    assert result.scores["wer"] == 25
    # A decoder that is forced with its own words in the right places is not surprised by them.
    assert result.fidelity.perplexity < 3


@pytest.mark.hub
@pytest.mark.shared
def test_published_perplexity(shared):
    data = Text(text=(shared / "data" / "wiki.test.raw").read_text("utf-8"))
    (result,) = evaluate("HuggingFaceTB/SmolLM2-135M-Instruct", data, speed=False).results
    assert result.fidelity.perplexity == pytest.approx(27.48, abs=0.005)
