"""Plots of how a best peak is carried to a larger or longer run, from a result or a suggestion as plain data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from stepsize.report.tuning import ACCENT, INK
from stepsize.schedules.picture import new_axes, tidy


def draw_fitted(result: Mapping[str, Any], ax: Axes) -> None:
    """Draw the model's valley at each length and size, and the one that it expects of the full run."""
    fitted, sizes = result["fitted"], result["sizes"]
    peaks, (low, middle, high) = fitted["peaks"], fitted["full"]
    colours = colormaps["viridis"](np.linspace(0.8, 0, len(fitted["rungs"])))
    for (length, size, line, tried, seen), colour in zip(fitted["rungs"], colours, strict=True):
        label = f"{result['steps'] * 2**length:,.0f} {result['step_name']}"
        ax.plot(peaks, line, color=colour, lw=1, label=label + f", {2**size:.1%} of the size" * (len(sizes) > 1))
        ax.plot(tried, seen, "o", color=colour, ms=4)
    ax.fill_between(peaks, low, high, color=ACCENT, alpha=0.15, lw=0)
    ax.plot(peaks, middle, color=ACCENT, lw=2.5, label="the full run, and its doubt")
    if not result["values"]:
        ax.axvline(result["peak"], color=ACCENT, ls=":", label=f"use {result['peak']:g}")
    ax.set(xscale="log", xlim=(peaks[0], peaks[-1]), ylim=(-0.03, 1.08))
    ax.yaxis.set_major_formatter("{x:.0%}")
    tidy(ax, "peak learning rate", "share of what the best peak gains")
    ax.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def draw_trend(suggestion: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Draw the best peaks that were seen along one axis, and the band in which the best lies."""
    if not (trend := suggestion["trend"]):
        raise ValueError("There is nothing to draw: the runs and the new one are all of one size and length.")
    ax = ax or new_axes()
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
