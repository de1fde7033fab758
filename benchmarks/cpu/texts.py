"""Inputs cut from a file of prose that has a paragraph on each line, as WikiText does."""

import functools
import re
from pathlib import Path

import numpy as np

# One text in this many is a whole paragraph.
_PARAGRAPH_SHARE = 16


@functools.cache
def paragraphs(path: Path) -> list[str]:
    """Without headings."""
    return [line.strip() for line in path.read_text(encoding="utf-8").splitlines() if len(line.split()) > 20]


def mixed_texts(path: Path, count: int) -> list[str]:
    """Sentences and a few paragraphs of up to 120 words, in no order. All fit in 256 tokens."""
    rng, texts = np.random.default_rng(0), []
    for index in range(count):
        paragraph = " ".join(paragraphs(path)[rng.integers(len(paragraphs(path)))].split()[:120])
        sentences = re.split(r"(?<=[.?!]) ", paragraph)
        texts.append(sentences[rng.integers(len(sentences))] if (index + 1) % _PARAGRAPH_SHARE else paragraph)
    return texts
