"""Quantized weights stay packed: while loading, in the tree and in compiled programs."""

import os
import re
import subprocess
import sys
import tempfile

import jax
import numpy as np
import pytest
from flax import nnx
from huggingface_hub.constants import HF_HOME

import jquant
from tests import tiny

WIDE = tiny.LLAMA | {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 1500, "tie_word_embeddings": True}

_GROWTH = """
import re, sys
import jquant

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

jquant.load(sys.argv[1], quantize="int4")
open("/proc/self/clear_refs", "w").write("5")
before = resident("VmRSS")
model = jquant.load(sys.argv[2], quantize="int4")
print(resident("VmHWM") - before, jquant.weight_bytes(model))
"""


def load_growth(source):
    """The peak growth of a fresh process and the model's size.

    A tiny load first takes libraries out of the count. With no cached kernels, that includes the pages of LLVM's code.
    """
    command = [sys.executable, "-c", _GROWTH, str(tiny.llama()[1]), str(source)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME, "XLA_FLAGS": ""}
        return map(int, subprocess.check_output(command, env=environment).split())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_loading_grows_by_the_packed_size_and_three_tensors_at_most():
    width, hidden = 1024, 4096
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": 16}
    folder = tiny.save(tiny.build("LlamaForCausalLM", **tiny.LLAMA | sizes), max_shard_size="300MB")
    growth, packed = load_growth(folder)
    assert packed < growth <= packed + 3 * 4 * width * hidden


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.hub
def test_loading_a_real_checkpoint_holds_no_float_copy():
    growth, packed = load_growth("HuggingFaceTB/SmolLM2-360M-Instruct")
    assert packed < growth <= packed + 3 * 4 * 49152 * 960


def float_matrices(model, dtypes="f32|f16|bf16"):
    """The float arrays of a weight's size in the compiled program that prefills and decodes."""
    generate = jax.jit(lambda model, ids: jquant.generate(model, ids, max_new_tokens=3).sequences)
    text = generate.lower(model, tiny.token_ids(1, 5)).compile().as_text()
    shapes = {tuple(map(int, shape.split(","))) for shape in re.findall(rf"\b(?:{dtypes})\[([\d,]+)\]", text)}
    return {shape for shape in shapes if np.prod(shape) >= 256 * 256}


@pytest.fixture(scope="module")
def wide():
    return tiny.save(tiny.build("LlamaForCausalLM", **WIDE))


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_no_compiled_program_holds_a_dequantized_matrix(wide, scheme):
    assert float_matrices(jquant.load(wide, quantize=scheme)) == set()


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_no_compiled_program_widens_a_16_bit_table_or_stack(architecture):
    model = jquant.load(tiny.save(tiny.build(architecture, **WIDE).bfloat16()))
    assert not float_matrices(model, "f32") & {leaf.shape for leaf in jax.tree.leaves(model)}


def test_the_search_for_matrices_finds_those_of_plain_xla(wide):
    assert (1500, 256) in float_matrices(jquant.load(wide, quantize="int4", backend="reference"))


def test_a_tied_table_is_stored_once(wide):
    model = jquant.load(wide, quantize="int8")
    quantized = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model, jquant.nn.QParam))]
    assert [path for path in quantized if not path.startswith("decoder.blocks")] == ["embedding.embedding"]
    weights = 1500 * 256 + 2 * 256 * (3 * 256 + 3 * 704)
    assert jquant.weight_bytes(model) == pytest.approx(weights * 8.5 / 8, rel=0.01)
