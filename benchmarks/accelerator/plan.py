"""The jobs of each phase, most important first, since the time budget may cut a phase short."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.accelerator import jobs
from benchmarks.accelerator.rival import time_torch_block
from benchmarks.accelerator.weights import Llama
from benchmarks.accelerator.workers import Job
from jquant.quantization import Recipe, Scheme, resolve_scheme
from jquant_kernels import QFormat, chained_jit
from jquant_kernels.samples import FORMATS

BF16, TORCH, UNIFORM, IN_XLA = "bf16", "torch int4", "int4-g128", " in XLA"
CHAINED, LOOP = " chained", " loop"
_UNIFORM = Recipe(format=QFormat(bits=4, group_size=128))
_INT8, _FP8 = QFormat(bits=8), QFormat(bits=8, kind="float8_e4m3fn")
SCHEMES = {
    UNIFORM: Scheme(dense=_UNIFORM, embedding=_UNIFORM, head=_UNIFORM),
    **{name: resolve_scheme(name) for name in ("int4", "int8", "fp8")},
    BF16: resolve_scheme(None),
}
_RECIPES = {name: scheme.dense for name, scheme in SCHEMES.items() if isinstance(scheme.dense, Recipe)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Size:
    """Attributes:
    ragged: the matrix that variants are checked on.
    rows: of the timed matmuls.
    tokens: decoded by each whole model.
    most_jobs: of each phase of checking or tuning, taken evenly from all.
    """

    model: Llama
    ragged: tuple[int, int]
    rows: tuple[int, ...]
    tokens: int
    copied_bytes: int
    most_jobs: int | None = None


LLAMA_3_8B = Size(
    model=Llama(width=4096, hidden=14336, num_heads=32, num_kv_heads=8, num_layers=32, vocabulary=128256),
    ragged=(1000, 4544),
    rows=(1, 16, 2048, 4, 64),
    tokens=192,
    copied_bytes=1 << 30,
)
TOY = Size(
    model=Llama(width=128, hidden=128, num_heads=2, num_kv_heads=1, num_layers=1, vocabulary=256),
    ragged=(40, 192),
    rows=(1,),
    tokens=4,
    copied_bytes=1 << 20,
    most_jobs=3,
)


def device(size: Size) -> list[Job]:
    return [Job({"job": "device"}, partial(jobs.describe, size.copied_bytes))]


def checks(size: Size) -> list[Job]:
    model, shape, shipped = size.model, size.ragged, [recipe.format for recipe in _RECIPES.values()]
    calls: dict[str, jobs.MakeCall] = {}

    def add(format: QFormat) -> None:
        calls.update({f"{format} {rows} rows": partial(jobs.matmul_call, shape, format, rows) for rows in (1, 300)})
        calls[f"{format} lookup"] = partial(jobs.lookup_call, shape, format, 5)

    for format in shipped:
        add(format)
    attentions: dict[str, dict[str, Any]] = {
        "bfloat16 cache": {},
        "int8 cache": {"cache_dtype": jnp.int8},
        "window and cap": {"count": 2, "window": 200, "soft_cap": 5.0},
        "prefill": {"count": 64},
    }
    calls |= {f"attention, {name}": partial(jobs.attention_call, model, 3, 1024, **s) for name, s in attentions.items()}
    for rows in (16, 300):
        calls[f"w8a8 int8 {rows} rows"] = partial(jobs.matmul_call, shape, _INT8, rows, activations="int8")
        calls[f"w8a8 fp8 {rows} rows"] = partial(jobs.matmul_call, shape, _FP8, rows, activations="fp8")
        for format in shipped[:2]:
            calls[f"{format} float16 {rows} rows"] = partial(jobs.matmul_call, shape, format, rows, jnp.float16)
            calls[f"{format} experts {rows} rows"] = partial(jobs.matmul_call, (16, *shape), format, rows)
    decoding = {name: call for name, call in calls.items() if name.endswith((" 1 rows", "cache", "cap"))}
    for format in FORMATS:
        add(format)
    found = [Job({"check": name}, partial(jobs.check, call)) for name, call in calls.items()]
    found += [
        Job({"check": name + CHAINED}, partial(jobs.check, call, jit=chained_jit)) for name, call in decoding.items()
    ]
    return _thinned(found, size)


def tunings(size: Size) -> list[Job]:
    model, calls = size.model, {}

    def add(format: QFormat, rows: int) -> None:
        for shape in model.matrices:
            calls[f"{format} {shape[0]}x{shape[1]} {rows} rows"] = partial(jobs.matmul_call, shape, format, rows)

    for name in (UNIFORM, "int4"):
        add(_RECIPES[name].format, 1)
        calls[f"head of {name}"] = partial(jobs.head_call, model, SCHEMES[name])
    calls["attention"] = partial(jobs.attention_call, model, 1, 256)
    for rows in size.rows:
        for recipe in _RECIPES.values():
            add(recipe.format, rows)
    return _thinned([Job({"tune": name}, partial(jobs.tune, call)) for name, call in calls.items()], size)


def layers(size: Size) -> list[Job]:
    contenders = {BF16: partial(jobs.time_block, size.model, None, "auto")}
    for name, recipe in _RECIPES.items():
        contenders[name] = partial(jobs.time_block, size.model, recipe, "auto")
        contenders.setdefault(TORCH, partial(time_torch_block, size.model))
    for name, recipe in _RECIPES.items():
        contenders[name + CHAINED] = partial(jobs.time_block, size.model, recipe, "auto", jit=chained_jit)
    for name, recipe in _RECIPES.items():
        contenders[name + IN_XLA] = partial(jobs.time_block, size.model, recipe, "reference")
    # Chains and PyTorch's kernel are for decoding. The latter would hold the device for long with a prefill.
    cases = [
        (name, rows) for name in contenders for rows in size.rows if rows <= 64 or not name.endswith((TORCH, CHAINED))
    ]
    return [Job({"name": name, "rows": rows}, partial(contenders[name], rows)) for name, rows in cases]


def models(size: Size) -> list[Job]:
    backends = {"int4": "auto", UNIFORM: "auto", BF16: "reference", "int4" + IN_XLA: "reference"}
    runs = {
        name: partial(jobs.time_model, size.model, SCHEMES[name.removesuffix(IN_XLA)], on, size.tokens)
        for name, on in backends.items()
    }
    for label, jit in ((LOOP + CHAINED, chained_jit), (LOOP, jax.jit)):
        runs["int4" + label] = partial(jobs.time_loop, size.model, SCHEMES["int4"], size.tokens, jit=jit)
    return [Job({"name": name}, run) for name, run in runs.items()]


def _thinned(found: list[Job], size: Size) -> list[Job]:
    return found if size.most_jobs is None else found[:: -(-len(found) // size.most_jobs)]
