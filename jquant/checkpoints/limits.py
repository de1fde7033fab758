"""The sizes beyond which a file is taken to be damaged, checked before they can cost time or memory."""

import dataclasses
import math
import re
from typing import Any

from jquant import specs
from jquant.errors import CheckpointError

JSON_BYTES = 32 << 20
PICKLE_BYTES = 32 << 20
PICKLE_OPERATIONS = 2_000_000
AXES = 8
NESTING = 32
PATTERN_SECONDS = 0.1

# By the name of a config's key or a spec's field. The first match counts.
_LARGEST = (
    (re.compile(r"_ids?$|_index$|_idx$"), 2**31 - 1),
    (re.compile(r"(layers?|blocks|heads?|head_kv|experts|attention_types|stages|branches)$|^count$"), 1024),
    (re.compile(r"head_(dim|size)|^d_kv$|rotary_dim|kernel|^(behind|ahead)$"), 4096),
    (re.compile(r"rotary_(factor|pct|percentage)$|rope_pct$"), 1),
    (re.compile(r"labels$|hidden|embd|d_model|d_ff|_dim$|width|buckets|distance|bins$"), 1 << 18),
    (re.compile(r"size$|position|seq_len|n_ctx|^frames$"), 1 << 24),
)


def check_config(value: Any, name: str = "", depth: int = 0) -> None:
    """Refuses absurd sizes anywhere in a config.json."""
    if depth > NESTING:
        raise CheckpointError(f"config.json is nested more than {NESTING} deep, so it is damaged.")
    if isinstance(value, dict):
        # Labels and quantizers' settings have keys that mean nothing here.
        for key in value.keys() - {"label2id", "quantization_config"}:
            check_config(value[key], str(key), depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            check_config(item, name, depth + 1)
    elif isinstance(value, int | float):
        _check_size(name, value)


def check_spec(value: object, name: str = "") -> None:
    """Refuses a spec whose numbers no model can have."""
    if isinstance(value, specs.Spec):
        for field in dataclasses.fields(value):  # type: ignore[arg-type]
            check_spec(getattr(value, field.name), field.name)
        if problem := _contradiction(value):
            raise CheckpointError(f"The config cannot be right: {problem}.")
    elif isinstance(value, tuple):
        _check_size(name, len(value))
        for item in value:
            check_spec(item, name)
    elif isinstance(value, int | float):
        if value < 0 or not value < (math.inf if isinstance(value, float) else 2**31):
            raise CheckpointError(f"The config sets {name} to {value!s:.30}, which no model can have.")
        _check_size(name, value)


def _check_size(name: str, value: float) -> None:
    largest = next((limit for pattern, limit in _LARGEST if pattern.search(name)), math.inf)
    if abs(value) > largest:
        raise CheckpointError(f"The config sets {name} to {value!s:.30}, but the limit is {largest:,}.")


def _contradiction(spec: specs.Spec) -> str | None:
    match spec:
        case specs.SelfAttention(position=specs.Rotary(frequencies=pairs)) if 2 * len(pairs) > spec.head_dim:
            return f"it rotates {2 * len(pairs)} features of heads that have {spec.head_dim}"
        case specs.SelfAttention(position=specs.Alibi(slopes=slopes)) if len(slopes) != spec.num_heads:
            return f"it has {len(slopes)} slopes for {spec.num_heads} heads"
        case specs.Branch() if not re.fullmatch(r"[a-z][a-z0-9_]*", spec.name):
            return f"{spec.name!r:.40} is no name for a branch"
        case specs.ModelSpec(encoder=None, decoder=None):
            return "it has neither an encoder nor a decoder"
    return None
