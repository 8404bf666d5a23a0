"""Whether higher or lower scores are better, where the user has not said.

The gentlest trial shows the untrained score, and gentle training moves it the good way: so the trials form a valley
one way up and not the other. The model weighs the two. The training loss and the score's name are hints.
"""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepsize.search.judging import evidence
from stepsize.search.settings import Settings
from stepsize.trials.record import TrialRecord

_HIGHER = re.compile(
    r"acc|accuracy|top[15]?|f1|auc|auroc|m?ap|m?iou|dice|bleu|rouge[12l]?|r2|psnr|ssim|reward|return|fitness|precision"
    r"|recall|ndcg|mrr|match|matthews|pearsonr?|spearmanr?"
)
_LOWER = re.compile(r"\w*loss|err|error|r?mse|mae|nll|ppl|perplexity|bp[bc]|fid|wer|cer|distance")
# These are natural logs of the odds.
_NAME, _NO_NAME = 5.0, 3.0  # For the way that a name suggests; for minimising, as most scores are losses.
_PAST = 8.0  # For the way of an earlier search.
_LOSS, _FIRST_MOVE = 13.0, 8.0  # For the way that the training loss shows; for the first large move of the score.
_MOST_BY_FORM = 14.0  # A score that makes no valley either way up can fit one of them far better by chance.
_ENOUGH, _SETTLED = 3.5, 9.0
_TURN, _GROWTH = 0.15, 0.015  # Of the best gain.
_STILL = 0.02  # Of a large move of the score.
_WRECKED_LOSS, _RUNAWAY_LOSS = 4, 1000  # Times the untrained one, away from it. A signed loss may move far by right.
_LEARNABLE = 10  # Times the untrained score, or 1 if that is more.
_BY_EXCESS = 3.0  # The odds against each e-fold beyond that.
_CHECKED_AFTER = (4, 6, 8, 10, 13, 20, 30, 50)  # Trials.
_DRAWS = 192


class Direction(NamedTuple):
    """Which way is better, why that is in doubt if it is, and whether more trials could not clear the doubt."""

    maximize: bool
    doubt: str | None = None
    is_settled: bool = True


def named_direction(metric: str | None) -> bool | None:
    """Whether a name such as `valAcc` suggests maximising. A loss never does; else its last telling word counts."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9]{2})(?=[A-Z])", " ", metric or "").lower())
    telling = [bool(_HIGHER.fullmatch(word)) for word in words if _HIGHER.fullmatch(word) or _LOWER.fullmatch(word)]
    if not telling or {"neg", "negative"} & set(words):
        return None
    return telling[-1] and not re.search("loss|err", " ".join(words))


def direction(settings: Settings, trials: tuple[TrialRecord, ...], *, final: bool = False) -> Direction:
    """Judge the trials of one recipe by the first few that settle it. The `final` word weighs all, if none have."""
    if settings.maximize is not None:
        return Direction(settings.maximize)
    trials = tuple(trial for trial in trials if trial.purpose == "peak")  # Other sizes start from other scores.
    name = settings.metric or next(filter(None, (trial.metric for trial in trials)), None)
    named = named_direction(name)
    odds = leaning = hint = _hint(named, settings.past.maximize if settings.past else None)
    for count in [count for count in _CHECKED_AFTER if count <= len(trials)] + [len(trials)] * final:
        if _is_unopposed(trials[:count], maximize=hint > 0):
            return Direction(hint > 0)
        odds, leaning = (hint + part for part in _weigh(settings, trials[:count]))
        if abs(odds) > _SETTLED:
            break
    choice = "Say which is better, with maximize=True or maximize=False."
    if named is not None and (odds > 0) != named:
        sounds, moves = ("maximised", "lowers") if named else ("minimised", "raises")
        doubt = f"{name} sounds like a score to be {sounds}, but gentle training {moves} it. {choice}"
        return Direction(named, doubt, abs(odds) > _ENOUGH and len(trials) > _CHECKED_AFTER[0])
    is_weak = abs(odds) < (_ENOUGH if final else _SETTLED - 2)
    is_opposed = final and (_is_contradicted(trials, maximize=odds > 0) or _is_reversed(trials, maximize=odds > 0))
    if named is None and (is_weak or is_opposed):
        doubt = f"the trials do not show whether higher or lower scores are better. {choice}"
        return Direction(leaning > 0, doubt, is_settled=False)
    return Direction(odds > 0)


def best_of(scored: Sequence[TrialRecord], settings: Settings, trials: Sequence[TrialRecord]) -> TrialRecord:
    """Return the best of some trials that have scores, by the direction that all of a search's trials show."""
    maximize = direction(settings, evidence.by_recipe(settings, trials)[0]).maximize
    return (max if maximize else min)(scored, key=lambda trial: trial.score or 0)


def _hint(named: bool | None, in_the_past: bool | None) -> float:
    if named is not None:
        return _NAME if named else -_NAME
    return -_NO_NAME if in_the_past is None else _PAST if in_the_past else -_PAST


def _weigh(settings: Settings, trials: tuple[TrialRecord, ...]) -> tuple[float, float]:
    """Return the odds that higher is better, and the same with evidence that only longer trials could bear out."""
    if len({trial.score for trial in trials if not trial.diverged}) < 2:
        return 0.0, 0.0
    by_signs = _LOSS * _way_of_the_loss(trials) + _FIRST_MOVE * _way_of_first_move(trials) + _odds_by_size(trials)
    by_form = _odds_by_form(settings, trials)
    if _is_learning(trials, maximize=by_form > 0):
        is_rivalled = _is_learning(trials, maximize=by_form <= 0)
        return by_signs + by_form, by_signs + by_form + math.copysign(_ENOUGH, by_form) * (not is_rivalled)
    if _is_learning(trials, maximize=by_form <= 0):
        by_form = -math.copysign(_ENOUGH, by_form)
        return by_signs + by_form, by_signs + 2 * by_form
    return by_signs, by_signs + by_form


def _odds_by_form(settings: Settings, trials: tuple[TrialRecord, ...]) -> float:
    """Return how much better the scores make a valley when higher ones count as better."""
    # A way up in which nothing is gained explains the peaks that do nothing to perfection, so one of them is enough.
    moves = {trial: abs(_rise(trials, trial)) for trial in trials if not trial.diverged}
    large = np.quantile([move for move in moves.values() if move], 0.8)
    first_move = min(trial.peak for trial, move in moves.items() if move > _STILL * large)
    still = sorted((trial for trial in moves if trial.peak < first_move), key=_peak)[1:-1]
    trials = tuple(trial for trial in trials if trial not in still)
    scored = [trial for trial in trials if not trial.diverged]
    higher, lower = (
        # Each way up measures the scores in a unit of its own.
        posterior.log_evidence - (len(scored) - 1) * math.log(posterior.trials.unit)
        for posterior in (evidence.posterior(settings, trials, maximize, _DRAWS) for maximize in (True, False))
    )
    return float(np.clip(higher - lower, -_MOST_BY_FORM, _MOST_BY_FORM))


def _is_learning(trials: tuple[TrialRecord, ...], *, maximize: bool) -> bool:
    """Whether the best gain turns at a higher peak, or grows with each length. One that levels off may be a wreck."""
    gains = _gains(trials, maximize)
    best = max(gains, key=gains.__getitem__)
    turns = any(
        gains.get(high, -math.inf) < gains[low] - _TURN * gains[best]
        for low, high in itertools.product(gains, trials)
        if low.steps == high.steps and low.peak < high.peak and gains[low] > 0
    )
    lengths = sorted({trial.steps for trial in gains if gains[trial] > 0})
    growth = np.diff([max(gain for trial, gain in gains.items() if trial.steps == steps) for steps in lengths])
    grows = len(growth) > 1 and growth.min() > _GROWTH * gains[best]
    return (turns or grows) and not _is_contradicted(trials, maximize=maximize)


def _is_unopposed(trials: tuple[TrialRecord, ...], *, maximize: bool) -> bool:
    """Whether no score has moved the other way at all, and the gain is less again at the highest peak of its length."""
    gains = _gains(trials, maximize)
    if min(gains.values(), default=-1) < 0:
        return False
    best = max(gains, key=gains.__getitem__)
    highest = max((trial for trial in gains if trial.steps == best.steps), key=_peak)
    return gains[highest] < (1 - _GROWTH / 2) * gains[best]


def _is_contradicted(trials: tuple[TrialRecord, ...], *, maximize: bool) -> bool:
    """Whether a gentler peak than the best one loses more than that gains."""
    gains = _gains(trials, maximize)
    best = max(gains, key=gains.__getitem__)
    harmed = [trial for trial, gain in gains.items() if trial.peak < best.peak and -gain > gains[best] > 0]
    gaining = [trial for trial, gain in gains.items() if gain > 0]
    # A longer run may well bear a peak that wrecks a short one.
    return any(
        not any(own.steps > trial.steps and 1 / 4 < own.peak / trial.peak < 4 for own in gaining) for trial in harmed
    )


def _is_reversed(trials: tuple[TrialRecord, ...], *, maximize: bool) -> bool:
    """Whether the longest trials have lost most of the gain of shorter ones, and move the other way instead."""
    gains, longest = _gains(trials, maximize), max(trial.steps for trial in trials)
    late = [gain for trial, gain in gains.items() if trial.steps == longest]
    return len(late) > 1 and max(late) < min(max(gains.values()) / 2, -min(late))


def _gains(trials: tuple[TrialRecord, ...], maximize: bool) -> dict[TrialRecord, float]:
    return {trial: _rise(trials, trial) * (1 if maximize else -1) for trial in trials if not trial.diverged}


def _way_of_the_loss(trials: tuple[TrialRecord, ...]) -> float:
    """Return 1 if the score rose as the training loss first fell, or sank as it blew up; −1 for the reverse."""
    falls = {trial: evidence.loss_fall(trials, trial) for trial in trials if not trial.diverged}
    fitted = [trial for trial, fall in falls.items() if evidence.CLEAR_FALL < fall < _RUNAWAY_LOSS]
    soonest = min((trial.steps for trial in fitted), default=0)  # Longer trials may overfit.
    help_ = sum(_rise(trials, trial) * falls[trial] for trial in fitted if trial.steps == soonest)
    blown = _WRECKED_LOSS if evidence.has_steady_loss(trials) else _RUNAWAY_LOSS
    wrecked = max((trial for trial, fall in falls.items() if abs(fall) > blown), key=_peak, default=None)
    largest = max(abs(_rise(trials, trial)) for trial in falls)
    harm = _rise(trials, wrecked) * (abs(_rise(trials, wrecked)) > largest / 2)  # A wreck may score at chance.
    return float(np.sign(np.sign(help_) - np.sign(harm)))


def _odds_by_size(trials: tuple[TrialRecord, ...]) -> float:
    """Return the odds against a move that is too large for a scout to have learnt."""
    scouts = [trial for trial in trials if trial.steps == trials[0].steps and not trial.diverged]
    move = max((_rise(trials, trial) for trial in scouts), key=abs, default=0)
    excess = abs(move) / max(abs(evidence.gentlest(trials).score or 0), 1) / _LEARNABLE
    return -math.copysign(_BY_EXCESS * math.log(max(excess, 1)), move)


def _way_of_first_move(trials: tuple[TrialRecord, ...]) -> float:
    """Return the way of the score's largest move, if a higher peak then takes it back past the untrained score."""
    rises = {trial: _rise(trials, trial) for trial in trials if not trial.diverged}
    by_size = sorted(rises, key=lambda trial: abs(rises[trial]), reverse=True)
    opposite = next((trial for trial in by_size if rises[trial] * rises[by_size[0]] < 0), None)
    if opposite and opposite.peak > by_size[0].peak and abs(rises[opposite]) > _STILL * abs(rises[by_size[0]]):
        return float(np.sign(rises[by_size[0]]))
    return 0.0


def _rise(trials: tuple[TrialRecord, ...], trial: TrialRecord | None) -> float:
    return (trial.score or 0.0) - (evidence.gentlest(trials).score or 0.0) if trial else 0.0


def _peak(trial: TrialRecord) -> float:
    return trial.peak
