"""`suggest`, and the head start that `past=` gives a search."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

import pandas as pd

from stepsize.schedules import arguments
from stepsize.search.judging.direction import named_direction
from stepsize.search.past import from_searches
from stepsize.search.past.from_runs import Reading
from stepsize.search.past.runs import Runs, read_runs
from stepsize.search.past.sources import Sources, longest_trials
from stepsize.search.past.suggestion import Length, Suggestion
from stepsize.search.settings import Past, Settings

_WIDEST = 30  # The ratio of an interval's ends, beyond which it is no answer.
_NINE_IN_TEN = 3.29  # Standard deviations.
_BY_BATCH = 0.5  # The power of the batch size that the best peak follows.
_ANOTHER_JOB = 0.5  # Octaves by which the best peaks of two similar jobs differ.


def suggest(
    runs: Any,
    *,
    size: float | str | None = None,
    tokens: float | str | None = None,
    steps: float | None = None,
    epochs: float | None = None,
    given: Mapping[str, float | str] | None = None,
    metric: str | None = None,
    maximize: bool | None = None,
    columns: Mapping[str, str] | None = None,
) -> Suggestion:
    """Give the peak, the batch size and other settings for a new run, from runs that have finished.

    Args:
        runs: A table with a row for each run, as a CSV or JSON file, a data frame or dicts; a folder of training logs;
            a search's result or journal; or a list of these.
        size: The new model's parameters, as `1.3e9` or `"1.3B"`. It and the length default to the costliest run's.
        tokens: The new run's length in tokens or samples.
        steps: The same in updates.
        epochs: The same in epochs.
        given: What is settled about the new run. A number holds a setting, as in `{"batch_size": 512}`. A text keeps
            only the runs that have it, as in `{"optimizer": "adamw"}`.
        metric: The column of scores, if its name does not tell.
        maximize: Whether higher scores are better, if neither the name nor the runs tell.
        columns: Other columns whose names do not tell, by what they hold: `"peak"`, `"size"`, `"tokens"`, `"steps"`,
            `"epochs"`, `"batch_size"` or `"state"`. Any other key names a setting.

    Examples:
        >>> peaks = 1e-4, 3e-4, 1e-3, 3e-3, 1e-2
        >>> runs = [{"lr": lr, "steps": 1000, "loss": 3 + math.log(lr / 1e-3) ** 2 / 50} for lr in peaks]
        >>> 5e-4 < suggest(runs, steps=2000).peak < 1.5e-3
        True
    """
    lengths = {"tokens": tokens, "steps": steps, "epochs": epochs}
    asked = [Length(name, _count(name, amount)) for name, amount in lengths.items() if amount is not None]
    if asked[1:]:
        raise ValueError(f"Give the new run's length once: as {asked[0].name}= or as {asked[1].name}=.")
    named = dict(columns or {}) | ({"score": metric} if metric else {})
    (sources := Sources()).add(runs, named.values())
    size = None if size is None else _count("size", size)
    suggestion = _suggest(sources, size, next(iter(asked), None), dict(given or {}), named, maximize)
    if not suggestion.conclusive:
        warnings.warn(f"There is no suggestion: {suggestion.reason}", stacklevel=2)
    return replace(suggestion, notes=(*suggestion.notes, *sources.notes))


def head_start(past: Any, settings: Settings) -> Past | None:
    """Return what some runs, or a suggestion from them, say of a search's full run, if anything."""
    if not isinstance(past, Suggestion):
        (sources := Sources()).add(past)
        size = settings.sizes[-1].parameters if settings.sizes else None
        length = Length("epochs" if settings.counts_epochs else "steps", settings.steps)
        past = _for_a_search(sources, size, length, settings)
    if not (past.peak and past.interval):
        warnings.warn(f"The search starts without the past runs: {past.reason}", stacklevel=4)
        return None
    doubt = math.hypot(math.log2(past.interval[1] / past.interval[0]) / _NINE_IN_TEN, _ANOTHER_JOB)
    values = {name: past.values[name] for name in settings.today if name in past.values}
    return Past(math.log2(past.peak), doubt, past.early_octave, values, past.maximize)


def _count(name: str, value: float | str) -> float:
    return arguments.positive(name, arguments.amount(name, value))


def _for_a_search(sources: Sources, size: float | None, length: Length, settings: Settings) -> Suggestion:
    """The peak is that for today's values, at which a search starts."""
    if not sources.tables:
        is_sized = all(search.settings.sizes for search in sources.searches)
        found = _suggest(sources, size if is_sized else None, length, {}, {}, None)
        return from_searches.at_todays_values(found, sources.searches)
    runs = _joined(sources, {}, {})
    if "size" in runs.frame and not size and runs.frame["size"].nunique() > 1:
        raise ValueError("The past runs are of several sizes: give this model's, as in sizes={'mine': 1.2e8}.")
    if "epochs" in runs.frame and settings.steps_per_epoch and length.name not in runs.frame:
        length = Length("epochs", settings.steps / settings.steps_per_epoch)
    if "tokens" in runs.frame and length.name not in runs.frame:
        raise ValueError(
            f"The past runs count tokens, and the search {length.name}: add a column called {length.name}, or give "
            "the search the answer for its length, as in past=ss.suggest(runs, tokens=1e10)."
        )
    size = size if "size" in runs.frame else None
    today = {name: x for name, x in settings.today.items() if name in runs.settings}
    # The table's score need not be the search's.
    maximize = settings.maximize if (named := named_direction(runs.metric)) is None else named
    found = _supported(Reading(runs, today, maximize).suggest(size, length))
    if found.interval and "batch_size" in found.intervals:  # The job's own is not known, and may be any of theirs.
        ratio = (runs.frame["batch_size"].max() / runs.frame["batch_size"].min()) ** (_BY_BATCH / 2)
        found = replace(found, interval=(found.interval[0] / ratio, found.interval[1] * ratio))
    return replace(found, values=Reading(runs, {}, maximize).suggest(size, length).values) if today else found


def _suggest(
    sources: Sources,
    size: float | None,
    length: Length | None,
    given: Mapping[str, float | str],
    named: Mapping[str, str],
    maximize: bool | None,
) -> Suggestion:
    if not (sources.tables or sources.searches):
        raise ValueError("There are no past runs in that.")
    if not sources.tables:
        return _supported(from_searches.suggest(sources.searches, size, length, given))
    runs, held = _joined(sources, named, given), {name: x for name, x in given.items() if not isinstance(x, str)}
    if size and "size" not in runs.frame:
        raise ValueError(
            "The runs do not say how large their models are: add a column called size, or name it with "
            "columns={'size': NAME}. If all are of the new run's size, leave that out."
        )
    if strange := [name for name in held if name not in runs.settings]:
        raise arguments.unknown("setting of these runs", strange[0], runs.settings or ["none: they vary only the peak"])
    if runs.frame["peak"].nunique() < 2:
        reason = "the runs all have one peak, so they cannot show the best. Add runs at a third and at three times it."
        return Suggestion({}, len(runs.frame), reason=reason)
    if maximize is None and sources.searches:
        maximize = sources.searches[0].maximize
    return _supported(
        Reading(runs, {name: arguments.number(name, x) for name, x in held.items()}, maximize).suggest(size, length)
    )


def _joined(sources: Sources, named: Mapping[str, str], given: Mapping[str, float | str]) -> Runs:
    """Read all tables and searches as one table, of the columns that they share."""
    parts = [read_runs(table, named, given) for table in sources.tables]
    for first, other in combinations(parts, 2):
        if differing := [name for name, kind in first.kinds.items() if other.kinds.get(name, kind) != kind]:
            raise ValueError(f"The tables differ in {differing[0]}, and so in their best peaks: give those of one job.")
        if {named_direction(first.metric), named_direction(other.metric)} >= {True, False}:
            raise ValueError(f"{first.metric!r} and {other.metric!r} do not compare: give tables with one score.")
    parts += [read_runs(longest_trials(search), {}, {}) for search in sources.searches]
    frame = pd.concat([part.frame for part in parts], join="inner", ignore_index=True)
    for needed in (("size",), ("tokens", "steps", "epochs")):
        if any(name in part.frame for part in parts for name in needed) and not any(name in frame for name in needed):
            raise ValueError(f"The runs cannot be compared: not all give the same one of {', '.join(needed)}.")
    settings = [name for name in dict.fromkeys(name for part in parts for name in part.settings) if name in frame]
    return Runs(frame, settings, parts[0].metric, [note for part in parts for note in part.notes])


def _supported(suggestion: Suggestion) -> Suggestion:
    """Withdraw an answer that is too uncertain to be one."""
    low, high = suggestion.interval or (1, 1)
    if high / low <= _WIDEST:
        return suggestion
    reason = f"the best peak may be anywhere from {low:g} to {high:g}. Add runs that are nearer to the new one."
    return replace(suggestion, peak=None, interval=None, reason=reason, values={}, intervals={})
