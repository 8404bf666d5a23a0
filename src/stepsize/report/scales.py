"""Vertical axes on which both the close calls and the bad runs can be seen."""

import math

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike, NDArray

_REACH = 30  # Times as far from the best as what must be shown. A value beyond it has blown up.
_CROWDED = 8  # The values' range, over that of the best third, from which those are magnified.
_MOST_MAGNIFIED = 1000
_MARGIN = 0.08
_TICKS = 7


def fit_range(ax: Axes, low: float, high: float) -> None:
    """Show these values, and let those that blew up leave the picture."""
    margin = _MARGIN * (high - low) or 0.05 * abs(high) or 1
    ax.set_ylim(low - margin, high + margin)
    ax.ticklabel_format(axis="y", useOffset=False)


def fit_values(ax: Axes, values: ArrayLike, needed: ArrayLike, *, maximize: bool = False) -> bool:
    """Show the `needed` values and all others within reach. Return whether the axis is magnified near the best.

    Good trials differ by a sliver of what training gains. The scale is then the log of the distance from the best.
    """
    sign = -1 if maximize else 1
    losses, musts = sign * np.asarray(values, float), sign * np.asarray(needed, float)
    least = min(losses.min(), musts.min())
    gaps = np.append(losses, musts) - least
    gaps = gaps[gaps <= _REACH * (musts.max() - least or np.inf)]
    best, span = sign * least, gaps.max()
    width = max(float(np.quantile(losses - least, 1 / 3)), span / _MOST_MAGNIFIED)
    if span <= _CROWDED * width:
        fit_range(ax, *sorted([best, best + sign * span]))
        return False

    def value_at(height: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(best + width * np.sinh(np.asarray(height, float)))

    top = sign * math.asinh(span / width)
    ax.set_ylim(*sorted(value_at([-_MARGIN * top, (1 + _MARGIN) * top])))
    ax.set_yscale("function", functions=(lambda value: np.arcsinh((value - best) / width), value_at))
    heights = np.linspace(0, top, _TICKS)
    # Each tick has the fewest digits that keep it apart from its neighbours.
    digits = -np.floor(np.log10(width * np.cosh(heights) * abs(top) / _TICKS)).astype(int)
    ax.set_yticks([round(tick, own) for tick, own in zip(value_at(heights).tolist(), digits.tolist(), strict=True)])
    ax.yaxis.set_major_formatter("{x:z.12g}")
    return True
