"""Measures each scheme's size and its KL divergence from the float32 model, on windows of a text."""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jquant


@jax.jit
def _divergence(expected: jax.Array, actual: jax.Array) -> jax.Array:
    expected, actual = jax.nn.log_softmax(expected), jax.nn.log_softmax(actual)
    return (jnp.exp(expected) * (expected - actual)).sum(-1).mean()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", default=["int8", "int4"])
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()

    reference = jquant.pipeline(arguments.model, dtype="float32")
    ids = reference.tokenizer(arguments.text.read_text("utf-8"), verbose=False)["input_ids"]
    windows = np.reshape(ids[: arguments.windows * arguments.length], (arguments.windows, 1, arguments.length))
    models, seconds = {}, {}
    for scheme in arguments.schemes:
        start = time.perf_counter()
        models[scheme] = jquant.load(arguments.model, quantize=scheme)
        seconds[scheme] = time.perf_counter() - start
    totals = dict.fromkeys(models, 0.0)
    for window in windows:
        expected = reference.model(window).logits
        for scheme, model in models.items():
            totals[scheme] += float(_divergence(expected, model(window).logits))
    print("| Scheme | MB | KL, nats per token | Seconds to load |\n|---|---|---|---|")
    for scheme, model in models.items():
        size = jquant.weight_bytes(model) / 1e6
        print(f"| {scheme} | {size:.1f} | {totals[scheme] / len(windows):.4f} | {seconds[scheme]:.1f} |")


if __name__ == "__main__":
    main()
