"""The plot of a range test."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stepsize.report.tuning import ACCENT, fit_range
from stepsize.schedules.picture import new_axes, tidy


def draw_range_test(result: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Draw a range test, from `RangeTestResult.to_dict()`."""
    ax = ax or new_axes()
    losses = np.array(result["losses"])
    ax.plot(result["rates"], np.where(np.isfinite(losses), losses, np.nan), color="#1e3a5f")
    if len(finite := losses[np.isfinite(losses)]):
        low, high = finite.min(), finite[: max(finite.argmin() + 1, 5)].max()
        fit_range(ax, low, high + 0.4 * (high - low))
    if result["bounds"]:
        lower, upper = result["bounds"]
        ax.axvspan(lower, upper, color=ACCENT, alpha=0.12, lw=0, label=f"bounds {lower:g} to {upper:g}")
        ax.axvline(result["suggestion"], color=ACCENT, label=f"suggestion {result['suggestion']:g}")
        if result["divergence"]:
            ax.axvline(result["divergence"], color="crimson", ls=":", label=f"diverges at {result['divergence']:g}")
        ax.legend(fontsize="small")
    ax.set_xscale("log")
    tidy(ax, "learning rate", "loss")
    return ax
