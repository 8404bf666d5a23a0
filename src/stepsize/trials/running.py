"""Running one trial, and telling divergence from failure."""

import gc
import math
import re
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import msgspec

from stepsize.trials import breakdown, output, processes
from stepsize.trials.record import Outcome, outcome_of
from stepsize.trials.trial import LOG, Trial, TrialNotObeyedError, TrialStopped

type Train = Callable[[Trial], Any]
NO_MEMORY = re.compile(r"(?i)out ?of ?memory|MemoryError|resource_?exhausted|allocate memory|bad_alloc|\bSIGKILL\b")
HARMLESS_PEAK = 2e-10
"""An error that persists down to here is a bug, and its traceback is shown."""


class TrialFailedError(RuntimeError):
    """A trial crashed for a reason that says nothing about its rate."""


class TrialCrashedError(TrialFailedError):
    """A trial's program ended in an error, which its rate may or may not have caused."""


def is_passing_failure(error: BaseException) -> bool:
    """Whether another attempt might succeed: memory ran out, a worker died or a command failed."""
    return (isinstance(error, TrialFailedError) or lacks_memory(error)) and not isinstance(
        error, processes.ProcessFailedError
    )


def lacks_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out, or that a process was killed, as one that takes it all is."""
    return isinstance(error, BrokenExecutor) or bool(NO_MEMORY.search(f"{type(error).__name__} {error}"))


def may_be_divergence(error: BaseException) -> bool:
    """Whether an error is of a kind that numbers gone astray can cause, though it does not say so."""
    if isinstance(error, TrialCrashedError):
        return True
    is_numeric = isinstance(error, AssertionError | IndexError | RuntimeError | ValueError)
    # A process that went on to find out would leave the others waiting, unless they all know of the error.
    is_alone_in_it = isinstance(error, processes.ProcessFailedError) or processes.are_unaware()
    return is_numeric and not (is_passing_failure(error) or isinstance(error, TrialNotObeyedError) or is_alone_in_it)


def shows_divergence(error: BaseException, trial: Trial | None = None) -> bool:
    """Whether an error is how a run that blew up ended: metrics and samplers reject NaN with errors of their own."""
    if is_passing_failure(error) or isinstance(error, TrialNotObeyedError | processes.ProcessFailedError):
        return False
    if trial and (trial.stopped or (len(trial.losses) > 1 and not math.isfinite(trial.losses[-1]))):
        return True
    return breakdown.names_non_finite(error)


def call(train: Train, trial: Trial) -> Any:
    """Call the training function. Return NaN if the run diverged, however that showed."""
    try:
        with trial._watching():
            return train(trial)
    except TrialStopped:
        pass
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning's answer to Ctrl-C.
            raise error.__context__ from None
        if type(error) is SystemExit and not error.code:
            raise TrialNotObeyedError("train() called sys.exit(): return the score instead.") from error
        raise
    except Exception as error:
        if not shows_divergence(error, trial) or (trial._schedule.peak or 1) < HARMLESS_PEAK:
            raise
    gc.collect(1)  # The traceback held the model.
    return math.nan


def run_trial(train: Train, trial: Trial, metric: str | None) -> Outcome:
    """Run a trial in this process, and check that it was obeyed."""
    if trial._dir:  # A checkpoint left by an earlier attempt must not be resumed from.
        shutil.rmtree(trial._dir, ignore_errors=True)
    started = time.perf_counter()
    with output.captured(trial._dir / LOG) if trial._dir and trial._output == "log" else nullcontext():
        returned = call(train, trial)
    outcome = outcome_of(trial, returned, metric, time.perf_counter() - started)
    trial._check_obeyed(diverged=outcome.score is None)
    return outcome


def run_in_step(train: Train, trial: Trial, metric: str | None) -> Outcome:
    """Run a trial as one of the job's processes, however many, and return the outcome that they agree on.

    That is the first one's, with the mean score. Lightning starts the others only once a trial is under way.
    """
    trial._stopping = stopping = processes.Stopping()
    try:
        outcome = run_trial(train, trial, metric)
    except processes.ProcessFailedError:
        raise
    except Exception as error:
        processes.gather(None, error)
        raise
    if not processes.can_talk():
        return outcome
    outcome = replace(outcome, score=None) if stopping.was_lost else outcome
    first, *_ = outcomes = msgspec.convert(processes.gather(msgspec.to_builtins(outcome)), list[Outcome])
    scores = [each.score for each in outcomes if each.score is not None]
    return replace(first, score=statistics.mean(scores) if len(scores) == len(outcomes) else None)
