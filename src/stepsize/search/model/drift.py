"""How the best peak moves with the length of the run.

The hidden state is the best peak and its slope, in octaves per doubling of length. A Bayesian
filter on a grid carries it from each length tried to the next, and at last to the full run. Three
things are observed at each length:

- Where the valley of scores lies.
- How much the best score gained from the extra length. A run twice as long at half the peak does at
  least as well, so a gain that is small beside the valley's depth means that the best peak is falling.
- Whether the training loss prefers a higher peak than the score does. Then the run overfits: peak ×
  length is all that matters, and the best peak halves with each doubling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepsize.search.model.points import Point, by_length
from stepsize.search.model.valley import (
    OCTAVES,
    SPACING,
    STEEPNESS,
    STEEPNESS_PRIOR,
    Floats,
    Valley,
    excess,
    fit_valley,
)

SLOPES: Floats = np.linspace(0.4, -1.4, 13, dtype=np.float64)
_OVERFIT_SLOPE = -1.25  # A little past −1: a longer run at the same peak × length also has less noise.
_OVERFIT_ONSET = 0.007  # The chance, at each doubling, that a run starts to overfit.
_USUAL_SLOPE, _SETTLING = -0.15, 0.1  # Short of overfitting, a slope goes this share of the way back each doubling.
_TRUSTED_STEPS = 60  # The training loss of a shorter run is mostly luck.
_NEXT_TO_NOTHING = 0.2  # As a share of the most that any trial gained on an untrained model.
_SLOPE_WANDER, _PEAK_WANDER = 0.12, 0.2  # Standard deviations over one doubling.
_DEPTH_POWER = -0.35  # Valleys get shallower with length, roughly by this power.


def _bell(x: Floats, centre: Floats | float, width: float) -> Floats:
    return np.exp(-0.5 * ((x - centre) / width) ** 2)


def _normalised(weights: Floats) -> Floats:
    result: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return result


_OVERFIT_SLOPES = _normalised(_bell(SLOPES, _OVERFIT_SLOPE, 0.2))


def blurred(weights: Floats, width: float, shift: float = 0.0) -> Floats:
    """Spread weights over `OCTAVES` by a normal distribution."""
    reach = math.ceil((abs(shift) + 4 * width) / SPACING)
    kernel = _normalised(_bell(np.arange(-reach, reach + 1, dtype=np.float64) * SPACING, shift, width))
    return np.convolve(weights, kernel)[reach:-reach]


@dataclass(frozen=True)
class Belief:
    """Probabilities over (`SLOPES`, `OCTAVES`) for a run of `steps` updates."""

    weights: Floats
    steps: int

    @property
    def peaks(self) -> Floats:
        """The probability of each of `OCTAVES` being the best."""
        return _normalised(self.weights.sum(axis=0))

    @property
    def slope(self) -> float:
        """The expected slope."""
        return float(_normalised(self.weights.sum(axis=1)) @ SLOPES)

    def quantile(self, share: float) -> float:
        """Return the octave below which the best peak lies with this probability."""
        return float(np.interp(share, np.cumsum(self.peaks), OCTAVES + SPACING / 2))

    def safest(self) -> float:
        """Return the octave with the least expected excess score, which leans to the gentle side."""
        choices = self.quantile(0.5) + np.arange(-3, 1, 1 / 16)
        likely = self.peaks > 1e-5
        distance = (choices[:, None] - OCTAVES[likely])[..., None]
        return float(choices[np.argmin(excess(distance, STEEPNESS) @ STEEPNESS_PRIOR @ self.peaks[likely])])

    def at(self, steps: int) -> "Belief":
        """Carry the belief to a run of another length."""
        doublings = math.log2(steps / self.steps)
        if doublings <= 0:
            return self
        settled = np.where(SLOPES < -1, SLOPES, _USUAL_SLOPE + (SLOPES - _USUAL_SLOPE) * (1 - _SETTLING) ** doublings)
        change = _normalised(_bell(SLOPES, settled[:, None], _SLOPE_WANDER * math.sqrt(doublings)))
        onset = 1 - (1 - _OVERFIT_ONSET) ** doublings
        change = (1 - onset) * change + onset * _OVERFIT_SLOPES
        jitter = max(_PEAK_WANDER * math.sqrt(doublings), SPACING / 2)
        rows = change.T @ self.weights
        moved = [blurred(row, jitter, slope * doublings) for row, slope in zip(rows, SLOPES, strict=True)]
        return Belief(np.array(moved), steps)

    def given(self, peaks: Floats, slopes: Floats | float) -> "Belief":
        """Weigh in an observation's likelihoods over peaks and over slopes."""
        weights = self.weights * peaks * np.reshape(slopes, (-1, 1))
        return Belief(weights / weights.sum(), self.steps)

    def overfitting(self, chance: float) -> "Belief":
        """Allow that overfitting has set in by now, whatever the slope has been."""
        return Belief((1 - chance) * self.weights + chance * np.outer(_OVERFIT_SLOPES, self.peaks), self.steps)


def _slopes_given_gain(earlier: Valley | None, later: Valley, doublings: float) -> Floats | float:
    if not (earlier and earlier.depth and later.depth):
        return 1.0
    gain = max(earlier.floor - later.floor, 0) / doublings / (math.sqrt(earlier.depth) * math.sqrt(later.depth))
    return _bell(SLOPES, _OVERFIT_SLOPE * math.exp(-2 * gain), 0.35) + 0.5  # A hint, never a veto.


def _chance_of_overfitting(trials: Sequence[Point], scores: Valley, training: Valley) -> float:
    """Measure how far a peak above the best lowers the training loss while it worsens the score."""
    best = min(trials, key=lambda trial: trial.score)
    if not (scores.depth and training.depth):
        return 0.0
    clashes = [
        min((trial.score - best.score) / scores.depth, 1)
        * min((best.training_loss - trial.training_loss) / training.depth, 1)
        for trial in trials
        if trial.octave > best.octave and trial.training_loss < best.training_loss < math.inf
    ]
    return min(math.sqrt(max(clashes, default=0)) / 0.3, 0.9) * min(best.steps / _TRUSTED_STEPS, 1) ** 2


def infer(points: Sequence[Point], start: float | None = None) -> Belief:
    """Return the belief at the longest length tried. `start` is the user's guess, as an octave."""
    lengths = by_length(points)
    peaks = _bell(OCTAVES, -9, 8) if start is None else _bell(OCTAVES, start, 5)
    belief = Belief(np.outer(_bell(SLOPES, _USUAL_SLOPE, 0.3) + 0.05, peaks), min(lengths))
    earlier, training_depth, untrained = None, 0.0, lengths[min(lengths)][0].score
    best = min(point.score for point in points)
    for steps, trials in lengths.items():
        growth = steps / belief.steps
        shallower = growth**_DEPTH_POWER
        hints = (earlier.depth * shallower, earlier.noise) if earlier else (0.0, 0.0)
        # Beside what longer runs have gained, a length that gained next to nothing showed only chance.
        is_chance = 0 < untrained - min(t.score for t in trials) < _NEXT_TO_NOTHING * (untrained - best)
        seen = [t._replace(score=untrained) if is_chance and t.score < untrained else t for t in trials]
        scores = fit_valley(tuple((t.octave, t.score) for t in seen), *hints, untrained)
        training = fit_valley(tuple((t.octave, t.training_loss) for t in trials), training_depth * shallower)
        belief = belief.at(steps).given(scores.likelihood, _slopes_given_gain(earlier, scores, math.log2(growth)))
        if earlier:  # The scouting runs are too short for their training losses to mean much.
            belief = belief.overfitting(_chance_of_overfitting(trials, scores, training))
        earlier, training_depth = scores, training.depth
    return belief
