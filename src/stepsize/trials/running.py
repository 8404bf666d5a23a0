"""Running one trial, and telling divergence from failure."""

import gc
import math
import os
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import Any

from stepsize.trials import breakdown
from stepsize.trials.record import Outcome, outcome_of
from stepsize.trials.trial import Trial, TrialNotObeyedError, TrialStopped

type Train = Callable[[Trial], Any]
NO_MEMORY = re.compile(r"(?i)out ?of ?memory|MemoryError|resource_?exhausted|allocate memory|bad_alloc|\bSIGKILL\b")
HARMLESS_PEAK = 2e-10
"""An error that persists down to here is a bug, and its traceback is shown."""


class TrialFailedError(RuntimeError):
    """A trial crashed for a reason that says nothing about its rate."""


class TrialCrashedError(TrialFailedError):
    """A trial's program ended in an error, which its rate may or may not have caused."""


def is_one_of_several() -> bool:
    """Whether this process trains in step with others, each of which may be running the same search."""
    return any(
        os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
    )


def is_passing_failure(error: BaseException) -> bool:
    """Whether another attempt might succeed: memory ran out, a worker died or a command failed."""
    return isinstance(error, TrialFailedError) or lacks_memory(error)


def lacks_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out, or that a process was killed, as one that takes it all is."""
    return isinstance(error, BrokenExecutor) or bool(NO_MEMORY.search(f"{type(error).__name__} {error}"))


def may_be_divergence(error: BaseException) -> bool:
    """Whether an error is of a kind that numbers gone astray can cause, though it does not say so."""
    if isinstance(error, TrialCrashedError):
        return True
    is_numeric = isinstance(error, AssertionError | IndexError | RuntimeError | ValueError)
    # A process that went on to find out would leave the others waiting.
    return is_numeric and not (
        is_passing_failure(error) or isinstance(error, TrialNotObeyedError) or is_one_of_several()
    )


def shows_divergence(error: BaseException, trial: Trial | None = None) -> bool:
    """Whether an error is how a run that blew up ended: metrics and samplers reject NaN with errors of their own."""
    if is_passing_failure(error) or isinstance(error, TrialNotObeyedError):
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
    returned = call(train, trial)
    outcome = outcome_of(trial, returned, metric, time.perf_counter() - started)
    trial._check_obeyed(diverged=outcome.score is None)
    return outcome
