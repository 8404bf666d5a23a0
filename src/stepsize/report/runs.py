"""Pictures of logged runs and of forecasts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stepsize.schedules import Schedule, picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Line = tuple[NDArray[np.int64], NDArray[np.float64]]

RUN_SIZE = (7.5, 5.6)
FORECAST_SIZE = (7.5, 4.8)
_MOST_POINTS = 4_000
_MOST_LINES = 7


def draw_run(
    *,
    title: str,
    unit: str,
    rates: Mapping[str, Line],
    schedule: Schedule | None,
    losses: Mapping[str, Line],
    marks: Sequence[tuple[int, str]],
    ax: Axes | None = None,
) -> Axes:
    """Draw rates above losses, in the place of `ax`, and mark steps in both. Return the upper axes."""
    top = ax or _new_axes(RUN_SIZE)
    bottom = _split(top) if rates and losses else top
    top.set_title(title[:80], loc="left", fontsize="medium", parse_math=False)
    if rates:
        _draw_rates(top, rates, schedule)
        picture.tidy(top, unit if bottom is top else "", "learning rate")
    if losses:
        _draw_losses(bottom, losses)
        picture.tidy(bottom, unit, "loss")
    for order, (step, text) in enumerate(marks):
        for panel in {top, bottom}:
            panel.axvline(step, color="tab:red", linewidth=1, linestyle=":")
        height, left = 0.97 - 0.08 * (order % 4), step > np.mean(top.get_xlim())
        top.annotate(
            text,
            (step, height),
            xycoords=top.get_xaxis_transform(),
            xytext=(-3 if left else 3, 0),
            textcoords="offset points",
            ha="right" if left else "left",
            va="top",
            color="tab:red",
            fontsize="small",
        )
    return top


def draw_forecast(
    seen: Sequence[Line], forecasts: Mapping[str, Mapping[str, Any]], loss_name: str, ax: Axes | None = None
) -> Axes:
    """Draw measured losses in grey, under forecasts with the columns `step`, `loss`, `low` and `high`."""
    ax = ax or _new_axes(FORECAST_SIZE)
    legend = {}
    for line in seen:
        (legend["runs fitted"],) = ax.plot(*line, ".", color="0.6", markersize=2.5)
    for name, curve in list(forecasts.items())[:_MOST_LINES]:
        (legend[name],) = ax.plot(curve["step"], curve["loss"], linewidth=1.4)
        ax.fill_between(curve["step"], curve["low"], curve["high"], color=legend[name].get_color(), alpha=0.2, lw=0)
    # The steep start would flatten the ends of the curves, where they differ.
    low = ax.dataLim.y0
    high = max(float(np.quantile(losses, 0.8)) for _, losses in seen)
    high = max([high, *(curve["high"][-1] for curve in forecasts.values())])
    ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    picture.tidy(ax, "update", f"{loss_name[:40]}, with 90% bands")
    ax.yaxis.label.set_parse_math(False)
    _legend(ax, legend, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def _new_axes(size: tuple[float, float]) -> Axes:
    ax = picture.new_axes()
    ax.figure.figure.set_size_inches(size)
    return ax


def _split(ax: Axes) -> Axes:
    """Shrink axes to their upper half, and return new ones below."""
    if (place := ax.get_subplotspec()) is None:
        return ax.twinx()
    halves = place.subgridspec(2, 1)
    ax.set_subplotspec(halves[0])
    ax.tick_params(labelbottom=False)
    return ax.figure.add_subplot(halves[1], sharex=ax)


def _draw_rates(ax: Axes, rates: Mapping[str, Line], schedule: Schedule | None) -> None:
    legend = {}
    for name, line in list(rates.items())[:_MOST_LINES]:
        (legend[name],) = ax.plot(*_thinned(line), ".", markersize=5 if len(line[0]) < 300 else 3)
    if schedule is not None:
        steps = np.unique(np.linspace(0, ax.dataLim.x1, _MOST_POINTS).astype(np.int64))
        style = "steps-post" if len(steps) < 200 else "default"
        (legend[picture.label(schedule)],) = ax.plot(steps, schedule(steps), color="0.15", lw=0.9, drawstyle=style)
    top = ax.dataLim.y1 or 1
    ax.set_ylim(-0.03 * top, 1.3 * top)
    ax.yaxis.set_major_formatter("{x:.3g}")
    _legend(ax, legend, loc="upper left", bbox_to_anchor=(0, 0))


def _draw_losses(ax: Axes, losses: Mapping[str, Line]) -> None:
    legend = {}
    for name, line in list(losses.items())[:_MOST_LINES]:
        (legend[name],) = ax.plot(*_thinned(line), "." if len(line[0]) == 1 else "-", linewidth=1)
    values = np.concatenate([values[np.isfinite(values)] for _, values in losses.values()])
    if len(positive := values[values > 0]) and values.min() >= 0 and positive.max() > 20 * positive.min():
        ax.set_yscale("log", nonpositive="mask")
    _legend(ax, legend, loc="best", ncols=1 + (len(legend) > 4))


def _thinned(line: Line) -> Line:
    """Keep the lowest and the highest value of each stretch, so that no spike is lost."""
    steps, values = line
    if (width := 2 * len(steps) // _MOST_POINTS) <= 2:
        return line
    stretches = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    firsts = np.arange(len(stretches)) * width
    rows = np.union1d(firsts + stretches.argmin(axis=1), firsts + stretches.argmax(axis=1))
    return steps[rows], values[rows]


def _legend(ax: Axes, lines: Mapping[str, Any], **placement: Any) -> None:
    """Add a legend whose labels, which come from users' files, are never read as markup."""
    legend = ax.legend(
        list(lines.values()), [name[:80] for name in lines], fontsize="small", frameon=False, **placement
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
