"""From the records of trials to what the model takes."""

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from stepsize.search.model.observations import Earlier, Floats, Job, Observations
from stepsize.search.model.posterior import TrialPosterior
from stepsize.search.model.prior import priors
from stepsize.search.model.surface.process import Ground, Surface
from stepsize.search.settings import Settings
from stepsize.trials.record import TrialRecord
from stepsize.trials.running import HARMLESS_PEAK

CLEAR_FALL = 0.2
"""A share of the training loss that is more than the luck of a few batches."""
_USUAL_EPOCH = 300  # Updates, where a script counts only epochs.
_UNTRAINED_DOSE = 1e-3  # Peak × updates at which next to nothing is learnt.
_LUCKIEST = 1.5  # Times the untrained accuracy.
_VANISHING = 100  # Times below the untrained loss.
_WOBBLES = 15  # Standard deviations, of which a clear fall is three.
_BELOW_THE_BEST = 0.5  # Octaves, as a user's own rate usually is.
_FAR = 9  # Octaves.
_STEADY_STEPS = 30  # The training loss of a shorter trial is mostly luck.


def at_todays_values(trials: Sequence[TrialRecord]) -> tuple[TrialRecord, ...]:
    """Return the trials from which valleys are inferred."""
    return tuple(trial for trial in trials if trial.purpose in ("peak", "size") and not trial.failure)


def by_recipe(settings: Settings, trials: Sequence[TrialRecord]) -> list[tuple[TrialRecord, ...]]:
    """Return the trials of each recipe at the user's own settings."""
    own = at_todays_values(trials)
    return [tuple(trial for trial in own if trial.recipe == recipe) for recipe in range(len(settings.recipes))]


def guess(settings: Settings, trials: Sequence[TrialRecord]) -> float | None:
    """Return the octave of the user's own rate, as given or as a trial found it in the job. Earlier runs beat it."""
    if settings.past:
        return (settings.past.early or settings.past.octave) - _BELOW_THE_BEST
    own = (trial.present_peak for trial in trials if trial.present_peak != trial.peak)
    rate = settings.start or next(filter(None, own), None)
    return math.log2(rate) if rate else None


def gentlest(trials: Sequence[TrialRecord]) -> TrialRecord:
    """Return the trial that trained least, of those that have a score."""
    return min((trial for trial in trials if trial.score is not None), key=lambda trial: trial.peak * trial.steps)


def loss_fall(trials: Sequence[TrialRecord], trial: TrialRecord) -> float:
    """Return the share of the untrained training loss by which a trial lowered it; 0 without reports.

    The size of a loss that changes sign means nothing, so that one is measured against its own wobble too.
    """
    first, losses = _untrained_loss(trials), [loss for loss in gentlest(trials).curve if loss is not None]
    scale = first if has_steady_loss(trials) or not losses else max(abs(first), _WOBBLES * statistics.pstdev(losses))
    return (first - trial.training_loss) / scale if scale and trial.training_loss is not None else 0.0


def has_steady_loss(trials: Sequence[TrialRecord]) -> bool:
    """Whether the training loss is always positive, unlike a policy's, so that shares of it mean something."""
    losses = [loss for trial in trials for loss in trial.curve if loss is not None]
    return min(losses, default=0) > 0


def _untrained_loss(trials: Sequence[TrialRecord]) -> float:
    losses = [loss for loss in gentlest(trials).curve if loss is not None]
    return sum(losses) / max(len(losses), 1)


@lru_cache(maxsize=16)
def posterior(settings: Settings, trials: tuple[TrialRecord, ...], maximize: bool, draws: int) -> TrialPosterior:
    """Return what the trials of one recipe show, given which way is better. At least one must have a score."""
    scores = _scores(trials, trials, maximize)
    lengths = np.log2([trial.steps / settings.steps for trial in trials])
    sizes = np.log2([settings.share_of(trial.size) for trial in trials])
    observations = Observations(np.log2([trial.peak for trial in trials]), lengths, scores, sizes)
    per_epoch = settings.steps_per_epoch or next(filter(None, (trial.steps_per_epoch for trial in trials)), None)
    steps, passes = settings.steps, per_epoch and settings.steps / per_epoch
    if settings.counts_epochs:
        steps, passes = settings.steps * _USUAL_EPOCH, settings.steps
    best, own = trials[int(np.nanargmin(scores))], guess(settings, trials)
    # A best trial far from where one was expected is the better guess, and the sampler needs to start near it.
    octave, expected = math.log2(best.peak), priors().valley["place"].mean if own is None else own
    is_far = abs(octave - expected) > _FAR and not math.isclose(
        best.score or 0, gentlest(trials).score or 0, rel_tol=CLEAR_FALL
    )
    job = Job(steps, passes, octave if is_far else own, maximized=maximize)
    if past := settings.past:
        job = job._replace(past=Earlier(past.octave, past.doubt, past.early))
    if (untrained := gentlest(trials)).peak * untrained.steps < _UNTRAINED_DOSE:
        job = _with_progress(job, trials, best)
    return TrialPosterior(job, observations, draws)


def surface(
    settings: Settings, trials: Sequence[TrialRecord], recipe: int, size: str | None, maximize: bool, draws: int
) -> Surface:
    """Return what the trials of one recipe and size show of the other settings."""
    own = by_recipe(settings, trials)[recipe]
    ground, alike = _ground(settings, own, size, maximize, draws), [trial for trial in own if trial.size == size]
    varied = [trial for trial in trials if trial.purpose == "settings" and trial.recipe == recipe]
    shortest = min(trial.steps for trial in [*varied, max(alike, key=lambda trial: trial.steps)])
    used = [trial for trial in (*alike, *varied) if trial.steps >= shortest and trial.peak > HARMLESS_PEAK]
    used = [trial for trial in used if not trial.failure]
    points = [[math.log2(t.peak), *(each.position(t.values[each.name]) for each in settings.also)] for t in used]
    expected = settings.today | (settings.past.values if settings.past else {})
    axes = [
        each.axis(expected[each.name], failed=[trial.values[each.name] for trial in varied if trial.failure])
        for each in settings.also
    ]
    lengths = ground.length_of(np.array([trial.steps / settings.steps for trial in used]))
    return Surface(axes, ground, lengths, np.array(points), _scores(own, used, maximize))


@lru_cache(maxsize=16)
def _ground(settings: Settings, own: tuple[TrialRecord, ...], size: str | None, maximize: bool, draws: int) -> Ground:
    bounds = settings.bounds[own[0].recipe]
    return posterior(settings, own, maximize, draws).ground(bounds, math.log2(settings.share_of(size)))


def stretch(trials: Sequence[TrialRecord], maximize: bool) -> float:
    """Return how many times larger the model reads a difference near the best score than it is."""
    return 1 + top / 4 / min(t.score for t in trials if t.score) if (top := _vanishing_from(trials, maximize)) else 1


def _scores(own: Sequence[TrialRecord], trials: Sequence[TrialRecord], maximize: bool) -> Floats:
    """Return some trials' scores as the model reads them, given those at the user's own settings."""
    scores = np.array([_earned(own, trial) if maximize else trial.score for trial in trials], float)
    scores *= (-1) ** maximize
    if top := _vanishing_from(own, maximize):  # Where a loss heads for zero, each halving counts.
        scores += top / 4 * np.log(np.maximum(scores / top, 1e-300))
    return scores


def _vanishing_from(trials: Sequence[TrialRecord], maximize: bool) -> float:
    """Return the untrained score if it is a loss that training takes close to zero, and else 0."""
    top, least = gentlest(trials).score or 0.0, min(trial.score for trial in trials if trial.score is not None)
    return top if not maximize and top > _VANISHING * least > 0 else 0.0


def _earned(trials: Sequence[TrialRecord], trial: TrialRecord) -> float | None:
    """Return an accuracy without its luck: a wrecked model's is chance, which may beat one that has barely begun."""
    untrained = gentlest(trials).score or 0.0
    is_lucky = trial.score is not None and untrained < trial.score < min(_LUCKIEST * untrained, 1)
    return untrained if is_lucky and loss_fall(trials, trial) < -CLEAR_FALL and has_steady_loss(trials) else trial.score


def _with_progress(job: Job, trials: Sequence[TrialRecord], best: TrialRecord) -> Job:
    """Add what the best trial's score and training loss tell, beside those of an untrained model."""
    before, after, fall = gentlest(trials).score or 0.0, best.score or 0.0, loss_fall(trials, best)
    gain, is_steady = abs(before - after), has_steady_loss([gentlest(trials), best])
    if math.isclose(_untrained_loss(trials), before, rel_tol=CLEAR_FALL):  # The score is that loss, on other data.
        if gain and best.training_loss is not None and best.steps >= _STEADY_STEPS:
            job = job._replace(gap=(after - best.training_loss) / gain)
    elif best.training_loss is not None and not (is_steady and fall > -CLEAR_FALL / 4):
        job = job._replace(contrary=True)
    # A loss that has clearly fallen says better than a score how far there is to go.
    return job._replace(room=gain / fall if is_steady and fall > CLEAR_FALL else abs(before), untrained=True)
