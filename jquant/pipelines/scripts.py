"""Where words begin in writing that has no spaces."""

import unicodedata

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def starts_unspaced(text: str) -> bool:
    """Whether the text begins with a letter of a script in which any token may be a word."""
    return text[:1].isalpha() and unicodedata.name(text[0], "").startswith(_UNSPACED)


def is_punctuation(text: str) -> bool:
    marks = text.strip()
    return bool(marks) and all(unicodedata.category(mark).startswith("P") for mark in marks)
