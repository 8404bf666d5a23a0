"""The plot of how a best peak is carried to a larger or longer run, from a suggestion as plain data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stepsize.report.tuning import ACCENT, INK
from stepsize.schedules.picture import new_axes, tidy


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
