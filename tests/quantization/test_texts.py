import json

import numpy as np
import pytest

from jquant.errors import InputError
from jquant.quantization import read_calibration


def read(folder, name, content, **options):
    """The text of each window, with a token for each character."""
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    ids = read_calibration(folder / name, lambda text: list(map(ord, text)), **options)
    return ["".join(map(chr, row)) for row in ids]


def test_windows_are_whole_and_as_many_as_the_file_has(tmp_path):
    assert read(tmp_path, "a.txt", "abcdefghij", samples=2, length=3) == ["abc", "def"]
    assert read(tmp_path, "a.txt", "abcdefghij", samples=9, length=4) == ["abcd", "efgh"]
    assert read(tmp_path, "a.txt", "abc") == ["abc"]


def test_more_is_read_if_tokens_are_long(tmp_path):
    (tmp_path / "a.txt").write_text(("x" * 99 + " ") * 50)
    ids = read_calibration(tmp_path / "a.txt", lambda text: list(map(len, text.split())), samples=2, length=5)
    np.testing.assert_array_equal(ids, np.full((2, 5), 99))


def test_windows_line_ends_and_encodings_do_not_reach_the_tokens(tmp_path):
    assert read(tmp_path, "a.txt", "\ufeffé\r\nb") == ["é\nb"]
    assert read(tmp_path, "a.txt", "é\r\nb".encode("utf-16"), encoding="utf-16") == ["é\nb"]


def test_json_lines_hold_strings_texts_or_chats(tmp_path):
    records = ["a\u2028", {"id": 3, "text": "b"}, {"messages": [{"role": "user", "content": c} for c in "cd"]}]
    content = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    assert read(tmp_path, "a.JSONL", content) == ["a\u2028\n\nb\n\nc\nd"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.txt", "é".encode("cp1252"), "not utf-8 text"),
        ("a.txt", "ab".encode("utf-16-le"), "not utf-8 text"),
        ("a.jsonl", '"a"\n{"text": ', "Line 2 .* is not JSON"),
        ("a.jsonl", '{"body": "a"}', 'Line 1 .* "text"'),
        ("a.jsonl", '{"text": null}', 'Line 1 .* "text"'),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"nowhere\.txt cannot be read"):
        read_calibration(tmp_path / "nowhere.txt", list)


@pytest.mark.parametrize(("before", "after"), [("[", "]"), ("[", ""), ("", "]"), ("<[", "]")])
def test_every_window_gets_the_special_tokens(tmp_path, before, after):
    (tmp_path / "a.txt").write_text("abcde")
    length = 2 + len(before + after)
    ids = read_calibration(tmp_path / "a.txt", lambda text: list(map(ord, before + text + after)), length=length)
    assert ["".join(map(chr, row)) for row in ids] == [f"{before}ab{after}", f"{before}cd{after}"]
