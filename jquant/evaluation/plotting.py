"""Loss against size and against speed."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jquant.errors import InputError
from jquant.evaluation.extras import require
from jquant.evaluation.report import Report, Result

_Measure = Callable[[Result], float | None]

_DIVERGENCE = "KL divergence from float (nats)"
_LOSSES: dict[str, _Measure] = {
    _DIVERGENCE: lambda result: result.fidelity.kl,
    "Word error rate (%)": lambda result: result.scores.get("wer"),
    "BLEU (higher is better)": lambda result: result.scores.get("bleu"),
}
_COSTS: dict[str, _Measure] = {
    "Size (MB)": lambda result: result.weight_bytes / 1e6,
    "Decoding (tokens/s)": lambda result: result.speed.decoding if result.speed else None,
    "Scoring (tokens/s)": lambda result: result.speed.scoring if result.speed else None,
}
_MARKERS = "osD^vP*X<>h"


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raises what `plot` would, so that a long evaluation need not come first."""
    path = Path(path)
    formats = require("matplotlib.backend_bases", "Plotting").FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise InputError(f"{path} names no picture format; end it in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist; create it, or put the plot elsewhere.")


def plot(report: Report, path: str | os.PathLike[str]) -> None:
    """Saves `draw(report)` in the format that the path's ending names."""
    check_destination(path)
    try:
        draw(report).savefig(path, dpi=130)
    except OSError as error:
        raise InputError(f"The plot cannot be written to {path}: {error.strerror}.") from error


def draw(report: Report) -> Any:
    """A matplotlib figure with a row of panels for each loss, and a column for size and each speed."""
    first, *others = report.results
    if not others:
        raise InputError("A plot compares schemes with the float model; name at least one.")
    losses, costs = ({k: get for k, get in found.items() if get(first) is not None} for found in (_LOSSES, _COSTS))
    size = (2.5 + 3.4 * len(costs), 0.6 + 3.5 * len(losses))
    figure = require("matplotlib.figure", "Plotting").Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(losses), len(costs), squeeze=False, sharex="col", sharey="row")
    for row, (loss_name, loss) in zip(panels, losses.items(), strict=True):
        row[0].set_ylabel(loss_name)
        for panel, (cost_name, cost) in zip(row, costs.items(), strict=True):
            _draw_panel(panel, report, cost, loss, is_divergence=loss_name == _DIVERGENCE)
            panel.set_xlabel(cost_name)
            panel.label_outer()
    figure.suptitle(f"{report.model} on {report.device}", parse_math=False)
    names = [result.name.replace("$", r"\$") for result in report.results]
    figure.legend(panels[0, 0].lines, names, loc="outside right center", frameon=False)
    return figure


def _draw_panel(panel: Any, report: Report, cost: _Measure, loss: _Measure, *, is_divergence: bool) -> None:
    first, *others = report.results
    # The float model is drawn as lines, since its divergence is zero, for which a logarithmic axis has no place.
    panel.axvline(cost(first), color="0.4", linestyle="--")
    drawn = []
    for index, result in enumerate(others):
        value = loss(result)
        if value is None or not math.isfinite(value) or (is_divergence and value <= 0):
            value = math.nan
        else:
            drawn.append(value)
        panel.plot(cost(result), value, _MARKERS[index % len(_MARKERS)], color=f"C{index}", markersize=8, clip_on=False)
    if is_divergence:
        panel.set_yscale("log")
        decades = [math.log10(value) for value in drawn or [1e-3]]
        panel.set_ylim(10 ** math.floor(min(decades) - 0.05), 10 ** math.ceil(max(decades) + 0.05))
    else:
        panel.axhline(loss(first), color="0.4", linestyle="--")
        panel.set_ylim(0, 1.1 * max(1, loss(first) or 0, *drawn))
    panel.set_xlim(0, 1.1 * max(cost(result) or 0 for result in report.results))
    panel.grid(alpha=0.3)
