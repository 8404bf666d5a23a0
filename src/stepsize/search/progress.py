"""Progress on stderr: a line for each trial and, in a terminal, a bar."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from stepsize.search.judging.costs import Outlook
from stepsize.trials import processes
from stepsize.trials.record import TrialRecord
from stepsize.trials.running import HARMLESS_PEAK
from stepsize.trials.trial import Trial

_SHARE_FOR_GUESSES = 0.1  # Of the search's time, at most.
_USUAL_GUESS = 0.05  # Seconds.


def duration(seconds: float) -> str:
    """Write a time as a person would."""
    if seconds < 120:
        return f"{seconds:.{int(seconds < 9.95)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class _Display(Progress):
    """A bar where someone is watching a terminal, and lines of text where they were asked for or in a notebook."""

    _status = ""

    def __init__(self, description: str, total: float, show: bool | None) -> None:
        console, in_notebook = Console(stderr=True, force_jupyter=False), "ipykernel" in sys.modules
        self._is_silent = show is False or processes.rank() > 0
        has_bar = console.is_terminal and not in_notebook and not self._is_silent
        self.is_watched = (console.is_terminal or in_notebook) if show is None else show
        self._logs = self.is_watched and not has_bar
        if has_bar and sys.stderr is sys.__stderr__:  # The bar goes on while a trial's output is led away.
            console.file = os.fdopen(os.dup(2), "w", encoding=console.encoding)
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
            disable=not has_bar,
        )
        self._task = self.add_task(description, total=total)

    def get_renderables(self) -> Iterable[Any]:
        """The status has its own line, on which a narrow terminal wraps it and cuts nothing off."""
        return [*super().get_renderables(), Text(self._status)]

    def note(self, text: str) -> None:
        """Print a line above the bar."""
        if not self._is_silent:
            self.console.print(text, markup=False, highlight=False, soft_wrap=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.disable:
            self.stop()
            if (own := self.console.file) is not sys.stderr:
                self.console.file = sys.stderr
                own.close()


class RunProgress(_Display):
    """Counts the updates of a full run."""

    def __init__(self, total: int, show: bool | None) -> None:
        super().__init__("Training", total, show)
        self._total, self._tenths = total, 0
        self._first: tuple[int, float] | None = None

    def count(self, done: int, losses: Sequence[float]) -> None:
        """Take the updates done, and the latest losses."""
        if self.disable and not self._logs:
            return
        before, then = self._first = self._first or (done, time.monotonic())
        left = (time.monotonic() - then) / (done - before) * (self._total - done) if done > before else None
        label = f"Update {done:,}, loss {sum(losses) / len(losses):.4g}"
        self._status = f"about {duration(left)} left" if left else ""
        self.update(self._task, completed=done, description=label)
        if self._logs and (tenths := 10 * done // self._total) > self._tenths:
            self._tenths = tenths
            self.note("; ".join(filter(None, [label, self._status])))


class SearchProgress(_Display):
    """Counts updates, those of running trials too when they report in this process.

    Args:
        outlook: What is spent and what is to come.
        step_name: What the length of a trial counts.
        show: Whether to show anything; None shows it only where someone is watching.
    """

    def __init__(self, outlook: Outlook, step_name: str, show: bool | None) -> None:
        self._outlook, self._step_name = outlook, step_name
        self.running: dict[int, Trial] = {}
        self._guess, self._next_guess = "", time.monotonic() + _USUAL_GUESS / _SHARE_FOR_GUESSES
        super().__init__("Tuning", outlook.total, show)

    def guess(self, result: Callable[[], Any]) -> None:
        """Show the best guess so far now and then, given the function that concludes the search."""
        if not self.is_watched or self._is_silent or (start := time.monotonic()) < self._next_guess:
            return
        found, before = result(), self._guess
        self._next_guess = start + (time.monotonic() - start) / _SHARE_FOR_GUESSES
        self._guess = ""
        if found.interval:
            self._guess = f"Best guess so far: {found.peak:g} ({found.interval[0]:g} to {found.interval[1]:g})"
        if self._logs and self._guess != before:
            self.note(self._guess or "The trials so far support no guess")

    def _time_left(self, done: float) -> str:
        _, total, pace, is_timed, _, unplanned = self._outlook
        if not (pace and is_timed):
            return "estimating the time left"
        if done >= total:  # The first trials run whatever they cost, so more may come.
            return "the budget is spent"
        return f"about {duration(left)} left" if (left := (total - done + unplanned) * pace) >= 1 else "nearly done"

    def get_renderables(self) -> Iterable[Any]:
        """Bring the count up to date each time the bar is drawn."""
        running = list(self.running.values())
        done = self._outlook.spent + sum(len(t.losses) * self._outlook.shares.get(str(t._size), 1) for t in running)
        label = f"Trial {running[-1].number}, {running[-1].steps:,} {self._step_name}" if running else "Tuning"
        for task in self.task_ids:
            self.update(task, completed=done, total=self._outlook.total, description=label)
        self._status = "; ".join(filter(None, [self._guess, self._time_left(done)]))
        return super().get_renderables()

    def count(self, trial: TrialRecord, outlook: Outlook) -> None:
        """Count a finished trial."""
        self.running.pop(trial.number, None)
        self._outlook = outlook
        if self.is_watched:
            score = f"score {trial.score:.6g}" if trial.score is not None else "diverged"
            score = f"failed ({trial.failure})" if trial.failure else score
            left = f"; {self._time_left(outlook.spent)}" * self._logs
            why = "time this size" if trial.purpose == "timing" else "see the untrained score"
            peak = f"peak {trial.peak:g}" + f" (to {why})" * (trial.peak < HARMLESS_PEAK)
            peak += "".join(
                f", {name} {value:g}" for name, value in trial.values.items() if trial.purpose == "settings"
            )
            peak += f", size {trial.size}" * (trial.size is not None)
            length = f"{trial.steps:,} {self._step_name[: -1 if trial.steps == 1 else None]}"
            self.note(f"Trial {trial.number}: {peak}, {length}, {score}{left}")
