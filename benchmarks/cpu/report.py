"""Turns samples into ratios and verdicts, as a Markdown table and as a plot."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.cpu.contest import Row, Unit
from benchmarks.cpu.turns import Samples

HEADER = "| Row | Work | jquant | Peer | Ratio | Must | Aim |\n|---|---|---|---|---|---|---|"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """Attributes:
    peer: the name of the best peer, or "bound".
    ratio: how many times better jquant is: the median of the rounds' ratios.
    rounds: each system's figure in each round.
    """

    name: str
    title: str
    unit: Unit
    ours: str
    peer: str | None
    ratio: float | None
    must: float | None
    aim: float | None
    rounds: dict[str, list[float]]
    outputs: dict[str, str]

    def meets(self, target: float | None) -> bool:
        return target is not None and self.ratio is not None and self.ratio >= target

    def markdown(self) -> str:
        def figure(name: str | None) -> str:
            if name is None:
                return ""
            value = np.median(self.rounds[name])
            return f"{name}: {value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {self.unit}"

        ratio = "" if self.ratio is None else f"{self.ratio:.2f}x"
        targets = (f"{t:g}x {'met' if self.meets(t) else '**missed**'}" if t else "" for t in (self.must, self.aim))
        return (
            f"| {' | '.join([f'`{self.name}`', self.title, figure(self.ours), figure(self.peer), ratio, *targets])} |"
        )


def result(row: Row, samples: Samples) -> Result:
    rounds = {system.name: [sample.figures[row.unit] for sample in samples[system]] for system in row.systems}
    ours = rounds[row.ours.name]
    if not isinstance(row.against, tuple):
        rounds["bound"] = [row.against] * len(ours)
    power = -1 if row.unit in ("s", "MB") else 1
    ratios = {
        name: float(np.median(np.divide(ours, figures) ** power))
        for name, figures in rounds.items()
        if name != row.ours.name
    }
    peer = min(ratios, key=ratios.__getitem__, default=None)
    return Result(
        name=row.name,
        title=row.work.title,
        unit=row.unit,
        ours=row.ours.name,
        peer=peer,
        ratio=None if peer is None else ratios[peer],
        must=row.must,
        aim=row.aim,
        rounds=rounds,
        outputs={system.name: samples[system][-1].output for system in row.systems},
    )


def plot(results: Sequence[Result], path: Path) -> None:
    """A bar for each row that has a target, from 1 to its ratio."""
    from matplotlib.figure import Figure

    shown = [each for each in results if each.must or each.aim]
    figure = Figure((9, 1.2 + 0.24 * len(shown)), layout="constrained")
    axes, places = figure.subplots(), range(len(shown))
    ratios = np.array([each.ratio for each in shown], float)
    colours = ["tab:red" if each.must and not each.meets(each.must) else "tab:blue" for each in shown]
    axes.barh(places, ratios - 1, left=1, color=colours, height=0.6)
    for target, marker in (("must", "|"), ("aim", "x")):
        axes.scatter([getattr(each, target) or np.nan for each in shown], places, c="k", marker=marker, label=target)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(places, [f"{each.name} against {each.peer}" for each in shown], fontsize=8)
    axes.secondary_yaxis("right").set_yticks(places, [f"{ratio:.2f}x" for ratio in ratios], fontsize=8)
    axes.set(xlabel="Times better than the peer; red misses its must", ylim=(len(shown) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
