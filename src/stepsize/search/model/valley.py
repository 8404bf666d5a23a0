"""The form of the score against the peak, and how it changes with the length and the size.

A run `d` octaves above the best peak gains 1 / (1 + h) of what the best run gains over an untrained model, where

    h = wall · r(d, left) + bowl · r(d, 1/4),
    r(d, a) = (2^(−a·d) − 1) / a + (2^(right·d) − 1) / right.

Each `r` is least at d = 0, and rises exponentially on both sides. The first term is the wall of peaks too low to
learn with, and the second the gentle slope of the floor. Beyond an edge, a run breaks down instead.
"""

from typing import NamedTuple

import numpy as np

from stepsize.search.model.observations import Floats, Ints
from stepsize.search.model.prior import Parameters, priors

_BOWL_STEEPNESS = np.float32(0.25)
_STEADY = np.float32(0.2)  # What remains of the size's effect where the parametrisation cancels it.


class Valleys(NamedTuple):
    """A valley for each rung (row) and draw (column)."""

    place: Floats
    edge: Floats
    wall: Floats
    bowl: Floats
    left: Floats
    right: Floats

    def rows(self, index: Ints) -> Valleys:
        """Return the valleys of these rungs."""
        place, edge, wall, bowl = (part[index] for part in self[:4])
        return Valleys(place, edge, wall, bowl, self.left, self.right)

    def gain(self, octaves: Floats) -> Floats:
        """Return what runs that do not break down gain, as a share of the valley's depth."""
        distance = octaves - self.place
        above = exponential(distance, self.right)
        height = self.wall * (exponential(-distance, self.left) + above)
        height += self.bowl * (exponential(-distance, _BOWL_STEEPNESS) + above)
        gain: Floats = 1 / (1 + np.abs(height))  # Rounding can make a height of zero negative.
        return gain

    def breakdown(self, octaves: Floats) -> Floats:
        """Return the chance that runs break down."""
        errors = priors().errors
        odds_against = np.exp(np.minimum((self.edge - octaves) / errors.edge, 20))
        chance: Floats = errors.stray + (1 - 10 * errors.stray) / (1 + odds_against)
        return chance


def valleys(draws: Parameters, longer: Floats, waking: Floats, larger: Floats | None = None) -> Valleys:
    """Return the valleys of some rungs, each given as a row.

    Args:
        draws: The parameters.
        longer: The doublings of length from the anchor to the rung.
        waking: How much less asleep a run is there than at the anchor.
        larger: The doublings of size.
    """
    onset, start, margin, width = (draws[name] for name in ("onset", "place", "margin", "width"))
    fallen = draws["fall"] * _ramp(-onset)
    if larger is not None:
        start = start + _by_size(draws, longer, larger)
        onset, margin = onset + draws["size_onset"] * larger, margin + draws["size_margin"] * larger
        width = width + draws["size_widening"] * larger
    overfitting = draws["fall"] * _ramp(longer - onset) - fallen
    jump = np.maximum(draws["jump"], 0) * waking
    place = start + draws["drift"] * longer + draws["bend"] * _bent(longer) - overfitting + jump
    edge = start + fallen + margin + draws["edge_drift"] * longer + priors().waking.edge * jump
    left, right = _power(draws["left"], -4, 1.5), _power(draws["right"], -4, 3.5)
    width = _power(width + draws["widening"] * (longer - overfitting), -1, 5)
    wall = 1 / (exponential(width, left) + exponential(-width, right))
    return Valleys(place, edge, wall, _power(draws["bowl"] + draws["flattening"] * longer, -14, 0), left, right)


def _by_size(draws: Parameters, longer: Floats, larger: Floats) -> Floats:
    """Return how far the size moves the best peak, overfitting aside."""
    drift = draws["size_drift"] + draws["size_twist"] * np.sign(longer) * _bent(longer)
    moved: Floats = drift * larger + draws["size_bend"] * (np.sqrt(4 + larger * larger) - 2)
    moved *= np.where(draws["steady"] > 0, _STEADY, np.float32(1))
    return moved


def _bent(longer: Floats) -> Floats:
    """A distance that counts for less the farther it is."""
    distance: Floats = np.sqrt(4 + 4 * np.abs(longer)) - 2
    return distance


def exponential(distance: Floats, steepness: Floats | np.float32) -> Floats:
    """Return one wall: (2^(steepness · distance) − 1) / steepness."""
    rise: Floats = (np.exp(np.minimum(0.6931472 * steepness * distance, 20)) - 1) / steepness
    return rise


def _ramp(x: Floats) -> Floats:
    """max(x, 0), with its corner rounded."""
    ramp: Floats = (x + np.sqrt(x * x + 0.5)) / 2
    return ramp


def _power(exponent: Floats, least: float, most: float) -> Floats:
    """2 to a power that single precision can work with."""
    return np.exp(0.6931472 * np.minimum(np.maximum(exponent, least), most))
