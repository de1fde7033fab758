import dataclasses
import functools
import json
import sys
from typing import Annotated, Any

import typer

import jquant
from jquant.cli.options import Backend, Dtype, Json, Mesh, Model, Quantize, Revision


def bench(
    model: Model,
    quantize: Quantize = None,
    tune: Annotated[bool, typer.Option("--tune", help="First measure the kernels, and store the fastest.")] = False,
    batch_size: Annotated[int, typer.Option(min=1, help="Sequences at a time.")] = 1,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Of the prefill, if the model has room.")] = 256,
    new_tokens: Annotated[int, typer.Option(min=1, help="To decode, if the model has room.")] = 128,
    dtype: Dtype = None,
    backend: Backend = "auto",
    mesh: Mesh = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Time a text model's prefill and decoding on random tokens."""
    import jax
    import numpy as np

    from jquant_kernels.timing import seconds

    loaded = jquant.load(model, quantize=quantize, dtype=dtype, backend=backend, mesh=mesh, revision=revision)
    spec = loaded.spec
    stacks = [stack for stack in (spec.encoder, spec.decoder) if stack is not None]
    if spec.vocabulary is None or not isinstance(stacks[0].frontend, jquant.specs.Tokens):
        raise jquant.errors.InputError("bench times models that read text; time a speech model with `jquant eval`.")
    # Some position tables keep their first two rows for padding.
    room = min((stack.max_length - 2 for stack in stacks if stack.max_length), default=sys.maxsize)
    ids = np.random.default_rng(0).integers(spec.vocabulary.size, size=(batch_size, min(prompt_tokens, room)))
    decodes = spec.decoder is not None and isinstance(spec.head, jquant.specs.LanguageHead)
    count = min(new_tokens, room) if decodes else 0

    result: dict[str, Any] = {
        "device": jax.local_devices()[0].device_kind,
        "backend": loaded.backend,
        "weight_bytes": jquant.weight_bytes(loaded),
        "batch_size": batch_size,
        "prompt_tokens": ids.shape[1],
        "new_tokens": count,
    }
    if tune:
        result |= _tune(loaded, ids, count, room)
    result["prefill_tokens_per_second"] = ids.size / seconds(lambda: _prefill(loaded, ids))
    result["decode_tokens_per_second"] = (
        batch_size * count / seconds(lambda: _decode(loaded, ids, count)) if count else None
    )
    if as_json:
        print(json.dumps(result))
        return
    print(f"{result['weight_bytes'] / 1e6:.1f} MB of weights, {loaded.backend} kernels on {result['device']}")
    for stage, tokens in (("prefill", ids.shape[1]), ("decode", count)):
        if tokens:
            print(f"{stage}: {result[f'{stage}_tokens_per_second']:.1f} tokens/s ({batch_size} x {tokens} tokens)")


def _prefill(model: "jquant.Transformer", ids: Any) -> Any:
    if model.encoder is not None and model.decoder is not None:
        return model.encode(ids)
    return model(ids, logits_to_keep=int(model.decoder is not None))


def _decode(model: "jquant.Transformer", ids: Any, count: int) -> Any:
    """Greedy, from a prompt of one token, so that no prefill is timed with it."""
    return jquant.generate(model, ids[:, :1], max_new_tokens=count, min_new_tokens=count, do_sample=False, num_beams=1)


def _tune(model: "jquant.Transformer", ids: Any, count: int, room: int) -> dict[str, Any]:
    from jquant.generation.buckets import first_capacity
    from jquant_kernels import tuning

    calls = tuning.tunable_calls(functools.partial(_prefill, ids=ids), model)
    if count:
        # Traced, `generate` makes a cache of just the length it needs, so ask for that which it otherwise has.
        filling = min(first_capacity(1, count, len(ids)) - 1, room)
        calls += tuning.tunable_calls(functools.partial(_decode, ids=ids, count=filling), model)
    measurements, path = [], None
    for call in {call.key: call for call in calls}.values():
        measurement = tuning.measure(call)
        # Stored one by one, so that an interrupted run keeps what it has measured.
        path = tuning.store([measurement])
        measurements.append(dataclasses.asdict(measurement) | {"fastest": measurement.fastest})
        faults = "".join(f"\n  {name} {fault}" for name, fault in measurement.faults.items())
        print(f"{call.key}: {measurement.fastest}{faults}", file=sys.stderr)
    print(f"Stored in {path}" if path else "This model uses no kernels, so there is nothing to tune.", file=sys.stderr)
    return {"tuning": measurements, "tuning_table": path and str(path)}
