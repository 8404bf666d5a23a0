"""`tune`: a search that runs its own trials."""

import math
import os
import time
import traceback
import warnings
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Literal, TypedDict, Unpack, overload

from stepsize.schedules import Schedule, arguments
from stepsize.search.executors.local import LocalWorkers, ThisProcess
from stepsize.search.progress import SearchProgress
from stepsize.search.result import TuneResult
from stepsize.search.search import Plan, Search
from stepsize.trials.record import Outcome
from stepsize.trials.running import Train, TrialFailedError, is_passing_failure, run_trial

_ASSUMED_WIDTH = 4
_TIME_MARGIN = 0.9
_UNTIMED_UPDATES = 1000  # Planning for so few keeps the first trials, which set the pace, short.


class TuneOptions(TypedDict, total=False):
    """The keyword arguments of `tune` that its wrappers pass on."""

    schedule: Schedule | str | Sequence[Schedule | str] | None
    maximize: bool | None
    metric: str | None
    start: float | None
    time_limit: float | None
    journal: str | os.PathLike[str] | None
    same_job: bool
    workers: int | None
    executor: Executor | None
    retries: int
    progress: bool | None


@overload
def tune(
    train: Train, steps: int, budget: float = ..., seed: int = ..., *, dry_run: Literal[False] = ...,
    **options: Unpack[TuneOptions],
) -> TuneResult: ...  # fmt: skip
@overload
def tune(
    train: Train, steps: int, budget: float = ..., seed: int = ..., *, dry_run: bool, **options: Unpack[TuneOptions]
) -> TuneResult | Plan: ...
def tune(
    train: Train,
    steps: int,
    budget: float = 1.5,
    seed: int = 0,
    *,
    schedule: Schedule | str | Sequence[Schedule | str] | None = None,
    maximize: bool | None = None,
    metric: str | None = None,
    start: float | None = None,
    time_limit: float | None = None,
    dry_run: bool = False,
    journal: str | os.PathLike[str] | None = None,
    same_job: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    retries: int = 2,
    progress: bool | None = None,
) -> TuneResult | Plan:
    """Find the best peak rate for a run of `steps` updates, from short runs of growing length.

    No range is needed. Ctrl-C returns the best answer so far.

    Args:
        train: Runs the `Trial` that it is given from scratch, and returns a score or a dict of scores.
        steps: Optimizer updates in the full run.
        budget: The most that all trials may cost together, in full runs.
        seed: The seed that every trial gets.
        schedule: A shape to keep, whose peak is tuned, or a list of shapes to compare. The default is a
            linear decay to zero after a 20% warm-up.
        maximize: Whether higher scores are better. Left out, it is true for a `metric` named like an accuracy.
        metric: The key of the score, when `train` returns a dict.
        start: A guess of the best peak, which saves scouting. It need not be close.
        time_limit: Seconds. Trials are shortened to fit, and none starts after the limit.
        dry_run: Return the `Plan` and run nothing.
        journal: A file in which each finished trial is recorded; the same call then goes on from there.
        same_job: Use the journal although the job has been edited.
        workers: The number of local processes; with `executor`, how many trials it can run at once.
        executor: Any `concurrent.futures.Executor` to run trials on.
        retries: Further attempts at a trial that ran out of memory or lost its worker.
        progress: Whether to show progress on stderr. By default it shows in terminals and notebooks.

    Raises:
        TrialNotObeyedError: `train` did not follow its trial.
        TrialFailedError: A trial failed at every attempt.
    """
    if not callable(train):
        raise TypeError(f"train must be a function that takes a Trial and returns a score, not {train!r:.80}.")
    seconds = math.inf if time_limit is None else arguments.positive("time_limit", time_limit)
    if workers is None:
        workers = getattr(executor, "width", getattr(executor, "_max_workers", _ASSUMED_WIDTH)) if executor else 1
    with ExitStack() as stack:
        search = Search(
            steps, budget, seed, schedule=schedule, maximize=maximize, metric=metric, start=start, workers=workers,
            journal=None if dry_run else journal, job=train, same_job=same_job,
        )  # fmt: skip
        stack.enter_context(search)
        if dry_run:
            return search.plan()
        if executor is None:
            executor = stack.enter_context(LocalWorkers(workers) if workers > 1 else ThisProcess())
        spent = sum(trial.updates for trial in search.trials)
        bar = stack.enter_context(SearchProgress(search.updates, spent, min(workers, 3), progress))
        if search.trials and progress is not False:
            bar.note(f"Reusing {len(search.trials)} finished trials from {journal}")
        try:
            _Driver(search, train, executor, workers, retries, time.monotonic() + seconds, bar).run()
        except KeyboardInterrupt:
            if not search.trials:
                raise
    result = search.result()
    if not result.conclusive:
        warnings.warn(f"The search is inconclusive: {result.reason}", stacklevel=2)
    elif result.interrupted:
        warnings.warn(f"The search ended early, so its answer rests on {len(result.trials)} trials.", stacklevel=2)
    return result


class _Driver:
    """Keeps up to `width` trials running, and tries again those that fail for a passing reason."""

    def __init__(
        self, search: Search, train: Train, executor: Executor, width: int, retries: int, deadline: float,
        bar: SearchProgress,
    ) -> None:  # fmt: skip
        self.search, self.train, self.executor, self.bar = search, train, executor, bar
        self.width, self.retries, self.deadline = width, retries, deadline
        self.running: dict[Future[Outcome], tuple[int, int]] = {}

    def run(self) -> None:
        try:
            while time.monotonic() < self.deadline and (trials := self.search.ask(self._updates_in_time())):
                self._run_round([(trial.number, 0) for trial in trials])
        finally:
            for future in self.running:
                future.cancel()

    def _updates_in_time(self) -> int | None:
        """Estimate what the time left buys, at the pace of the longest trials so far."""
        timed = [trial for trial in self.search.trials if trial.seconds and not trial.diverged]
        if math.isinf(self.deadline):
            return None
        if not timed:
            return _UNTIMED_UPDATES
        longest = max(trial.steps for trial in timed)
        pace = min(trial.seconds / trial.updates for trial in timed if trial.steps == longest)
        return int(_TIME_MARGIN * max(self.deadline - time.monotonic(), 0) * min(self.width, 3) / pace)

    def _run_round(self, queue: list[tuple[int, int]]) -> None:
        failure: BaseException | None = None
        while self.running or (queue and time.monotonic() < self.deadline):
            while queue and len(self.running) < self.width and time.monotonic() < self.deadline:
                self._start(*queue.pop(0))
            for future in wait(self.running, return_when=FIRST_COMPLETED).done:
                number, attempt = self.running.pop(future)
                if (error := future.exception()) is None:
                    self.search.tell(number, future.result())
                    self.bar.count(next(trial for trial in self.search.trials if trial.number == number))
                elif not is_passing_failure(error):
                    raise error
                elif attempt < self.retries and failure is None:
                    self.bar.note(f"Trial {number} failed and will run again: {_summary(error).splitlines()[0]}")
                    traceback.clear_frames(error.__traceback__)  # They hold the memory that ran out.
                    queue.insert(0, (number, attempt + 1))
                else:  # The trials still running are worth their place in the journal.
                    queue.clear()
                    failure = TrialFailedError(
                        f"Trial {number} failed at all {attempt + 1} attempts: {_summary(error)}"
                    )
                    failure.__cause__ = error
        if failure:
            raise failure

    def _start(self, number: int, attempt: int) -> None:
        trial = self.bar.running[number] = self.search.trial(number)
        task = partial(run_trial, self.train, trial, self.search.settings.metric)
        if isinstance(self.executor, ProcessPoolExecutor):  # Its own pickling refuses closures.
            import loky

            task = loky.wrap_non_picklable_objects(task, keep_wrapper=False)
        try:
            future = self.executor.submit(task)
        except RuntimeError as error:  # A pool that a dead worker broke.
            future = Future()
            future.set_exception(error)
        self.running[future] = number, attempt


def _summary(error: BaseException) -> str:
    return str(error) if isinstance(error, TrialFailedError) else f"{type(error).__name__}: {error}"
