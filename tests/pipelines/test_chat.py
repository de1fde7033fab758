"""Conversations, and `jquant chat`. The model has 48 positions, and a token for each byte."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

import jquant
from jquant.errors import InputError
from jquant.pipelines.text import generation
from jquant.pipelines.text.conversation import Conversation
from tests.pipelines import checkpoints
from tests.pipelines.test_commands import run


def ascii_only():
    """A checkpoint that writes only letters, so that its text has the tokens that it wrote."""
    letters = checkpoints.byte_tokenizer().convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    settings = {"suppress_tokens": sorted(set(range(259)) - set(letters)), "no_repeat_ngram_size": 2}
    return checkpoints.with_files(checkpoints.chat()[1], {"generation_config.json": settings})


@pytest.fixture(scope="module")
def folder():
    return ascii_only()


@pytest.fixture(scope="module")
def pipeline(folder):
    return jquant.pipeline(folder)


def test_answers_are_those_to_the_whole_conversation_and_reuse_its_keys(pipeline):
    talk = Conversation(pipeline, "be", max_new_tokens=4)
    answers = [talk("hi"), talk("so")]
    assert [message["content"] for message in talk.messages] == ["be", "hi", answers[0], "so", answers[1]]
    assert answers == [pipeline(talk.messages[:count], max_new_tokens=4) for count in (2, 4)]
    # This template begins an answer with ">", and writes an earlier one with "a:".
    assert talk.cache.reused == len("s:be;u:hi;") and talk.forgotten == 0


def test_a_full_context_forgets_the_oldest_turns_and_keeps_the_system_prompt(pipeline):
    talk = Conversation(pipeline, "be", max_new_tokens=4)
    for message in "12345678":
        answer = talk(message)
        assert len(answer) == 4 and answer == pipeline(talk.messages[:-1], max_new_tokens=4)
    assert talk.messages[0]["content"] == "be" and talk.forgotten > 0
    assert "".join(message["content"] for message in talk.messages[1::2]) == "12345678"[talk.forgotten :]
    before = list(talk.messages)
    with pytest.raises(InputError, match="no room for an answer in a context of 48"):
        talk("x" * 40)
    assert talk.messages == before
    assert len(talk("x" * 37)) == talk.answer_limit == 2


def test_a_seed_repeats_a_chat_and_gives_each_answer_its_own_sample(pipeline):
    def answers():
        # So hot that the random numbers alone decide.
        talk = Conversation(pipeline, max_new_tokens=6, do_sample=True, temperature=1e6, no_repeat_ngram_size=0, seed=3)
        return [talk("hi"), talk("hi")]

    first, second = answers()
    assert first[:3] != second[:3] and answers() == [first, second]
    with pytest.raises(InputError, match="its own `cache`"):
        Conversation(pipeline, prompt_cache=jquant.PromptCache())


def test_an_answer_that_is_broken_off_stands(pipeline):
    talk = Conversation(pipeline, max_new_tokens=9)
    with contextlib.closing(talk.stream("hi")) as pieces:
        begun = next(pieces).text
    assert talk.messages[-1]["content"] == begun and 0 < len(begun) < 9
    assert talk("so") == pipeline(talk.messages[:-1], max_new_tokens=9)


def test_the_command_answers_each_piped_line(folder, pipeline):
    talk = Conversation(pipeline, "be", max_new_tokens=4)
    expected, command = [talk("hi"), talk("é")], ("chat", folder, "--system", "be", "--max-new-tokens", 4)
    result = run(*command, stdin="\ufeffhi\r\n\r\né")
    assert result.stdout.splitlines() == expected and "its limit of 4 tokens" in result.stderr
    result = run(*command, "--json", stdin="hi\né\nthree\nfour\n")
    records = list(map(json.loads, result.stdout.splitlines()))
    assert [record["text"] for record in records[:2]] == expected and "forgotten" in result.stderr
    assert [record["reused_tokens"] for record in records[:2]] == [0, 10]
    result = run(*command, stdin=b"hi\n\xff\nso\n", status=1)
    assert result.stdout.split() == expected[:1] and "not valid Unicode" in result.stderr


def test_ctrl_c_stops_the_answer_and_not_the_chat(folder, pipeline, monkeypatch):
    talk = Conversation(pipeline, max_new_tokens=9)
    begun, answer, stream, interrupted = next(talk.stream("hi")).text, talk("so"), generation.stream, []

    def interrupting(*arguments, **options):
        for chunk in stream(*arguments, **options):
            yield chunk
            if len(interrupted) < count:
                interrupted.append(True)
                raise KeyboardInterrupt

    monkeypatch.setattr(generation, "stream", interrupting)
    count, command = 1, ("chat", folder, "--max-new-tokens", 9)
    result = run(*command, stdin="hi\nso\n")
    assert result.stdout.splitlines() == [begun, answer] and "was stopped" in result.stderr
    count = 100
    assert len(run(*command, stdin="hi\n" * 9, status=130).stdout.splitlines()) < 9


@pytest.mark.hub
@pytest.mark.skipif(sys.platform == "win32", reason="needs a terminal and signals")
def test_a_real_chat_on_a_terminal(request):
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-m", "jquant", "chat", "HuggingFaceTB/SmolLM2-135M-Instruct", "--quantize", "int8"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job ignores SIGINT, and a child would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with subprocess.Popen(command, stdin=terminal, **pipes) as process:
        try:
            os.write(keyboard, b"Write a very long story about a lighthouse.\n")
            process.stdout.read(40)
            process.send_signal(signal.SIGINT)
            os.write(keyboard, b"What is the capital of France?\n\x04")
            answers, notes = process.communicate(timeout=120)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert process.returncode == 0 and "The answer was stopped." in notes and "Paris" in answers


@pytest.mark.parametrize(
    ("checkpoint", "options", "message"),
    [
        (checkpoints.t5, [], "decoder-only"),
        (checkpoints.chat, ["--context", 49], "choose 48 or fewer"),
        (checkpoints.chat, ["--max-new-tokens", 0], "max_new_tokens"),
        (checkpoints.chat, ["--draft-tokens", 3], "without --draft"),
    ],
)
def test_mistakes(checkpoint, options, message):
    assert message in run("chat", checkpoint()[1], *options, stdin="hi\n", status=1).stderr
