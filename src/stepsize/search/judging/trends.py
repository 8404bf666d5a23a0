"""How the best peak moves with the length and the size, as numbers to print and to draw."""

from typing import NamedTuple

import numpy as np

from stepsize.search.model.observations import Floats
from stepsize.search.model.posterior import TrialPosterior
from stepsize.search.model.valley import Valleys

LENGTH, SIZE = 0, 1
_MARGIN = 0.25  # Octaves.
_POINTS = 24
_BELOW, _ABOVE = 7, 5  # Octaves of a valley that are drawn.


class Estimate(NamedTuple):
    """A number, and where it lies nine times in ten."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: Floats) -> Estimate:
        """Sum up some draws."""
        return cls(*np.quantile(draws, [0.5, 0.05, 0.95]).tolist())


class Trend(NamedTuple):
    """The best peak along the axis of the size or, if that does not vary, of the length.

    Attributes:
        axis: `"size"`, or the name of the length.
        target: The full run's place on it.
        band: Rows of a place on the axis, and the 5th, 50th and 95th percentile of the best peak there.
        seen: Rows of a place, the peak of the best run there, and the same brought to the rest of the full run.
    """

    axis: str
    target: float
    band: list[list[float]]
    seen: list[list[float]]


class Fitted(NamedTuple):
    """The valleys that the model sees, as shares of what the best peak gains at each length and size.

    Attributes:
        peaks: Where they are drawn.
        rungs: For each length and size, the log₂ of both as shares of the full run's, the median at each peak, and the
            peaks and shares of its trials.
        full: The 5th, 50th and 95th percentile for the full run.
    """

    peaks: list[float]
    rungs: list[tuple[float, float, list[float], list[float], list[float]]]
    full: list[list[float]]


def fitted(posterior: TrialPosterior) -> Fitted:
    """Return the valleys of the rungs that trained, and that of the full run."""
    trials, full = posterior.trials, posterior.valleys()
    places = np.median(full.place), trials.octaves[trials.leaders[-1]]
    line = np.linspace(min(places) - _BELOW, max(places) + _ABOVE, 4 * _POINTS, dtype=np.float32)

    def shares(valley: Valleys) -> Floats:
        return valley.gain(line[:, None]) * (1 - valley.breakdown(line[:, None]))

    rungs = []
    for rung, leader in enumerate(trials.leaders):
        if trials.gains[leader] > 0:
            place, own = (trials.rung_lengths[rung].item(), trials.rung_sizes[rung].item()), trials.rung == rung
            middle = np.median(shares(posterior.expected(*place)), axis=1)
            seen = trials.gains[own] / trials.gains[leader] * np.interp(trials.octaves[leader], line, middle)
            seen = np.nan_to_num(seen).clip(min=0)
            rungs.append((*place, middle.tolist(), np.exp2(trials.octaves[own]).tolist(), seen.tolist()))
    return Fitted(np.exp2(line).tolist(), rungs, np.quantile(shares(full), [0.05, 0.5, 0.95], axis=1).tolist())


def line_over(low: float, high: float) -> Floats:
    """Return the octaves at which to draw a trend."""
    return np.linspace(low - _MARGIN, high + _MARGIN, _POINTS)


def spans(posterior: TrialPosterior) -> dict[int, tuple[float, float]]:
    """Return the ends of the lengths and of the sizes over which the peak is carried, as far as they differ."""
    ends = {LENGTH: [posterior.anchor[0] - 1, posterior.anchor[0], 0], SIZE: [*posterior.trials.rung_sizes.tolist(), 0]}
    return {axis: (min(own), max(own)) for axis, own in ends.items() if max(own) > min(own)}


def exponents(posterior: TrialPosterior, axis: int) -> Floats:
    """Return draws of the power of the length or the size that the best peak follows."""
    start, end = spans(posterior)[axis]
    low, high = (posterior.valleys(*each * np.eye(2)[axis]).place[0] for each in (start, end))
    powers: Floats = (high - low) / (end - start)
    return powers


def trend(posterior: TrialPosterior, axis: int, name: str, target: float) -> Trend:
    """Return the trend along an axis, given its name and the full run's place on it."""
    trials, along = posterior.trials, np.eye(2)[axis]
    is_shown = (np.bincount(trials.rung) > 1) & (trials.gains[trials.leaders] > 0) | (
        trials.rung_lengths == posterior.anchor[0]
    )
    rungs, octaves = (
        np.column_stack([trials.rung_lengths, trials.rung_sizes])[is_shown],
        trials.octaves[trials.leaders][is_shown],
    )
    line = line_over(min(*rungs[:, axis], 0), spans(posterior)[axis][1])
    band = np.quantile([_best_octaves(posterior, *x * along) for x in line], [0.05, 0.5, 0.95], axis=1)
    moves = [np.median(posterior.expected(*rung * along).place - posterior.expected(*rung).place) for rung in rungs]
    rows = [[line + np.log2(target), *band], [rungs[:, axis] + np.log2(target), octaves, octaves + moves]]
    return Trend(name, target, *(np.exp2(each).T.tolist() for each in rows))


def _best_octaves(posterior: TrialPosterior, length: float, size: float) -> Floats:
    """Return draws of the best peak, which lies short of the valley's bottom where runs break down first."""
    octaves, regrets = posterior.regrets(size=size, length=length)
    return octaves[regrets.argmin(0)]
