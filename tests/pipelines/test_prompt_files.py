"""`jquant generate --input`, and the options that change where a text ends or how fast it comes."""

import json

import pytest

import jquant
from jquant.cli.commands.generate import _one_line
from jquant.cli.prompts import Format, read_prompts
from jquant.errors import InputError
from tests.pipelines import checkpoints
from tests.pipelines.test_chat import ascii_only
from tests.pipelines.test_commands import run

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def folder():
    return ascii_only()


@pytest.fixture(scope="module")
def pipeline(folder):
    return jquant.pipeline(folder, batch_size=2)


@pytest.mark.parametrize(
    ("name", "content", "kind", "prompts"),
    [
        ("a.txt", "\ufeff\r\none \r\n\r\ntwo\u2028too\r\n\r\n", None, ["", "one", "", "two\u2028too"]),
        ("a.txt", '"Quoted"\n[1] cited', None, ['"Quoted"', "[1] cited"]),
        ("a.txt", '{"prompt": "a"}', Format.LINES, ['{"prompt": "a"}']),
        ("a.txt", '\n{"prompt": " a\\nb"}\n\n{"text": "c", "id": 2}', None, [" a\nb", "c"]),
        ("a.JSONL", f'"a"\r\n{json.dumps(HI)}\r\n{json.dumps({"messages": HI})}', None, ["a", HI, HI]),
    ],
)
def test_reading(tmp_path, name, content, kind, prompts):
    (tmp_path / name).write_bytes(content.encode())
    assert [line.prompt for line in read_prompts(tmp_path / name, "utf-8", kind)] == prompts


def test_plain_results_stay_beside_their_lines(folder, pipeline):
    lines = ["hi", "", "a longer one", "so", "x"]
    result = run("generate", folder, "--input", "-", "--max-new-tokens", 6, "--batch-size", 2, stdin="\n".join(lines))
    assert result.stdout.splitlines() == [line and pipeline(line, max_new_tokens=6) for line in lines]
    assert result.stderr.startswith("24 tokens")
    assert _one_line("é\n\\n\r\u2028\t") == "é\\n\\\\n\\r\\u2028\t"


def test_records_bring_their_own_options(folder, pipeline):
    own = [{"role": "system", "content": "no"}, *HI]
    records = [{"prompt": "hi", "id": 7, "max_new_tokens": 9}, {"messages": own}, {"text": "so", "max_new_tokens": 0}]
    options = ("--input", "-", "--json", "--system", "be", "--max-new-tokens", 3, "--batch-size", 2)
    result = run("generate", folder, *options, stdin="\n".join(map(json.dumps, records)))
    texts = pipeline([{"role": "system", "content": "be"}, *HI], max_new_tokens=9), pipeline(own, max_new_tokens=3), ""
    expected = [{"input": each, "text": text, "tokens": len(text)} for each, text in zip(records, texts, strict=True)]
    assert list(map(json.loads, result.stdout.splitlines())) == expected and "no effect: id." in result.stderr


def test_a_records_temperature_turns_sampling_on_as_the_flag_does(folder, pipeline):
    own = {"temperature": 9, "seed": 1, "max_new_tokens": 9}
    record = json.dumps({"prompt": "hi", "output_logprobs": True} | own)
    result = run("generate", folder, "--input", "-", stdin=record)
    assert result.stdout.strip() == pipeline("hi", do_sample=True, **own) != pipeline("hi", max_new_tokens=9)
    assert "no effect: output_logprobs." in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "holds no text"),
        ('{"prompt": "a"}\n\n{"prompt": "b"', "Line 3 is not JSON"),
        ('{"question": "a"}', "Line 1 has the fields question"),
        ('{"prompt": "a", "text": "b"}', "exactly one of"),
        ('{"messages": [{"role": "User", "content": "a"}]}', "Line 1 has the role 'User'"),
        ('{"prompt": null}', "Line 1 has the prompt null"),
        ('{"messages": [{"role": "user"}]}', "Line 1: A prompt must be"),
        ('\n{"prompt": "a", "max_new_tokens": "9"}', "Line 2: max_new_tokens must be"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', "not valid Unicode"),
        ('{"prompt": "a", "target_language": ["de"]}', "Line 1: Expected a text"),
        ("a\n\n" + "x" * 60, "Line 3: The prompt"),
    ],
)
def test_a_bad_line_is_named(folder, content, message):
    result = run("generate", folder, "--input", "-", stdin=content, status=1)
    assert message in result.stderr and not result.stdout


def test_a_text_ends_before_a_stop_string(folder, pipeline):
    whole = pipeline("hi", max_new_tokens=12)
    stop = whole[5:7]
    assert whole.index(stop) == 5
    pieces = list(pipeline.stream("hi", stop_strings=stop))
    assert "".join(piece.text for piece in pieces) == whole[:5] and sum(len(piece.tokens) for piece in pieces) == 7
    assert pipeline("hi", stop_strings=[stop]) == whole[:5]
    assert pipeline("hi", stop_strings=stop, max_new_tokens=6) == whole[:6]
    assert run("generate", folder, "hi", "--stop", stop, "--stop", "?").stdout == whole[:5] + "\n"
    # The template ends with ">".
    assert pipeline("hi", stop_strings=">" + whole[:2]) == ""
    assert pipeline("hi", stop_strings=[">", ">" + whole[:2] + "?"], max_new_tokens=6) == whole[:6]
    with pytest.raises(InputError, match="stop_strings"):
        pipeline.stream("hi", stop_strings=[""])


@pytest.mark.slow
def test_each_of_a_list_stops_at_its_own_string(pipeline):
    whole = pipeline("hi", max_new_tokens=12)
    items = [{"prompt": "hi", "stop_strings": whole[2:4]}, "hi"]
    assert pipeline(items, stop_strings=whole[5:7]) == [whole[:2], whole[:5]]


@pytest.mark.slow
def test_a_seed_repeats_a_stream_and_gives_each_of_a_list_its_own_sample(pipeline):
    options = {"do_sample": True, "seed": 3, "max_new_tokens": 9}
    assert pipeline("hi", **options) == "".join(piece.text for piece in pipeline.stream("hi", **options))
    first, second = pipeline(["hi", "hi"], **options)
    assert first != second and pipeline(["hi", "hi"], **options) == [first, second]


@pytest.mark.slow
@pytest.mark.parametrize("guesser", ["lookup", "draft"])
def test_guessing_ahead_leaves_the_text_as_it_is(folder, pipeline, guesser, monkeypatch):
    from jquant.generation import speculation

    expected, speculate, counts = pipeline("hi hi hi", max_new_tokens=20), speculation.speculate, set()

    def watched(*arguments, **options):
        counts.update(each.count for each in arguments if isinstance(each, speculation.Lookup | speculation.Assistant))
        return speculate(*arguments, **options)

    monkeypatch.setattr(speculation, "speculate", watched)
    flags = ("--prompt-lookup", 3) if guesser == "lookup" else ("--draft", checkpoints.chat()[1], "--draft-tokens", 3)
    assert run("generate", folder, "hi hi hi", "--max-new-tokens", 20, *flags).stdout == expected + "\n"
    assert counts == {3}
