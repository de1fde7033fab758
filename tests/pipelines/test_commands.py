"""`jquant generate`, `transcribe`, `embed` and `classify`."""

import json
import re

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

import jquant
from jquant.cli import app
from tests.pipelines import checkpoints
from tests.pipelines.test_labels import LABELS, TAGS, TEXTS
from tests.pipelines.test_speech import RATE, letters_only, noise


def run(*arguments, stdin=None, status=0):
    result = CliRunner().invoke(app.app, [*map(str, arguments)], input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def test_generate_streams_and_reports():
    folder = checkpoints.chat()[1]
    pipeline = jquant.pipeline(folder)
    result = run("generate", folder, "hi", "--max-new-tokens", 9)
    assert result.stdout == pipeline("hi", max_new_tokens=9) + "\n"
    assert re.fullmatch(
        rf"9 tokens, [\d.]+ tokens/s, {jquant.weight_bytes(pipeline.model):,} weight bytes .*\n", result.stderr
    )
    plain = json.loads(run("generate", folder, "--file", "-", "--no-chat", "--json", stdin="hi\n").stdout)
    assert plain["text"] == pipeline("hi", chat=False) and plain["tokens_per_second"] > 0
    assert run("generate", folder, "hi", "--max-new-tokens", 0).stdout == "\n"


def test_generate_translates():
    folder = checkpoints.t5()[1]
    result = json.loads(run("generate", folder, "ab", "--target-language", "fr", "--json").stdout)
    pieces = list(jquant.pipeline(folder).stream("fr: ab", max_length=5))
    assert (result["text"], result["tokens"]) == ("".join(p.text for p in pieces), sum(len(p.tokens) for p in pieces))


def test_transcribe_writes_each_format(tmp_path):
    folder, path = checkpoints.whisper()[1], tmp_path / "a.wav"
    soundfile.write(path, noise(0.7), RATE)
    listen = jquant.pipeline(folder)
    banned = letters_only(listen.tokenizer)
    options = {"temperature": 0, "language": "de", "suppress_tokens": banned}
    command = [
        "transcribe",
        folder,
        path,
        "--temperature=0",
        "--language=de",
        *(f"--suppress-token={t}" for t in banned),
    ]
    expected = listen.transcribe(path, **options)
    assert run(*command, "--format", "srt").stdout == expected.to_srt() != ""
    assert run(*command, "--format", "vtt").stdout == expected.to_vtt()
    assert (
        run(*command, "--json", "--word-timestamps").stdout
        == listen.transcribe(path, timestamps="word", **options).to_json()
    )
    result = run(*command)
    assert result.stdout == listen(path, **options) + "\n" and result.stderr.startswith("0.7 s of audio (de) in ")


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("a b\nthe cat.\ndog", "utf-8"),
        ("\ufeffa b\r\n\r\nthe cat. \rdog\r\n", "utf-8"),
        ("a b\nthe cat.\ndog\n", "utf-16"),
    ],
)
def test_embed_reads_lines(tmp_path, content, encoding):
    folder, texts = checkpoints.bert()[1], [*TEXTS, "dog"]
    (tmp_path / "texts").write_bytes(content.encode(encoding))
    expected, source = jquant.pipeline(folder)(texts), ("--file", tmp_path / "texts", "--encoding", encoding)
    np.testing.assert_array_equal(np.loadtxt(run("embed", folder, *texts).stdout.splitlines(), np.float32), expected)
    records = json.loads(run("embed", folder, *source, "--json").stdout)
    assert records == [{"text": text, "embedding": row.tolist()} for text, row in zip(texts, expected, strict=True)]


def test_accents_in_a_file_are_composed():
    result = run("embed", checkpoints.bert()[1], "--file", "-", "--json", stdin="cafe\u0301")
    assert json.loads(result.stdout)[0]["text"] == "caf\xe9"


def test_classify_labels_and_ranks():
    folder = checkpoints.bert("BertForSequenceClassification", LABELS)[1]
    labels = jquant.pipeline(folder)(TEXTS)
    assert run("classify", folder, *TEXTS).stdout == "".join(
        f"{n}\t{x.label}\t{x.score:.4f}\n" for n, x in enumerate(labels, 1)
    )
    folder = checkpoints.bert("BertForSequenceClassification")[1]
    records = json.loads(run("classify", folder, *TEXTS, "--query", "dog?", "--json").stdout)
    assert [record["results"] for record in records] == [[{"score": s}] for s in jquant.pipeline(folder)("dog?", TEXTS)]


def test_classify_tags_and_fills():
    folder, text = (
        checkpoints.bert("BertForTokenClassification", TAGS)[1],
        " ".join("thequickbrownfoxjumpsoveralazydogandcats"),
    )
    [record] = json.loads(run("classify", folder, text, "--json").stdout)
    assert record["results"] == [vars(span) for span in jquant.pipeline(folder)(text)] != []
    lines = run("classify", checkpoints.bert("BertForMaskedLM")[1], "[MASK] a [MASK]", "--top-k", 2).stdout.splitlines()
    assert [line.split("\t")[:2] for line in lines] == [["1", "1"], ["1", "1"], ["1", "2"], ["1", "2"]]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        # Naming an absent model shows that these fail before it is loaded.
        (["generate", "./absent", ""], None, "prompt is empty"),
        (["generate", "./absent"], None, "either as an argument"),
        (["generate", "./absent", "a", "--task", "fill-mask"], None, "choose from"),
        (["generate", "./absent", "a"], None, "no folder"),
        (["embed", "./absent"], None, "either as arguments"),
        (["embed", "./absent", "--file", "absent.txt"], None, "cannot be read"),
        (["embed", "./absent", "--file", "-"], b"caf\xe9", "--encoding"),
        (["embed", "./absent", "--file", "-"], "ab".encode("utf-16-le"), "--encoding"),
        (["embed", "./absent", "--file", "-", "--encoding", "hex"], "a", "no encoding"),
        (["classify", "./absent", "--file", "-"], "\n \n", "holds no text"),
        (["transcribe", "./absent", "absent.wav"], None, "no audio file"),
        (["transcribe", "./absent", "a", "b", "--format", "srt"], None, "one recording"),
        (["transcribe", "./absent", "a", "--format", "srt", "--json"], None, "contradict"),
        (["transcribe", "./absent", "a", "--word-timestamps"], None, "add --json"),
        (["generate", checkpoints.bert, "a"], None, "does feature-extraction"),
        (["generate", checkpoints.t5, "a", "--chat"], None, "no chat template"),
        (["generate", checkpoints.m2m100, "a"], None, "Name the target language"),
        (["embed", checkpoints.whisper, "a"], None, "cannot do feature-extraction"),
        (["embed", checkpoints.bert, "a " * 40], None, "truncate"),
        (["classify", checkpoints.chat, "a"], None, "gives no labels"),
        (["classify", lambda: checkpoints.bert("BertForSequenceClassification"), "a"], None, "--query"),
        (["classify", lambda: checkpoints.bert("BertForMaskedLM"), "a", "--query", "b"], None, "does not apply"),
    ],
)
def test_a_mistake_gives_one_line(arguments, stdin, message):
    result = run(*(word()[1] if callable(word) else word for word in arguments), stdin=stdin, status=1)
    assert result.stdout == "" and result.stderr.count("\n") == 1 and message in result.stderr
