"""The results of an evaluation, as data and as tables."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jquant.evaluation.fidelity import Fidelity
from jquant.evaluation.layers import LayerError
from jquant.evaluation.speed import Speed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """One version of the model.

    Attributes:
        scores: "wer" in percent for speech; "bleu" for translation.
    """

    name: str
    weight_bytes: int
    load_seconds: float
    fidelity: Fidelity
    scores: Mapping[str, float]
    speed: Speed | None
    layers: tuple[LayerError, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Attributes:
    results: first that of the model itself, which the others are compared with.
    """

    model: str
    device: str
    results: tuple[Result, ...]

    def as_dict(self) -> dict[str, Any]:
        """Plain data for JSON, which has no NaN or infinity: None stands for those."""
        return _finite(dataclasses.asdict(self))

    def table(self) -> str:
        """Markdown: a row for each version, then a row for each layer if those were measured."""
        columns = {title: [cell(result) for result in self.results] for title, cell in _COLUMNS.items()}
        if len(self.results) == 1:
            del columns["KL"], columns["Top-1 %"]
        tables = [_markdown({title: cells for title, cells in columns.items() if any(cells)})]
        if measured := [result for result in self.results if result.layers]:
            errors = {"Layer": [layer.path for layer in measured[0].layers]}
            for result in measured:
                errors[f"{result.name}: own %"] = [f"{100 * layer.own:.2f}" for layer in result.layers]
                errors[f"{result.name}: accumulated %"] = [f"{100 * layer.accumulated:.2f}" for layer in result.layers]
            tables.append(_markdown(errors))
        return "\n\n".join(tables)


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _divergence(fidelity: Fidelity) -> str:
    # Three digits at any size, and the same places for the error.
    places = min(max(2 - math.floor(math.log10(fidelity.kl)), 0), 6) if 0 < fidelity.kl < math.inf else 0
    return f"{fidelity.kl:.{places}f}" + (f" ± {fidelity.kl_error:.{places}f}" if fidelity.kl_error else "")


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "Scheme": lambda result: result.name,
    "MB": lambda result: f"{result.weight_bytes / 1e6:.1f}",
    "Perplexity": lambda result: _number(result.fidelity.perplexity, ".2f"),
    "KL": lambda result: _divergence(result.fidelity),
    "Top-1 %": lambda result: f"{100 * result.fidelity.top1:.1f}",
    "WER %": lambda result: _number(result.scores.get("wer"), ".2f"),
    "BLEU": lambda result: _number(result.scores.get("bleu"), ".2f"),
    "Score tok/s": lambda result: f"{result.speed.scoring:,.0f}" if result.speed else "",
    "Decode tok/s": lambda result: _number(result.speed.decoding, ",.1f") if result.speed else "",
    "Load s": lambda result: f"{result.load_seconds:.1f}",
}


def _markdown(columns: Mapping[str, Sequence[str]]) -> str:
    """The first column is aligned left and the others right."""
    filled: list[list[str]] = []
    for title, cells in columns.items():
        width = max(map(len, (title, *cells)))
        align, rule = (str.rjust, "-" * (width - 1) + ":") if filled else (str.ljust, "-" * width)
        filled.append([align(cell, width) for cell in (title, rule, *cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*filled, strict=True))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
