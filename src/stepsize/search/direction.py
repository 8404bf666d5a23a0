"""Whether higher or lower scores are better, where the user has not said.

The gentlest trial shows the untrained score, and gentle training moves it the good way: so the trials form a valley
one way up and not the other. The model weighs the two. The training loss and the score's name are hints.
"""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from stepsize.search import evidence
from stepsize.search.settings import Settings
from stepsize.trials.record import TrialRecord

_HIGHER = re.compile(
    r"acc|accuracy|top[15]?|f1|auc|auroc|m?ap|m?iou|dice|bleu|rouge[12l]?|r2|psnr|ssim|reward|return|fitness|precision"
    r"|recall|ndcg|mrr|match|matthews|pearsonr?|spearmanr?"
)
_LOWER = re.compile(r"\w*loss|err|error|r?mse|mae|nll|ppl|perplexity|bp[bc]|fid|wer|cer|distance")
# All in natural logs of the odds.
_HINT, _SURE, _SETTLED = 4.0, 2.0, 9.0
_CHECKED_AFTER = (4, 6, 8, 10, 13, 20, 30, 50)  # Trials.
_DRAWS = 192


class Direction(NamedTuple):
    """Which way is better, why that is in doubt if it is, and whether more trials could not clear the doubt."""

    maximize: bool
    doubt: str | None = None
    is_settled: bool = True


def named_direction(metric: str | None) -> bool | None:
    """Whether a name such as `valAcc` suggests maximising. Its last telling word counts, as in `depth_map_rmse`."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9]{2})(?=[A-Z])", " ", metric or "").lower())
    telling = [bool(_HIGHER.fullmatch(word)) for word in words if _HIGHER.fullmatch(word) or _LOWER.fullmatch(word)]
    return telling[-1] if telling and not {"neg", "negative"} & set(words) else None


def direction(settings: Settings, trials: tuple[TrialRecord, ...], *, final: bool = False) -> Direction:
    """Judge the trials of one recipe. Unless this is the `final` word, the first few serve once they leave no doubt."""
    if settings.maximize is not None:
        return Direction(settings.maximize)
    name = settings.metric or next(filter(None, (trial.metric for trial in trials)), None)
    named = named_direction(name)
    usual = bool(named)  # A score without a telling name is usually a loss.
    against, turns = -_HINT, False
    for count in [len(trials)] if final else [count for count in _CHECKED_AFTER if count <= len(trials)]:
        against = _odds_that_higher_is_better(settings, trials[:count]) * (-1 if usual else 1) - _HINT
        turns = _turns(trials[:count], maximize=not usual)
        if against < -_SETTLED or (against > _SETTLED and turns):
            break
    choice = "Say which is better, with maximize=True or maximize=False."
    if against < (-_SURE if named is None else 0):
        return Direction(usual)
    if against < _SURE or not turns:
        return Direction(usual, f"the trials do not show whether higher or lower scores are better. {choice}", False)
    if named is None:
        return Direction(not usual)
    sounds, moves = ("maximised", "lowers") if named else ("minimised", "raises")
    doubt = f"{name} sounds like a score to be {sounds}, but gentle training {moves} it. {choice}"
    return Direction(usual, doubt, against > _SETTLED)


def _turns(trials: tuple[TrialRecord, ...], *, maximize: bool) -> bool:
    """Whether a peak above the best one does worse. Until then, a steady gain may be the harm of peaks too high."""
    scores = {trial: trial.score * (-1) ** maximize for trial in trials if trial.score is not None}
    best = min(scores, key=scores.__getitem__, default=None)
    if best is None:
        return False
    return any(
        scores.get(high, math.inf) > scores[low] and low.steps == high.steps and best.peak < high.peak > low.peak
        for low, high in itertools.product(scores, trials)
    )


def _odds_that_higher_is_better(settings: Settings, trials: tuple[TrialRecord, ...]) -> float:
    scored = [trial for trial in trials if not trial.diverged]
    if len({trial.score for trial in scored}) < 2:
        return 0.0
    higher, lower = (
        # Each way up measures the scores in a unit of its own.
        posterior.log_evidence - (len(scored) - 1) * math.log(posterior.trials.unit)
        for posterior in (evidence.posterior(settings, trials, maximize, _DRAWS) for maximize in (True, False))
    )
    untrained, fitted = evidence.gentlest(trials), max(scored, key=lambda trial: evidence.loss_fall(trials, trial))
    if evidence.loss_fall(trials, fitted) < evidence.CLEAR_FALL:
        return higher - lower
    return higher - lower + _HINT * float(np.sign((fitted.score or 0) - (untrained.score or 0)))
