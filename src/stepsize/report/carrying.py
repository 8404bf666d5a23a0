"""Plots of how a best peak is carried to a larger or longer run, from a result or a suggestion as plain data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stepsize.report.tuning import ACCENT, INK, advice_label, by_rung, frame_scores, legend_beside, rung_colours
from stepsize.schedules.picture import new_axes, tidy
from stepsize.trials.running import HARMLESS_PEAK


def draw_fitted(result: Mapping[str, Any], ax: Axes) -> None:
    """Draw the model's valley at each length and size, and the one that it expects of the full run."""
    fitted, groups, sizes = result["fitted"], by_rung(result), result["sizes"]
    peaks, (low, middle, high) = fitted["peaks"], fitted["full"]
    # A rung is known by its shares of the full run, and takes its name and colour from the plot of scores.
    shares = [
        (first["steps"] / result["steps"], sizes[first["size"]] / max(sizes.values()) if sizes else 1)
        for first, *_ in groups.values()
    ]
    rungs = {int(np.abs(np.log2(shares) - rung[:2]).sum(1).argmin()): rung[2:] for rung in fitted["rungs"]}
    for number, (label, colour) in enumerate(rung_colours(groups).items()):
        diverged = [trial["peak"] for trial in groups[label] if trial["diverged"]]
        ax.plot(diverged, [0] * len(diverged), "x", color=colour)
        if number in rungs:
            line, tried, seen = map(np.array, rungs[number])
            is_dot = (tried > HARMLESS_PEAK) & ~np.isclose(tried[:, None], diverged, rtol=1e-3, atol=0).any(1)
            ax.plot(peaks, line, color=colour, lw=1, label=label)
            ax.plot(tried[is_dot], seen[is_dot], "o", color=colour, ms=4)
    ax.fill_between(peaks, low, high, color=ACCENT, alpha=0.15, lw=0)
    ax.plot(peaks, middle, color=ACCENT, lw=2.5, label="the full run,\nand its doubt")
    ax.axvline(result["peak"], color=ACCENT, ls=":", label=advice_label(result))
    ax.set(xscale="log", xmargin=0.02, ylim=(-0.03, 1.08))
    ax.yaxis.set_major_formatter("{x:.0%}")
    tidy(ax, "peak learning rate", "share of what the best peak gains")
    legend_beside(ax)


def draw_suggestion(suggestion: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Draw how the peak is carried to the new run or, if that is like the past ones, their scores."""
    if suggestion["trend"]:
        return draw_trend(suggestion, ax)
    if not (sweep := suggestion["sweep"]):
        raise ValueError(f"There is nothing to draw, because {suggestion['reason']}")
    ax = ax or new_axes()
    ax.plot(*np.array(sweep["best"], float).T, "o-", color=INK, ms=4, label="best run at each peak")
    if peak := suggestion["peak"]:
        ax.axvspan(*suggestion["interval"], color=ACCENT, alpha=0.12, lw=0, label="holds the best,\n9 times in 10")
        ax.axvline(peak, color=ACCENT, label=f"use {peak:g}")
    frame_scores(ax, sweep["best"], [], sweep["metric"], maximize=sweep["maximize"])
    return ax


def draw_trend(suggestion: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Draw the best peaks that were seen along one axis, and the band in which the best lies."""
    ax, trend = ax or new_axes(), suggestion["trend"]
    (places, low, middle, high), (tried, seen, brought) = np.transpose(trend["band"]), np.transpose(trend["seen"])
    ax.fill_between(places, low, high, color=ACCENT, alpha=0.12, lw=0, label="holds the best, 9 times in 10")
    ax.plot(places, middle, color=ACCENT, lw=1)
    if np.allclose(seen, brought, rtol=0.05):
        ax.plot(tried, seen, "o", color=INK, ms=5, label="best run")
    else:
        ax.plot(tried, seen, "o", color=INK, mfc="none", alpha=0.4, ms=5, label="best run at each size and length")
        ax.plot(tried, brought, "o", color=INK, ms=5, label="the same, brought to the new run's other settings")
    if peak := suggestion["peak"]:
        ax.plot(trend["target"], peak, "*", color=ACCENT, ms=15, label=f"use {peak:g}")
    ax.set(xscale="log", yscale="log")
    tidy(ax, "parameters" if trend["axis"] == "size" else trend["axis"], "peak learning rate")
    ax.legend(fontsize="small")
    return ax
