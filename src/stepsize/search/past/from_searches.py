"""A suggestion from finished searches, by the valleys that their own trials show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from stepsize.schedules import arguments
from stepsize.search.also.sizes import Size
from stepsize.search.judging import evidence, trends
from stepsize.search.model import sizes as climbing
from stepsize.search.model.observations import EARLY
from stepsize.search.model.planner import Planner
from stepsize.search.model.posterior import TrialPosterior
from stepsize.search.past.suggestion import Length, Suggestion, on_the_prior
from stepsize.search.result import FINAL_DRAWS, TuneResult, conclude_peak, surface_of
from stepsize.search.settings import Settings, rounded
from stepsize.trials.record import TrialRecord

_COSTLIER = 2  # Times the costliest trial so far.


def suggest(
    searches: Sequence[TuneResult], size: float | None, length: Length | None, given: Mapping[str, float | str]
) -> Suggestion:
    """Return the suggestion for a size and a length. Either may be None, for that of the costliest search."""
    lead = _leading(searches, size)
    trials = tuple(_by_parameters(search, trial) for search in searches for trial in _own(search))
    counts = {float(trial.size) for trial in trials if trial.size}
    size = size or (lead.settings.sizes[-1].parameters if counts else None)
    steps = _steps(lead.settings, length)
    # The model takes the last size for the full run's, whether or not it is the largest.
    sizes = tuple(Size(str(count), count) for count in [*sorted(counts - {size}), size] if count)
    settings = replace(lead.settings, steps=steps, sizes=sizes, max_size=None, past=None, also=())
    settings = replace(settings, recipes=settings.recipes[lead.recipe : lead.recipe + 1])
    posterior = evidence.posterior(settings, trials, lead.maximize, FINAL_DRAWS)
    advice = posterior.advice(*settings.bounds[0])
    held = _held(lead, given)
    shift = _moved_by_settings(lead) + _moved_by_holding(lead, held)
    name = "epochs" if settings.counts_epochs else "steps"
    axes = {axis: [(name, steps), ("size", size or 0)][axis] for axis in trends.spans(posterior)}
    return Suggestion(
        target=({"size": size} if size else {}) | {name: steps},
        runs=len(trials),
        peak=settings.peak_at(advice.octave + shift),
        interval=(settings.peak_at(advice.interval[0] + shift), settings.peak_at(advice.interval[1] + shift)),
        values=lead.values | held,
        intervals={name: effect.interval for name, effect in lead.effects.items() if name not in held},
        exponents={
            "peak": {own[0]: trends.Estimate.of(trends.exponents(posterior, axis)) for axis, own in axes.items()}
        },
        next_run=_next_run(posterior, settings, name),
        notes=(on_the_prior("size"),) * (len(counts) == 1 and size not in counts),
        early_octave=float(np.median(posterior.expected(EARLY).place)),
        maximize=lead.maximize,
        trend=trends.trend(posterior, max(axes), *axes[max(axes)]),
    )


def at_todays_values(suggestion: Suggestion, searches: Sequence[TuneResult]) -> Suggestion:
    """Return a suggestion from these searches with the peak for the values that they started from."""
    factor, ends = 2 ** -_moved_by_settings(_leading(searches, None)), suggestion.interval
    peak, interval = suggestion.peak and suggestion.peak * factor, ends and (ends[0] * factor, ends[1] * factor)
    return replace(suggestion, peak=peak, interval=interval)


def _moved_by_settings(search: TuneResult) -> float:
    """Return the octaves by which the other settings moved a search's peak."""
    before = conclude_peak(search.settings, evidence.at_todays_values(search.trials)).peak
    return math.log2(search.peak / before) if search.peak and before else 0.0


def _held(search: TuneResult, given: Mapping[str, float | str]) -> dict[str, float]:
    if strange := [name for name in given if name not in search.values]:
        raise arguments.unknown(
            "setting of the search", strange[0], [*search.values] or ["none: it tuned only the peak"]
        )
    return {name: arguments.number(name, value) for name, value in given.items()}


def _moved_by_holding(search: TuneResult, held: dict[str, float]) -> float:
    """Return the octaves by which the best peak moves from the advised values to these."""
    if not held:
        return 0.0
    advised, wanted = search.values, search.values | held
    moves = [each.position(wanted[each.name]) - each.position(advised[each.name]) for each in search.settings.also]
    return float(surface_of(search).couplings @ moves)


def _leading(searches: Sequence[TuneResult], size: float | None) -> TuneResult:
    """Return the costliest search, having checked that all can be read together."""
    if failed := next((search for search in searches if not search.conclusive), None):
        raise ValueError(f"One of the searches is inconclusive, so nothing can be carried from it: {failed.reason}")
    if len({(search.maximize, search.settings.counts_epochs) for search in searches}) > 1:
        raise ValueError("The searches differ in their score's direction or in how they count: give those of one job.")
    if (size or any(search.settings.sizes for search in searches)) and not all(
        each.settings.sizes for each in searches
    ):
        raise ValueError(
            "A search does not say how large its model is, so it cannot be carried to another size. "
            "Give a search sizes={'mine': its parameters}, or leave out the size."
        )
    return max(
        searches, key=lambda each: each.settings.steps * max((s.parameters for s in each.settings.sizes), default=1)
    )


def _own(search: TuneResult) -> tuple[TrialRecord, ...]:
    return evidence.by_recipe(search.settings, search.trials)[search.recipe]


def _by_parameters(search: TuneResult, trial: TrialRecord) -> TrialRecord:
    """Name a trial's size by its count of parameters, since two searches may give one label to different models."""
    counts: Mapping[str | None, str] = {size.name: str(size.parameters) for size in search.settings.sizes}
    return replace(trial, size=counts.get(trial.size), recipe=0)


def _steps(settings: Settings, length: Length | None) -> int:
    if length is None:
        return settings.steps
    per_epoch = 1 if settings.counts_epochs else settings.steps_per_epoch
    if (
        length.name == "tokens"
        or (length.name == "epochs" and not per_epoch)
        or (length.name == "steps" and settings.counts_epochs)
    ):
        name = "epochs" if settings.counts_epochs else "steps"
        raise ValueError(f"The search gives its length in {name}, and not in {length.name}: pass {name}=.")
    return (
        max(round(length.amount * (per_epoch or 1 if length.name == "epochs" else 1) / settings.unit), 1)
        * settings.unit
    )


def _next_run(posterior: TrialPosterior, settings: Settings, name: str) -> dict[str, float] | None:
    sizes = {math.log2(settings.share_of(size.name)): size.parameters for size in settings.sizes} or {0.0: 0}
    planners = [
        Planner(settings.steps, 1, settings.bounds[0], settings.unit, settings.unit, size=x, share=2**x) for x in sizes
    ]
    costliest = settings.steps * 2 ** float(np.max(posterior.trials.rung_lengths + posterior.trials.rung_sizes))
    if not (found := climbing.most_telling_run(planners, posterior, _COSTLIER * costliest)):
        return None
    planner, step = found
    return ({"size": sizes[planner.size]} if settings.sizes else {}) | {name: step.steps, "peak": rounded(step.octave)}
