"""Which settings to use for the full run, and which to try next."""

from typing import NamedTuple

import numpy as np

from stepsize.search.model.observations import Floats
from stepsize.search.model.surface.prior import priors
from stepsize.search.model.surface.process import MISFIT, Surface, even_normals

_CAUTION = 0.65  # The standard deviations that a gain must clear, for a chance of three in four.
_PEAKS_CAUTION = 0.2  # The peak has no value of the user's to stay at.
_LEAST_GAIN = 0.03
_PEAKS_LEEWAY = 1.5  # Octaves from where the valley and the couplings put it.
_FOLLOWERS = 3
_STRIDE, _STRAYING = 0.45, 2.0  # Of a setting's reach; how many stray at once, on average.
_POSITIONS, _CANDIDATES = 33, 96
_GOING_BACK = 0.25
_SURPRISES = even_normals(16)
_FARTHEST_UNTRIED = 0.5  # Octaves beyond the positions that trials have had.


class Profile(NamedTuple):
    """Along one setting, how much lower the full run's height is than at the user's value.

    The peak follows the setting, and the other settings stay as they are advised.
    """

    positions: Floats
    points: Floats
    gains: Floats
    covariance: Floats

    @property
    def doubts(self) -> Floats:
        """The standard deviation of each gain."""
        doubts: Floats = np.sqrt(np.maximum(self.covariance.diagonal(), 0))
        return doubts


class Choice(NamedTuple):
    """The octave and then the position of each setting, and each setting's profile through that point."""

    point: Floats
    profiles: tuple[Profile, ...]


def choose(surface: Surface, bounds: tuple[float, float]) -> Choice:
    """Return what to use for the full run, with a peak between two octaves.

    From the user's values, the move that gains most beyond its doubt is made, until none is left that gains.
    """
    moves = np.zeros(1 + len(surface.axes))
    lines = [np.linspace(-1, 1, _POSITIONS) * _PEAKS_LEEWAY] + [_line(surface, i) for i in range(1, len(moves))]
    for _ in range(2 * len(moves)):
        profiles = [_profile(surface, moves, index, line, bounds) for index, line in enumerate(lines)]
        worths = np.array(
            [each.gains - _CAUTION * each.doubts - _LEAST_GAIN * (each.positions != 0) for each in profiles]
        )
        worths[0] = profiles[0].gains - _PEAKS_CAUTION * profiles[0].doubts
        worths -= np.array([np.interp(*along) for along in zip(moves, lines, worths, strict=True)])[:, None]
        index, position = np.unravel_index(worths.argmax(), worths.shape)
        if worths.max() < 1e-3:
            break
        moves[index] = lines[index][position]
    profiles = [_profile(surface, moves, index, line, bounds) for index, line in enumerate(lines)]
    return Choice(_points(surface, 0, moves[None], bounds)[0], tuple(profiles[1:]))


def most_telling(surface: Surface, length: float, count: int, bounds: tuple[float, float]) -> Floats:
    """Return points to try at a length: those whose scores should improve the choice for the full run most.

    That is their knowledge gradient, each given the ones before it.
    """
    moves = _candidates(surface, length, max(_CANDIDATES, 3 * count), bounds)
    points, size = _points(surface, length, moves, bounds), len(moves)
    both = np.vstack([points, _points(surface, 0, moves, bounds)])
    means, covariance = surface.predict(np.repeat([length, 0], size), both)
    gains = -means[size:] - _LEAST_GAIN * np.count_nonzero(points[:, 1:], axis=1)
    scatter = surface.noise + (MISFIT * (means[:size] - means[:size].min())) ** 2
    chosen: list[int] = []
    for _ in range(count):
        variances = np.maximum(covariance.diagonal()[:size], 0) + scatter
        # A score is rarely decisive alone, so each is judged as if a few like it were to follow.
        shifts = covariance[:size, size:] * np.sqrt(_FOLLOWERS / variances)[:, None]
        worths = (gains + _SURPRISES[:, None, None] * shifts).max(2).mean(0)
        worths[chosen] = -np.inf
        # The first trial of a rung can only show its floor, which is best seen from the likely best point.
        chosen.append(index := int(worths.argmax() if chosen or length in surface.lengths else gains.argmax()))
        covariance = covariance - np.outer(covariance[index], covariance[index]) / variances[index]
    return points[chosen]


def _candidates(surface: Surface, length: float, count: int, bounds: tuple[float, float]) -> Floats:
    """Return today's values, and moves around the best trials in which some settings stray or go back to today's."""
    random, size = np.random.default_rng(len(surface.lengths)), (count, 1 + len(surface.axes))
    tried = surface.points.copy()
    tried[:, 0] -= surface.ground.octave_at(surface.lengths) + tried[:, 1:] @ surface.couplings
    leaders = tried[np.argsort(surface.predict(length, _points(surface, length, tried, bounds))[0])[:3]]
    strides = _STRIDE * np.array([priors().peak.reach / 2, *(_stride(surface, i) for i in range(1, size[1]))])
    moves, lots = random.choice(leaders, count), random.random(size)
    moves += (lots < _STRAYING / max(size[1], 4)) * strides * random.normal(size=size)
    expected = [0, *(axis.expected for axis in surface.axes)]
    return np.vstack(
        [np.zeros(size[1]), *[expected] * any(expected), leaders[0], np.where(lots > 1 - _GOING_BACK, 0, moves)]
    )


def _stride(surface: Surface, column: int) -> float:
    """A weight decay that is idle has far to go before it does anything."""
    axis = surface.axes[column - 1]
    idle = -(axis.today + surface.ground.octaves[-1] + np.log2(surface.ground.steps)) if axis.role == "decay" else 0
    return float(min(priors().roles[axis.role].reach, 6) + 2 * max(idle, 0))


def _points(surface: Surface, length: float, moves: Floats, bounds: tuple[float, float]) -> Floats:
    """Turn rows of a distance from the best peak and positions into points that may be run."""
    positions = moves[:, 1:].clip(*np.transpose([(axis.low, axis.high) for axis in surface.axes]))
    octaves = surface.ground.octave_at(length) + moves[:, 0] + positions @ surface.couplings
    return np.column_stack([octaves.clip(*bounds), positions])


def _line(surface: Surface, column: int) -> Floats:
    axis, tried = surface.axes[column - 1], np.append(surface.points[:, column], 0)
    low, high = max(tried.min() - _FARTHEST_UNTRIED, axis.low), min(tried.max() + _FARTHEST_UNTRIED, axis.high)
    line: Floats = np.linspace(low, high, _POSITIONS)
    line[np.abs(line).argmin()] = 0
    return line


def _profile(surface: Surface, moves: Floats, index: int, line: Floats, bounds: tuple[float, float]) -> Profile:
    rows = np.where(np.arange(len(moves)) == index, line[:, None], moves)
    means, covariance = surface.predict(0, points := _points(surface, 0, rows, bounds))
    against_today = (np.abs(line) == np.abs(line).min()) - np.eye(len(line))
    return Profile(line, points, against_today @ means, against_today @ covariance @ against_today.T)
