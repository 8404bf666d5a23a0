"""What a search may spend, in full runs: by default, and at the least."""

import math
from collections.abc import Sequence

from stepsize.search.judging import costs, evidence
from stepsize.search.judging.direction import best_of
from stepsize.search.settings import Settings
from stepsize.trials.record import TrialRecord
from stepsize.trials.running import HARMLESS_PEAK

_USUAL, _FOR_A_SETTING = 1.5, 1.0
_WITH_A_HEAD_START = 1 / 3  # Of those, given smaller sizes or telling earlier runs.
_SEARCHES_OF_THE_SMALLEST = 3
_TELLING, _UNLIKE = 1.0, 5.0  # Octaves: of doubt about earlier runs, and between their best peak and this job's.
_FEWEST = {"updates": (20, 60), "epochs": (5, 10)}  # In the full run, and to spend on each recipe.


def usual(settings: Settings, trials: Sequence[TrialRecord] = ()) -> float:
    """Smaller sizes lower it as far as their trials save time, and earlier runs until trials contradict them."""
    whole = _USUAL + _FOR_A_SETTING * len(settings.also)
    if not (settings.sizes[1:] or _can_trust_the_past(settings, trials)):
        return whole
    smallest = costs.tariff(settings, trials).by_size.get(settings.smallest or "") if trials else None
    share = max(_WITH_A_HEAD_START, _SEARCHES_OF_THE_SMALLEST * smallest.share if smallest else 0)
    return min(max(share * whole, 2 * _least(settings)), whole)


def check(settings: Settings, budget: float) -> None:
    """Raise if the run is too short to tune, or the budget too small."""
    name = _unit_name(settings)
    length, (shortest, least) = settings.steps // settings.unit, _FEWEST[name]
    if length < shortest:
        raise ValueError(f"A run of {length} {name} is too short to tune: it takes {shortest}. Raise steps.")
    if (ratio := round(budget / (needed := _least(settings)), 6)) < 1:
        least *= len(settings.recipes)
        raise ValueError(
            f"A search needs {least} {name} to spend, and budget={budget:g} for a run of {length:,} "
            f"allows {math.floor(ratio * least + 1e-3):,}: pass budget={math.ceil(round(10 * needed, 6)) / 10:g}."
        )


def _can_trust_the_past(settings: Settings, trials: Sequence[TrialRecord]) -> bool:
    if not settings.past or settings.past.doubt >= _TELLING:
        return False
    own = evidence.by_recipe(settings, trials)[0]
    if len(scored := [trial for trial in own if trial.score is not None and trial.peak > HARMLESS_PEAK]) < 3:
        return True
    return abs(math.log2(best_of(scored, settings, trials).peak) - (evidence.guess(settings, own) or 0)) <= _UNLIKE


def _least(settings: Settings) -> float:
    least = _FEWEST[_unit_name(settings)][1] * len(settings.recipes)
    return least * settings.share_of(settings.smallest) / (settings.steps // settings.unit)


def _unit_name(settings: Settings) -> str:
    return "epochs" if settings.whole_epochs else "updates"
