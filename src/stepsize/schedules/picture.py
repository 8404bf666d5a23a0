"""Pictures of schedules."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ASSUMED_STEPS = 10_000


class _Plottable(Protocol):
    """What a picture needs of a schedule."""

    @property
    def total(self) -> int | None: ...
    @property
    def warmup_steps(self) -> int: ...
    @property
    def cooldown_start(self) -> int | None: ...
    def over(self, steps: int) -> Any: ...
    def with_default_peak(self, peak: float) -> Any: ...
    def __call__(self, t: Any) -> Any: ...


def drawable(schedule: _Plottable) -> Any:
    """Stand in for what a schedule leaves open: a peak of 1, and a run of `ASSUMED_STEPS`."""
    if schedule.total is None:
        warmup = getattr(schedule, "warmup", 0)
        schedule = schedule.over(max(ASSUMED_STEPS, 10 * warmup if isinstance(warmup, int) else 0))
    return schedule.with_default_peak(1)


def sample(schedule: _Plottable, points: int = 2_000) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return updates spread over a drawable schedule, with its corners among them, and their rates."""
    total = schedule.total or 0
    corners = np.array([schedule.warmup_steps, schedule.cooldown_start or 0]).clip(max=total)
    steps = np.union1d(np.linspace(0, total, points).round().astype(np.int64), corners)
    return steps, schedule(steps).astype(np.float64)


def new_axes() -> Axes:
    """Open a figure that `pyplot.show()` and notebooks display."""
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(7, 3.8), layout="constrained")[1]


def tidy(ax: Axes, x: str, y: str) -> None:
    """Label axes in the style of all stepsize's plots."""
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)


def label(schedule: _Plottable) -> str:
    """Return a schedule's text, cut to fit a legend."""
    text = str(schedule)
    return text if len(text) <= 80 else f"{text[:79]}…"


def draw(schedules: Sequence[_Plottable], ax: Axes | None = None) -> Axes:
    """Draw schedules on one pair of axes."""
    ax = ax or new_axes()
    for schedule in schedules:
        ax.plot(*sample(drawable(schedule)), label=label(schedule))
    no_total, no_peak = (any(getattr(item, name) is None for item in schedules) for name in ("total", "peak"))
    tidy(ax, "update" + " (run length assumed)" * no_total, "share of the peak" if no_peak else "learning rate")
    ax.set_ylim(0, 1.05 * ax.dataLim.y1 or 1)
    ax.legend(fontsize="small", frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def save(paint: Callable[[Axes], object], target: Path | io.StringIO, size: tuple[float, float] = (7, 3.8)) -> None:
    """Draw on a figure that no window shows, and write it to a file, or as SVG to a buffer."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    paint(figure.subplots())
    figure.savefig(target, dpi=150, format=None if isinstance(target, Path) else "svg")


def svg(paint: Callable[[Axes], object], size: tuple[float, float] = (7, 3.8)) -> str:
    """Return a drawing as an SVG element."""
    save(paint, buffer := io.StringIO(), size)
    return "<svg" + buffer.getvalue().split("<svg", 1)[1]


def thumbnail(schedule: _Plottable) -> str | None:
    """Return a small picture for notebooks; None, which shows the text, if lengths are still open."""
    try:
        return svg(lambda ax: draw([schedule], ax), size=(5.5, 2.4))
    except ValueError:
        return None
