"""Progress on stderr: a bar with the time left in a terminal or notebook, or a line a trial in a log."""

import os
import sys
from collections.abc import Iterable
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from stepsize.search.record import TrialRecord
from stepsize.search.trial import Trial


class SearchProgress(Progress):
    """Counts updates, those of running trials too when they report in this process.

    Args:
        show: Whether to show anything; None shows a bar only where someone is watching.
    """

    def __init__(self, total: int, done: int, show: bool | None) -> None:
        console = Console(stderr=True)
        if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) != "0":  # One of several that search in step.
            show = False
        watched = console.is_terminal or console.is_jupyter
        self._done = done
        self._logs = bool(show) and not watched
        self.running: dict[int, Trial] = {}
        super().__init__(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=24 * 3600,
            redirect_stdout=sys.stdout.isatty(),
            disable=show is False or not watched,
        )
        self.add_task("Tuning", total=total, completed=done)

    def get_renderables(self) -> Iterable[Any]:
        """Bring the count up to date each time the bar is drawn."""
        running = list(self.running.values())
        for task in self.task_ids:
            label = f"Trial {running[-1].number}, {running[-1].steps:,} updates" if running else "Tuning"
            self.update(task, completed=self._done + sum(len(trial.losses) for trial in running), description=label)
        return super().get_renderables()

    def count(self, trial: TrialRecord) -> None:
        """Count a finished trial."""
        self.running.pop(trial.number, None)
        self._done += trial.updates
        if self._logs:
            score = "diverged" if trial.score is None else f"score {trial.score:.6g}"
            self.note(f"Trial {trial.number}: peak {trial.peak:g}, {trial.steps:,} updates, {score}")

    def note(self, text: str) -> None:
        """Print a line above the bar."""
        self.console.print(text, markup=False, highlight=False, soft_wrap=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.disable:
            self.stop()
