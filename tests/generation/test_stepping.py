"""`prefill` and `decode_step`, called directly and inside a caller's own programs."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jquant
from jquant.errors import InputError
from jquant.generation.stepping import decode_step, prefill
from tests import tiny
from tests.generation import models
from tests.generation.models import IDS, MASK, model, slow


@pytest.mark.parametrize("kind", ["rotary", slow("t5"), slow("alibi"), slow("learned")])
def test_a_loop_in_the_callers_program_gives_transformers_tokens(kind):
    @jax.jit
    def complete(ours, inputs):
        encoded = None if ours.encoder is None else ours.encode(**inputs)
        prompt = (
            inputs
            if encoded is None
            else {"input_ids": np.full((3, 1), models.twin(kind).config.decoder_start_token_id)}
        )
        state = prefill(ours, ours.init_cache(3, 32, encoder_outputs=encoded), **prompt, chunk_size=4)

        def step(state, _):
            tokens = state[0].argmax(-1)
            return decode_step(ours, state[1], tokens), tokens

        return lax.scan(step, state, length=12)[1].T

    expected = models.reference(models.twin(kind), **models.inputs(kind), max_new_tokens=12, eos_token_id=None)
    np.testing.assert_array_equal(complete(model(kind), models.inputs(kind)), expected.sequences[:, -12:])


def test_calls_add_up_and_leave_their_arguments_alone():
    ours, more = model("rotary"), tiny.token_ids(3, 14)
    expected = ours(np.hstack([IDS, more]), np.hstack([MASK, np.ones_like(more)])).logits
    first, cache = prefill(ours, ours.init_cache(3, 32), IDS, MASK)
    np.testing.assert_allclose(first, expected[:, 12], atol=1e-4)
    for _ in range(2):
        second, later = prefill(ours, cache, more[:, :-1])
        np.testing.assert_allclose(second, expected[:, -2], atol=1e-4)
    _, later = decode_step(ours, later, [5, 5, more[2, -1]], [False, False, True])
    third, later = decode_step(ours, later, more[:, -1], [True, True, False])
    np.testing.assert_allclose(third[:2], expected[:2, -1], atol=1e-4)
    assert later.lengths.tolist() == [15, 19, 27]


@pytest.mark.slow
def test_chunks_rotate_as_the_whole_prompt_does():
    ours, ids = model("long"), tiny.token_ids(1, 30)
    logits, _ = prefill(ours, ours.init_cache(1, 32), ids, chunk_size=8)
    np.testing.assert_allclose(logits, ours(ids).logits[:, -1], atol=1e-4)


@pytest.mark.slow
def test_a_row_that_overflows_under_jit_gets_nan():
    logits, _ = jax.jit(functools.partial(prefill, chunk_size=4))(
        model("rotary"), model("rotary").init_cache(3, 8), IDS, MASK
    )
    assert np.isnan(logits).all(1).tolist() == [False, False, True]


@pytest.mark.slow
def test_the_temporaries_of_a_prompt_do_not_grow_with_its_length():
    ours = model("rotary")

    def temporaries(length):
        lowered = jax.jit(prefill, donate_argnums=1).lower(ours, ours.init_cache(1, 16384), tiny.token_ids(1, length))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # A few numbers for each token, where its state would take 256 bytes and its logits 524.
    assert temporaries(16384) - temporaries(1024) < 32 * 16384


def test_mistakes():
    ours = model("rotary")
    cache = ours.init_cache(3, 8)
    encoder = jquant.load(tiny.save(models.twin("rotary").model))
    for call, message in [
        (lambda: prefill(ours, IDS, cache), "init_cache"),
        (lambda: prefill(encoder, cache, IDS), "language head"),
        (lambda: prefill(ours, cache, IDS, MASK), "13 tokens do not fit"),
        (lambda: prefill(ours, cache, IDS[:, :4], chunk_size=0), "chunk_size"),
        (lambda: decode_step(ours, cache, IDS), "call prefill"),
        (lambda: decode_step(ours, cache, [[1], [2, 3]]), "one value for each row"),
        (lambda: decode_step(ours, cache, [1, 2]), "3 sequences"),
        (lambda: decode_step(ours, cache, [1, 2, 999]), "outside the vocabulary"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
