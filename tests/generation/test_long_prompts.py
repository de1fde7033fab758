"""A long prompt takes little memory, and a large cache no work."""

import dataclasses
import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.generation import decode_step, prefill
from tests import tiny
from tests.generation.models import IDS, MASK, model, slow

_LONG_PROMPT = """
import json, re
import jquant

write = jquant.pipeline("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="int8")
days = " ".join(f"On day {day} the river rose a little, and the mill went on turning." for day in range(600))
ids = write.tokenizer.encode(days + " On day 600", verbose=False)[-8000:]
new = jquant.generate(write.model, [ids], max_new_tokens=8).sequences[0, len(ids):]
peak = 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([len(ids), write.tokenizer.decode(new.tolist()), peak]))
"""


@pytest.mark.hub
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_8000_tokens_are_continued_within_2_gb():
    output = subprocess.run([sys.executable, "-c", _LONG_PROMPT], check=True, stdout=subprocess.PIPE).stdout
    length, text, peak = json.loads(output)
    print(f"The process peaks at {peak / 1e9:.2f} GB.")
    assert length == 8000 and text.startswith(" the river rose a little")
    assert peak < 2e9


@pytest.mark.parametrize(("backend", "is_read"), [("cpu", False), slow("reference", True)])
def test_the_slots_after_a_sequence_are_not_read(backend, is_read):
    """A weight of zero would not hide their NaN, as plain XLA shows."""
    ours = jquant.load(tiny.llama()[1], backend=backend)
    cache = ours.init_cache(3, 1024)
    layers = jax.tree.map(lambda buffer: buffer.at[:, :, 64:].set(jnp.nan), cache.layers)
    first, cache = prefill(ours, dataclasses.replace(cache, layers=layers), IDS, MASK)
    second, _ = decode_step(ours, cache, IDS[:, -1])
    assert np.isnan(first).any() == np.isnan(second).any() == is_read


@pytest.mark.parametrize(("dtype", "count"), [("float16", 1), slow("int8", 1), slow("float16", 64)])
def test_nothing_but_the_kernels_touches_a_whole_buffer(dtype, count):
    ours, capacity = model("rotary"), 1_000_003
    cache = jax.eval_shape(lambda ours: ours.init_cache(2, capacity, dtype=dtype), ours)
    compiled = jax.jit(prefill, donate_argnums=1).lower(ours, cache, tiny.token_ids(2, count)).compile()
    # Attention sets room aside for a partial sum for each span of slots, which is a few bytes a slot.
    assert compiled.memory_analysis().temp_size_in_bytes < next(iter(cache.layers.values())).keys.size / 8
    lines = compiled.as_text().partition("\nENTRY")[2].splitlines()
    writers = [line for line in lines if re.search(rf"= \w+\[[\d,]*{capacity}[\d,]*\]\S* (copy|fusion)\(", line)]
    # The scales of an int8 cache are scattered in place.
    assert all("scatter" in line for line in writers)
