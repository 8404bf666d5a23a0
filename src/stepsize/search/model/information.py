"""How much a trial would teach about the best peak of the full run."""

import numpy as np

from stepsize.search.model.likelihood import misfit, noise
from stepsize.search.model.observations import Floats
from stepsize.search.model.posterior import TrialPosterior

_CANDIDATES = 24
_HARMLESS_VARIANCE = 2.0  # Octaves². Doubt smaller than this is hardly worth a trial: longer ones will settle it.
_WRECK = 1.3  # A wrecked model's height above the floor, in depths.
_NEW_DEPTH_VARIANCE = 0.1
_REACH, _LONGEST_STRIDE = 4.0, 5.0  # Octaves.


def most_telling(
    posterior: TrialPosterior,
    length: float,
    count: int,
    bounds: tuple[float, float],
    first: float | None = None,
    size: float = 0.0,
) -> list[tuple[float, float]]:
    """Return octaves to try at a length, each with the share of the doubt about the best peak that it would remove.

    Scores and the best peak are taken to be jointly normal, so each choice is conditioned on those before it.

    Args:
        posterior: What is known.
        length: Of the trials.
        count: How many octaves to choose.
        bounds: The lowest and the highest that may be chosen.
        first: One that has been chosen already.
        size: Of their model.
    """
    valley, trials = posterior.valleys(length, size), posterior.trials
    ends = np.quantile(np.minimum(valley.place, valley.edge), [0.05, 0.95]) + np.array([0, 0.5])
    leaders = trials.leaders[np.isclose(trials.rung_sizes, size)]
    if posterior.asleep < 0.3 and len(leaders) and trials.gains[leader := leaders[-1]] > 0:
        # A valley of an odd form can leave the model in two minds. The best trial so far keeps it on the ground.
        best_tried = trials.octaves[leader]
        ends = ends.clip(best_tried + np.array([-_REACH, -_REACH / 2]), best_tried + np.array([0, _REACH]))
    low, high = ends.clip(*bounds)
    octaves = np.linspace(low, high, _CANDIDATES)
    octaves = octaves if first is None else np.append(octaves, first)
    rung = trials.rung_at(length, size)
    tried = trials.octaves[trials.rung == rung]

    choices, regrets = posterior.regrets(*bounds, posterior.largest)
    best = choices[regrets.argmin(0)]
    best = best.clip(*np.quantile(best, [0.03, 0.97]))
    scores, scatter, by_depth = _predict(posterior, length, size, octaves)
    expected = scores.mean(1, keepdims=True)
    _, depths, variances = posterior.fit
    depth_variance = _NEW_DEPTH_VARIANCE if rung is None else np.median(variances[rung] / depths[rung] ** 2)
    among = (scores - expected) @ (scores - expected).T / len(best) + depth_variance * np.outer(by_depth, by_depth)
    with_best = (scores - expected) @ (best - best.mean()) / len(best)

    chosen: list[tuple[float, float]] = []
    # The first trial of a rung can only show its floor, which is best seen from the likely best peak.
    forced = len(octaves) - 1 if first is not None else int(expected.argmin()) if rung is None else None
    for _ in range(count):
        # A score's misfit repeats itself at nearby peaks, so they teach little that is new.
        novelty = -np.expm1(-np.min((octaves[:, None] - tried) ** 2, axis=1, initial=np.inf))
        worth = novelty * with_best**2 / (among.diagonal() + scatter) / (best.var() + _HARMLESS_VARIANCE)
        index = int(worth.argmax()) if chosen or forced is None else forced
        chosen.append((float(octaves[index]), float(worth[index])))
        tried = np.append(tried, octaves[index])
        influence = among[index] / (among[index, index] + scatter[index])
        with_best, among = with_best - influence * with_best[index], among - np.outer(influence, among[index])
    return chosen


def farther(posterior: TrialPosterior, chance: float, bounds: tuple[float, float], rung: int = -1) -> float | None:
    """Return an octave beyond a rung's best trial, if that lies at an end and the best peak may be past it.

    Trials on one side of a valley say little of where it turns, whatever the model assumes of its form.
    """
    trials, leader = posterior.trials, posterior.trials.leaders[rung]
    own = (trials.rung == trials.rung[leader]) & (trials.octaves > bounds[0] + 1)
    tried, best, scored = trials.octaves[own], trials.octaves[leader], np.isfinite(trials.scores[own]).sum()
    if scored < 2 or tried.min() < best < tried.max() or not trials.gains[leader] > 0 or posterior.asleep > 0.5:
        return None
    outward = 1 if best == tried.max() else -1
    beyond = outward * (posterior.likelihood.valleys(posterior.draws).place[rung] - best)
    stride = min(max(float(np.quantile(beyond, 0.9)), float(np.ptp(tried)) / 2, 1.0), _LONGEST_STRIDE)
    octave = float(np.clip(best + outward * stride, *bounds))
    return octave if np.mean(beyond > 0) >= chance and abs(octave - best) > 0.5 else None


def _predict(posterior: TrialPosterior, length: float, size: float, octaves: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the log height above the floor by octave and draw, its variance, and its change with the depth.

    On a log scale the differences near the floor count as much as the walls.
    """
    valley, draws = posterior.valleys(length, size), posterior.draws
    column = octaves.astype(np.float32)[:, None]
    gain, broken = valley.gain(column), valley.breakdown(column)
    variance = misfit(draws, gain, column > valley.place, posterior.asleep_at(length)) ** 2
    variance += (noise(draws) / np.maximum(posterior.fit.depths[-1], noise(draws))) ** 2
    drop = _WRECK - (1 - gain)
    variance = (1 - broken) * (variance + broken * drop**2) + 0.2 * broken
    heights = 1 - gain + broken * drop
    heights += heights.mean(1).min() + np.sqrt(np.median(variance, axis=1).min())
    return np.log(heights), (variance / heights**2).mean(1), (gain * (1 - broken) / heights).mean(1)
