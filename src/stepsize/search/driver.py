"""Running a search's trials on an executor, and telling what a failure means."""

import math
import re
import signal
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import msgspec

from stepsize.search.executors.local import ThisProcess
from stepsize.search.journal.file import JournalMismatchError
from stepsize.search.journal.recheck import agrees, most_telling
from stepsize.search.judging import evidence
from stepsize.search.progress import SearchProgress
from stepsize.search.search import Search
from stepsize.trials import processes
from stepsize.trials.record import Outcome, Request, TrialRecord
from stepsize.trials.running import (
    HARMLESS_PEAK,
    Train,
    TrialFailedError,
    is_passing_failure,
    lacks_memory,
    may_be_divergence,
    run_in_step,
    run_trial,
)
from stepsize.trials.trial import TrialNotObeyedError

_LONGEST_FAILURE = 200  # Characters.


@dataclass
class Driver:
    """Keeps up to `width` trials running until the search or its time is over.

    Each process of a job has one. They take the same steps, since they share each round, outcome and time left.
    """

    search: Search
    train: Train
    executor: Executor
    width: int
    retries: int
    deadline: float
    bar: SearchProgress
    output: Literal["log", "screen"] | None
    callbacks: Sequence[Callable[[TrialRecord], object]]

    def __post_init__(self) -> None:
        self._running: dict[Future[Outcome], tuple[Request, int]] = {}
        self._interrupted = self.is_checked = False
        self._errors_of_divergence: set[str] = set()

    def run(self, *, recheck: bool) -> None:
        """Run the search, after checking that the trials which it has already still hold."""
        try:
            with self._noting_interrupts():
                if recheck:
                    self._recheck()
                self.search.needs_check, self.is_checked = False, True
                while (left := self._seconds_left()) > 0 and self._ask(left):
                    self._run_round([(request, 0) for request in self.search.waiting])
                    self.bar.guess(self.search.result)
        finally:
            for future in self._running:
                future.cancel()

    def _seconds_left(self) -> float:
        return processes.share(self.deadline - time.monotonic()) if self.deadline < math.inf else math.inf

    def _ask(self, seconds: float) -> bool:
        """Let the first process plan a round for all. Return whether there is one."""
        follows = processes.rank() > 0 and processes.can_talk()
        if not follows:
            self.search.ask(seconds=seconds)
        planned = processes.share(msgspec.to_builtins(self.search.waiting))
        if follows:
            self.search._follow(msgspec.convert(planned, list[Request]))
        return bool(planned)

    def _run_round(self, queue: list[tuple[Request, int]]) -> None:
        failure: BaseException | None = None
        while self._running or (queue and self._seconds_left() > 0):
            while queue and len(self._running) < self.width and self._seconds_left() > 0:
                request, attempt = queue.pop(0)
                self._running[self._start(request)] = request, attempt
            for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                request, attempt = self._running.pop(future)
                if (error := future.exception()) is None:
                    self._record(request, future.result())
                elif failure is None and self._tries_again(request, error, attempt):
                    queue.insert(0, (request, attempt + 1))
                elif failure is None and (updates := self._cost_if_divergence(request, error, attempt)):
                    self._record(request, Outcome(None, updates))
                elif failure is None and self._is_due_to_values(request, error):
                    why = _summary(error).strip().splitlines()[0]
                    self._record(request, Outcome(None, request.steps, failure=why[:_LONGEST_FAILURE]))
                elif is_passing_failure(error):  # The trials still running are worth their place in the journal.
                    queue.clear()
                    failure = failure or _gave_up(request, error, attempt)
                else:
                    raise error
        if failure:
            raise failure

    def _start(self, request: Request) -> Future[Outcome]:
        trial = self.bar.running[request.number] = self.search.trial_for(request)
        trial._output = self.output
        task = partial(
            run_in_step if isinstance(self.executor, ThisProcess) else run_trial,
            self.train,
            trial,
            self.search.settings.metric,
        )
        if isinstance(self.executor, ProcessPoolExecutor):  # Its own pickling refuses closures.
            import loky

            task = loky.wrap_non_picklable_objects(task, keep_wrapper=False)
        try:
            future = self.executor.submit(task)
        except RuntimeError as error:  # A pool that a dead worker broke.
            future = Future()
            future.set_exception(error)
        if self._interrupted:
            raise KeyboardInterrupt
        return future

    def _record(self, request: Request, outcome: Outcome) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        self.search.tell(request.number, outcome)
        record = next(trial for trial in self.search.trials if trial.number == request.number)
        self.bar.count(record, self.search.outlook())
        for callback in self.callbacks:
            callback(record)

    def _tries_again(self, request: Request, error: BaseException, attempt: int) -> bool:
        """An error that the rate may have caused gets a second attempt too, since one that goes away was not."""
        allowed = self.retries if is_passing_failure(error) else min(self.retries, may_be_divergence(error))
        if _kind(error) in self._errors_of_divergence:
            return False
        if attempt < allowed:
            self.bar.note(f"Trial {request.number} failed and will run again: {_summary(error).splitlines()[0]}")
            traceback.clear_frames(error.__traceback__)  # They hold the memory that ran out.
        return attempt < allowed

    def _cost_if_divergence(self, request: Request, error: BaseException, attempt: int) -> int:
        """Run a control: if the same trial goes through at a peak that does nothing, its peak caused the error.

        Returns the updates that all the attempts and the control may have taken, or 0 if it did not.
        """
        lowest = self.search.settings.peak_at(self.search.settings.bounds[request.recipe][0], 3)
        if not may_be_divergence(error) or request.peak <= max(lowest, HARMLESS_PEAK):
            return 0
        lengths = [
            trial.steps for trial in self.search.trials if trial.score is not None and trial.size == request.size
        ]
        steps = min(lengths) if request.steps in lengths else request.steps  # A length that has worked is no suspect.
        if self._start(replace(request, peak=lowest, steps=steps)).exception() is not None:
            return 0
        why = _summary(error).splitlines()[0]
        self.bar.note(f"Trial {request.number} counts as diverged, since it runs at a lower peak: {why}")
        self._errors_of_divergence.add(_kind(error))
        return (attempt + 1) * request.steps + steps

    def _is_due_to_values(self, request: Request, error: BaseException) -> bool:
        """Run another control: if a scout still goes through, the trial's size or other settings caused the error.

        A larger model may lack memory, and the search does without it. Any other error that it has is a bug.
        """
        if request.purpose == "peak" or isinstance(error, TrialNotObeyedError) or not isinstance(error, Exception):
            return False
        is_out_of_step = isinstance(error, processes.ProcessFailedError) or processes.are_unaware()
        if is_out_of_step or not (request.purpose == "settings" or lacks_memory(error)):
            return False
        scout = evidence.gentlest([trial for trial in self.search.trials if trial.purpose == "peak"])
        control = replace(request, peak=scout.peak, steps=scout.steps, values=scout.values, size=scout.size)
        return self._start(control).exception() is None

    def _recheck(self) -> None:
        if (stored := most_telling([trial for trial in self.search.trials if trial.purpose == "peak"])) is None:
            return
        request, tolerance = stored
        self.bar.note(f"Running trial {request.number} again, to check that the job is still the same")
        scores: list[float] = []
        while (verdict := agrees(request.score, scores, tolerance)) is None:
            score = self._run_alone(request).score
            scores.append(math.nan if score is None else score)
        self.bar.running.clear()
        self.search.clear_folder(request.number)
        if not verdict:
            then = math.nan if request.score is None else request.score
            raise JournalMismatchError(
                f"{self.search.journal_path} is from another job, or the job's code, data or packages have changed: "
                f"trial {request.number} scored {then:.6g} then, and {statistics.median(scores):.6g} now. "
                "To start afresh, delete it or choose another path. To go on regardless, pass same_job=True."
            )

    def _run_alone(self, request: Request) -> Outcome:
        attempt = 0
        while (error := (future := self._start(request)).exception()) is not None:
            if not self._tries_again(request, error, attempt):
                raise _gave_up(request, error, attempt) if is_passing_failure(error) else error
            attempt += 1
        return future.result()

    @contextmanager
    def _noting_interrupts(self) -> Iterator[None]:
        """Remember Ctrl-C, which a training function may catch, to return the score of an unfinished run."""
        previous = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(previous):
            yield
            return

        def note(*details: object) -> None:
            self._interrupted = True
            previous(*details)  # type: ignore[arg-type]

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


def _gave_up(request: Request, error: BaseException, attempt: int) -> TrialFailedError:
    failure = TrialFailedError(f"Trial {request.number} failed at all {attempt + 1} attempts: {_summary(error)}")
    failure.__cause__ = error
    return failure


def _kind(error: BaseException) -> str:
    return re.sub(r"\d+", "", _summary(error).strip().splitlines()[-1])


def _summary(error: BaseException) -> str:
    return str(error) if isinstance(error, TrialFailedError) else f"{type(error).__name__}: {error}"
