"""What `suggest` returns."""

import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stepsize.search.judging.trends import Estimate, Trend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PREFIXES = {"T": 1e12, "B": 1e9, "M": 1e6}


class Length(NamedTuple):
    """A run's length, in `"tokens"`, `"steps"` or `"epochs"`."""

    name: str
    amount: float


class Sweep(NamedTuple):
    """The best score at each peak of some runs, which is None where all diverged."""

    metric: str
    maximize: bool
    best: list[tuple[float, float | None]]


def on_the_prior(name: str) -> str:
    """Say that the runs show nothing along an axis."""
    return f"The runs do not vary in {name}, so the way to the new run's {name} rests on the prior."


@dataclass(frozen=True, repr=False)
class Suggestion:
    """The settings for a new run, from past ones. Print it for a summary.

    Attributes:
        target: The size and the length that it is for, as far as they are known.
        runs: How many runs it rests on.
        peak: The peak to use. None, like `interval`, if the runs cannot support one.
        interval: Where the best peak lies, nine times in ten.
        reason: Why there is no peak, or None.
        values: The batch size and other settings to use with it.
        intervals: Where the best value of each lies, nine times in ten, if the runs varied it.
        exponents: For `"peak"` and each setting, the powers of the size and of the length that its best value follows.
        next_run: The run that would remove most of the doubt about the peak.
        notes: What rests on the prior, and what was left out.
        trend: What `plot` draws.
        sweep: What it draws instead, if the runs and the new one are all of one size and length.
        early_octave: From searches, log₂ of the best peak of a short trial, by which `past=` tells how alike a job is.
        maximize: From searches, whether higher scores were better.
    """

    target: dict[str, float]
    runs: int
    peak: float | None = None
    interval: tuple[float, float] | None = None
    reason: str | None = None
    values: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    exponents: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    next_run: dict[str, float] | None = None
    notes: tuple[str, ...] = ()
    trend: Trend | None = None
    early_octave: float | None = None
    sweep: Sweep | None = None
    maximize: bool | None = None

    @property
    def conclusive(self) -> bool:
        """Whether there is a recommendation."""
        return self.reason is None

    def to_dict(self) -> dict[str, Any]:
        """Return the suggestion as plain data."""
        exponents = {name: {axis: own[axis]._asdict() for axis in own} for name, own in self.exponents.items()}
        return vars(self) | {
            "conclusive": self.conclusive,
            "exponents": exponents,
            "trend": self.trend and self.trend._asdict(),
            "sweep": self.sweep and self.sweep._asdict(),
        }

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the band that carries the past runs' best peaks to the new one or, with no way to go, their scores."""
        from stepsize.report.carrying import draw_suggestion

        return draw_suggestion(self.to_dict(), ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plot, as `.png` or `.svg`."""
        from stepsize.report.carrying import draw_suggestion
        from stepsize.schedules import picture

        if Path(path).suffix.lower() not in (".png", ".svg"):
            raise ValueError(f"{path}: a plot ends in .png or .svg.")
        picture.save(partial(draw_suggestion, self.to_dict()), Path(path))

    def __repr__(self) -> str:
        place = f" for {_described(self.target)}" * bool(self.target)
        lines = [f"No suggestion{place}: {self.reason}"]
        if self.interval:
            lines = [f"Use peak {self.peak:g}{place}; the best lies {_between(*self.interval)}, nine times in ten."]
        for name, value in self.values.items():
            doubt = f"the best lies {_between(*self.intervals[name])}" if name in self.intervals else "held"
            lines.append(f"  {name}: {_written(name, value)} ({doubt})")
        for name, powers in self.exponents.items():
            factors = (f"{axis}^{power:.2f} ({low:.2f} to {high:.2f})" for axis, (power, low, high) in powers.items())
            lines += [f"The best {name} goes as {' × '.join(factors)}."] * bool(powers)
        if self.next_run:
            lines.append(f"The run that would teach most: {_described(self.next_run)}.")
        return "\n".join([*lines, f"This rests on {self.runs:,} run{'s' * (self.runs != 1)}.", *self.notes])


def _described(numbers: dict[str, float]) -> str:
    return ", ".join(f"{name} {_written(name, number)}" for name, number in numbers.items())


def _between(low: float, high: float) -> str:
    return f"between {_written('', low)} and {_written('', high)}"


def _written(name: str, number: float) -> str:
    for prefix, unit in _PREFIXES.items():
        if name in ("size", "tokens") and number >= unit:
            return f"{number / unit:.3g}{prefix}"
    return f"{number:,.0f}" if number >= 1000 else f"{number:.6g}"
