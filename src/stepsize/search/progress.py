"""Progress on stderr: a bar in a terminal, or a line a trial in a notebook or log."""

import os
import sys
from collections.abc import Iterable
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from stepsize.search.judging.costs import Outlook
from stepsize.trials.record import TrialRecord
from stepsize.trials.running import HARMLESS_PEAK
from stepsize.trials.trial import Trial


def duration(seconds: float) -> str:
    """Write a time as a person would."""
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class SearchProgress(Progress):
    """Counts updates, those of running trials too when they report in this process.

    Args:
        outlook: What is spent and what is to come.
        step_name: What the length of a trial counts.
        show: Whether to show anything; None shows it only where someone is watching.
    """

    def __init__(self, outlook: Outlook, step_name: str, show: bool | None) -> None:
        console = Console(stderr=True, force_jupyter=False)
        if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) != "0":  # One of several that search in step.
            show = False
        in_notebook = "ipykernel" in sys.modules
        has_bar = console.is_terminal and not in_notebook and show is not False
        self._logs = not has_bar and (in_notebook if show is None else show)
        self._outlook, self._step_name, self._is_silent = outlook, step_name, show is False
        self.running: dict[int, Trial] = {}
        super().__init__(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
            disable=not has_bar,
        )
        self.add_task("Tuning", total=outlook.total, left="")

    def _time_left(self, done: float) -> str:
        _, total, pace, is_timed, _ = self._outlook
        return (
            f"about {duration(max(total - done, 0) * pace)} left" if pace and is_timed else "estimating the time left"
        )

    def get_renderables(self) -> Iterable[Any]:
        """Bring the count up to date each time the bar is drawn."""
        running = list(self.running.values())
        done = self._outlook.spent + sum(len(t.losses) * self._outlook.shares.get(str(t._size), 1) for t in running)
        label = f"Trial {running[-1].number}, {running[-1].steps:,} {self._step_name}" if running else "Tuning"
        for task in self.task_ids:
            self.update(task, completed=done, total=self._outlook.total, description=label, left=self._time_left(done))
        return super().get_renderables()

    def count(self, trial: TrialRecord, outlook: Outlook) -> None:
        """Count a finished trial."""
        self.running.pop(trial.number, None)
        self._outlook = outlook
        if self._logs:
            score = f"score {trial.score:.6g}" if trial.score is not None else "diverged"
            score = f"failed ({trial.failure})" if trial.failure else score
            left = self._time_left(outlook.spent)
            why = "time this size" if trial.purpose == "timing" else "see the untrained score"
            peak = f"peak {trial.peak:g}" + f" (to {why})" * (trial.peak < HARMLESS_PEAK)
            peak += "".join(
                f", {name} {value:g}" for name, value in trial.values.items() if trial.purpose == "settings"
            )
            peak += f", size {trial.size}" * (trial.size is not None)
            length = f"{trial.steps:,} {self._step_name[: -1 if trial.steps == 1 else None]}"
            self.note(f"Trial {trial.number}: {peak}, {length}, {score}; {left}")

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
