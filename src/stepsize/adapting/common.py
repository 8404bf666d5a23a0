"""What all the framework adapters share: fitting a schedule to a run, and their duties to a trial."""

import gc
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from stepsize.schedules import Schedule
from stepsize.schedules.lengths import UnresolvedError
from stepsize.trials.trial import ScheduleLike, Trial, TrialNotObeyedError, running_trial, watch_clock


def fitted(schedule: Schedule, remedy: str, **run: int | None) -> Schedule:
    """Fill in what a schedule leaves open about its run. What it already says, it keeps.

    Args:
        schedule: The user's schedule.
        remedy: Why the framework may not know enough, and what else to pass; for the error.
        **run: Arguments of `.over`, with None for those that the framework does not know.
    """
    given = schedule.span.given()
    news = {name: value for name, value in run.items() if value is not None and name not in given}
    try:
        resolved = schedule.over(**news) if news else schedule
        _ = resolved._curve
    except UnresolvedError as error:
        raise UnresolvedError(f"{error} {remedy}") from None
    return resolved


def whole_epoch(batches: int | None, accumulation: int) -> int | None:
    """Return the updates in an epoch where accumulation runs on across epochs, if that is a whole number."""
    return batches // accumulation if batches and batches % accumulation == 0 else None


def second_scheduler(other: str, fix: str) -> ValueError:
    """Return the error for an optimizer that something else already schedules."""
    return ValueError(f"{other} also sets this optimizer's learning rate, and the two would fight over it: {fix}.")


def check_internals(framework: str, holds: dict[str, Any]) -> None:
    """Refuse a release of a framework in which something is untrue that an adapter needs and no public hook gives."""
    if changed := [what for what, is_true in holds.items() if not is_true]:
        raise RuntimeError(
            f"stepsize relies on {' and '.join(changed)}, which this release of {framework} has changed: "
            f"upgrade stepsize, or install an earlier {framework}."
        )


def override(undo: ExitStack, owner: Any, **values: Any) -> None:
    """Set attributes until `undo` closes."""
    for name, value in values.items():
        if inspect.ismethod(own := getattr(owner, name)) and name not in vars(owner):  # A method of its class.
            undo.callback(delattr, owner, name)
        else:
            undo.callback(setattr, owner, name, own)
        setattr(owner, name, value)


def intercept(trial: Trial, owner: Any, name: str, handler: Callable[..., Any], *, everywhere: bool = False) -> None:
    """Until a trial ends, send its calls of a function to `handler(original, ...)`; or all threads' calls."""
    original, was_own = getattr(owner, name), name in vars(owner)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (
            handler(original, *args, **kwargs) if everywhere or running_trial() is trial else original(*args, **kwargs)
        )

    @trial.cleanups.callback
    def restore() -> None:
        if vars(owner).get(name) is wrapper:  # Or another thread's trial has wrapped it since.
            setattr(owner, name, original) if was_own else delattr(owner, name)

    setattr(owner, name, wrapper)


def free_earlier_trials(source: ScheduleLike) -> None:
    """Frameworks keep their models in reference cycles, so those of a search would pile up on the device."""
    if running_trial() is source:
        gc.collect()


def check_fresh_start(trial: Trial, updates_done: int, fix: str) -> None:
    """Refuse an experiment that would go on from other training, as its score would not be its own."""
    if updates_done and trial.scratch:
        raise TrialNotObeyedError(f"A trial starts at update 0, but this run is at update {updates_done:,}: {fix}.")


class Usage:
    """Lets a search check that a trial's schedule was used, where compiled code hides the count of updates."""

    def __init__(self, source: ScheduleLike, fix: str) -> None:
        self.seen = False
        self._fix = fix
        if isinstance(source, Trial):
            self._steps = source.steps
            watch_clock(self._updates)

    def _updates(self) -> int:
        if not self.seen:
            raise TrialNotObeyedError(f"The trial's schedule never reached an optimizer that ran: {self._fix}.")
        return self._steps
