"""`tune`: a search that runs its own trials."""

import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, overload

from stepsize.schedules import Schedule, arguments
from stepsize.search.also.setting import Also
from stepsize.search.also.sizes import Sizes
from stepsize.search.commands.program import Program
from stepsize.search.driver import Driver
from stepsize.search.executors.local import LocalWorkers, ThisProcess
from stepsize.search.journal.file import JournalMismatchError
from stepsize.search.progress import SearchProgress
from stepsize.search.result import TuneResult
from stepsize.search.search import Plan, Search
from stepsize.search.tracking import Trackers
from stepsize.trials import processes
from stepsize.trials.record import TrialRecord
from stepsize.trials.running import Train

_ASSUMED_WIDTH = 4


class TuneOptions(TypedDict, total=False):
    """The keyword arguments of `tune` that its wrappers pass on."""

    schedule: Schedule | str | Sequence[Schedule | str] | None
    also: Also | None
    sizes: Sizes | None
    max_size: Any
    past: Any
    maximize: bool | None
    metric: str | None
    start: float | None
    steps_per_epoch: int | None
    max_peak: float | None
    time_limit: float | None
    journal: str | os.PathLike[str] | None
    same_job: bool
    workers: int | None
    executor: Executor | None
    retries: int
    progress: bool | None
    show_output: bool
    on_trial: Callable[[TrialRecord], object] | None
    log_to: str | Sequence[str]


@overload
def tune(
    train: Train, steps: int, budget: float | None = ..., seed: int = ..., *, dry_run: Literal[False] = ...,
    whole_epochs: bool = ..., **options: Unpack[TuneOptions],
) -> TuneResult: ...  # fmt: skip
@overload
def tune(
    train: Train, steps: int, budget: float | None = ..., seed: int = ..., *, dry_run: bool, whole_epochs: bool = ...,
    **options: Unpack[TuneOptions],
) -> TuneResult | Plan: ...  # fmt: skip
def tune(
    train: Train,
    steps: int,
    budget: float | None = None,
    seed: int = 0,
    *,
    schedule: Schedule | str | Sequence[Schedule | str] | None = None,
    also: Also | None = None,
    sizes: Sizes | None = None,
    max_size: Any = None,
    past: Any = None,
    maximize: bool | None = None,
    metric: str | None = None,
    start: float | None = None,
    steps_per_epoch: int | None = None,
    whole_epochs: bool = False,
    max_peak: float | None = None,
    time_limit: float | None = None,
    dry_run: bool = False,
    journal: str | os.PathLike[str] | None = None,
    same_job: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    retries: int = 2,
    progress: bool | None = None,
    show_output: bool = False,
    on_trial: Callable[[TrialRecord], object] | None = None,
    log_to: str | Sequence[str] = (),
) -> TuneResult | Plan:
    """Find the best peak rate for a run of `steps` updates, from short runs of growing length.

    No range is needed. Ctrl-C returns the best answer so far. In a job of several processes, call it in each.

    Args:
        train: Runs the `Trial` that it is given from scratch, and returns a score or a dict of scores.
        steps: Optimizer updates in the full run.
        budget: The most that all trials may cost together, in full runs. Starting and scoring count too. The
            default is 1.5, and 1 more for each other setting; with `sizes` or `past`, a third of that.
        seed: The seed that every trial gets.
        schedule: A schedule to keep, whose peak is tuned, or a list of them to compare. The default is a
            linear decay to zero after a 20% warm-up.
        also: Other settings to tune, by name, with today's values. `train` takes each from `trial.values`.
        sizes: Counts of parameters by any labels. The largest is the model to be trained, and the others stand in for
            it. `train` builds the one that `trial.size` names.
        max_size: The label of the largest size that a trial may have.
        past: Runs of a similar job to start from: anything that `suggest` takes.
        maximize: Whether higher scores are better. Left out, the trials show it.
        metric: The key of the score, when `train` returns a dict.
        start: Your present rate, or another guess of the best peak. It saves scouting, and need not be close.
        steps_per_epoch: The updates in one pass over the data, which foretells overfitting.
        whole_epochs: Every trial lasts `trial.epochs` whole epochs. Without `steps_per_epoch`, `steps` counts epochs.
        max_peak: A peak that is never exceeded.
        time_limit: Seconds. Trials are shortened to fit, and none starts after the limit.
        dry_run: Return the `Plan` and run nothing.
        journal: A file in which each finished trial is recorded; the same call then goes on from there.
        same_job: Use the journal without checking that the job is unchanged.
        workers: The number of local processes; with `executor`, how many trials it can run at once.
        executor: Any `concurrent.futures.Executor` to run trials on.
        retries: Further attempts at a trial that ran out of memory or lost its worker.
        progress: Whether to show progress on stderr. By default it shows in terminals and notebooks.
        show_output: Show what the job prints. Otherwise, while progress is shown, that goes to each trial's log.
        on_trial: Is called with the record of each trial that finishes.
        log_to: Trackers: `"wandb"`, `"mlflow"` or `"tensorboard"`, each with an optional `:project` or `:folder`.

    Raises:
        TrialNotObeyedError: `train` did not follow its trial.
        TrialFailedError: A trial failed at every attempt.
    """
    if not callable(train):
        raise TypeError(f"train must be a function that takes a Trial and returns a score, not {train!r:.80}.")
    seconds = math.inf if time_limit is None else arguments.positive("time_limit", time_limit)
    if workers is None:
        workers = getattr(executor, "width", getattr(executor, "_max_workers", _ASSUMED_WIDTH)) if executor else 1
    if processes.count() > 1 and (executor or workers > 1):
        raise ValueError("This job already runs each trial in all its processes: drop workers= and executor=.")
    follows = processes.rank() > 0
    trackers = Trackers(() if follows or dry_run else log_to)
    callbacks = [] if follows else [trackers.add, *filter(None, [on_trial])]
    with nullcontext() if dry_run else processes.together(), ExitStack() as stack:
        with nullcontext() if dry_run else processes.raising_in_all(JournalMismatchError):
            search = Search(
                steps, budget, seed, schedule=schedule, maximize=maximize, metric=metric, start=start, workers=workers,
                steps_per_epoch=steps_per_epoch, whole_epochs=whole_epochs, max_peak=max_peak, sizes=sizes,
                max_size=max_size, past=past, also=also, journal=None if dry_run or follows else journal, job=train,
                same_job=same_job,
            )  # fmt: skip
            stack.enter_context(search)
        if dry_run:
            return search.plan()
        search._take_the_firsts_state(journal)
        if isinstance(train, Program):
            stack.enter_context(train.searched(trackers.paths))
        if executor is None:
            executor = stack.enter_context(LocalWorkers(workers) if workers > 1 else ThisProcess())
        bar = stack.enter_context(SearchProgress(search.outlook(), search.settings.step_name, progress))
        if reused := len(search.trials):
            bar.note(f"Reusing {reused} finished trials from {journal}")
        is_captured = bar.is_watched and not (isinstance(train, Program) and train.keeps_its_log)
        output: Literal["log", "screen"] | None = "screen" if show_output else "log" if is_captured else None
        driver = Driver(search, train, executor, workers, retries, time.monotonic() + seconds, bar, output, callbacks)
        cancelled = False
        try:
            driver.run(recheck=not same_job)
        except KeyboardInterrupt:
            if not (search.trials and driver.is_checked) or processes.can_talk():
                raise
            cancelled = True
    result = replace(search.result(), cancelled=cancelled)
    if follows:
        return result
    trackers.finish(result)
    if not result.conclusive:
        warnings.warn(f"The search is inconclusive: {result.reason}", stacklevel=2)
    elif result.interrupted and (cancelled or len(result.trials) > reused):
        warnings.warn(f"The search ended early, so its answer rests on {len(result.trials)} trials.", stacklevel=2)
    return result
