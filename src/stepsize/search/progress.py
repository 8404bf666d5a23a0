"""Progress on stderr: a bar in a terminal, or a line a trial in a notebook or log."""

import math
import os
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from stepsize.trials.record import TrialRecord
from stepsize.trials.trial import Trial


class SearchProgress(Progress):
    """Counts updates, those of running trials too when they report in this process.

    Args:
        total: The updates that the search may spend.
        done: Those already spent.
        width: How many trials usually run at once.
        show: Whether to show anything; None shows it only where someone is watching.
    """

    def __init__(self, total: int, done: int, width: int, show: bool | None) -> None:
        console = Console(stderr=True, force_jupyter=False)
        if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) != "0":  # One of several that search in step.
            show = False
        in_notebook = "ipykernel" in sys.modules
        has_bar = console.is_terminal and not in_notebook and show is not False
        self._logs = not has_bar and (in_notebook if show is None else show)
        self._total, self._done, self._width, self._pace = total, done, width, math.inf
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
        self.add_task("Tuning", total=total, left="")

    def _time_left(self, done: int) -> str:
        """Every trial has a start-up cost, so the best pace so far is one that longer trials will beat."""
        if math.isinf(self._pace):
            return "estimating the time left"
        return f"under {timedelta(seconds=math.ceil((self._total - done) * self._pace / self._width))} left"

    def get_renderables(self) -> Iterable[Any]:
        """Bring the count up to date each time the bar is drawn."""
        running = list(self.running.values())
        done = self._done + sum(len(trial.losses) for trial in running)
        label = f"Trial {running[-1].number}, {running[-1].steps:,} updates" if running else "Tuning"
        for task in self.task_ids:
            self.update(task, completed=done, description=label, left=self._time_left(done))
        return super().get_renderables()

    def count(self, trial: TrialRecord) -> None:
        """Count a finished trial."""
        self.running.pop(trial.number, None)
        self._done += trial.updates
        if not trial.diverged:
            self._pace = min(self._pace, trial.seconds / trial.updates)
        if self._logs:
            score = "diverged" if trial.score is None else f"score {trial.score:.6g}"
            left = self._time_left(self._done)
            self.note(f"Trial {trial.number}: peak {trial.peak:g}, {trial.steps:,} updates, {score}; {left}")

    def note(self, text: str) -> None:
        """Print a line above the bar."""
        self.console.print(text, markup=False, highlight=False, soft_wrap=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.disable:
            self.stop()
