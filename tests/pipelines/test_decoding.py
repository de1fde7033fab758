import numpy as np
import pytest

from jquant.pipelines.text.decoding import TextDecoder
from tests.pipelines import checkpoints

TOKENIZERS = [
    checkpoints.byte_tokenizer,
    checkpoints.byte_fallback_tokenizer,
    checkpoints.marian_tokenizer,
    checkpoints.m2m100_tokenizer,
    checkpoints.t5_tokenizer,
    checkpoints.word_tokenizer,
]


@pytest.mark.parametrize("build", TOKENIZERS)
def test_pieces_add_up_to_the_whole_text(build):
    tokenizer, random = build(), np.random.default_rng(0)
    sound = tokenizer.encode("a b. €€ 日本 a  b 🙂 the dog naps ." * 4, add_special_tokens=False)
    for trial in range(20):
        # Sound text with stray tokens in it, which break characters.
        strays = random.integers(0, tokenizer.vocab_size, len(sound))
        tokens = np.where(random.random(len(sound)) < trial / 19, strays, sound)[: len(sound) - trial].tolist()
        decoder, size = TextDecoder(tokenizer), trial % 3 + 1
        pieces = [decoder.add(tokens[start : start + size]) for start in range(0, len(tokens), size)]
        whole = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert "".join(pieces) + decoder.finish() == whole
        assert trial or sum(map(len, pieces)) > 0.9 * len(whole)


def test_the_space_after_a_prompt_is_kept():
    tokenizer = checkpoints.byte_fallback_tokenizer()
    word = tokenizer.convert_tokens_to_ids(["▁a"])
    assert TextDecoder(tokenizer, tokenizer.encode("b€")).finish(word) == " a"
    assert TextDecoder(tokenizer).finish(word) == "a"
