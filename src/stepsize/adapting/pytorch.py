"""What the adapters for Lightning, transformers and Accelerate share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stepsize.adapting.common import second_scheduler
from stepsize.torch.scheduling import values
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.trials.trial import ScheduleLike, Trial, describe_job, watch_clock


class SoleScheduler(Scheduler):
    """A scheduler that stops the run if anything else changes its optimizers' rates."""

    _written: list[Any]

    def step(self) -> None:  # type: ignore[override]
        """Count one finished update, and set the rates of the next."""
        # Lists compare by identity first, so a tensor rate is never read back from its device.
        if self._present() != self._written and not self._objection:
            raise second_scheduler("Another scheduler, callback or hook", "remove it, or make it part of the schedule")
        super().step()
        self._written = self._present()

    def _apply(self) -> None:
        super()._apply()
        self._written = self._present()

    def _present(self) -> list[Any]:
        return [group["lr"] for optimizer in self.optimizers for group in optimizer.param_groups]


def apply_values(source: ScheduleLike, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """Give optimizers the standard settings of a trial. One that they lack stays unread, for the search to refuse."""
    if isinstance(source, Trial):
        groups, given = [group for optimizer in optimizers for group in optimizer.param_groups], source.values
        names = [name for name in values.STANDARD if name in given and values.value_in(groups, name) is not None]
        values.set_values(groups, {name: given[name] for name in names})


class Reporter:
    """Turns the losses of micro-batches into one report an update, the same in every process.

    Attributes:
        updates: The updates attempted so far, with those that mixed precision skipped.
    """

    _window: list[torch.Tensor]
    _latest: float | None

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.restart(0)
        watch_clock(lambda: self.updates)

    def describe(self, scheduler: Scheduler, steps_per_epoch: int | None) -> None:
        """Tell the trial the job's own rate, and the updates in a pass over its data."""
        describe_job(self.trial, steps_per_epoch=steps_per_epoch, peak=scheduler._top)

    def add(self, loss: torch.Tensor | float) -> None:
        """Take the loss of one micro-batch."""
        self._window.append(torch.as_tensor(loss).detach().float().mean())

    def finish_update(self, mean_over_processes: Callable[[torch.Tensor], Any], *, summed: bool = False) -> None:
        """Report the loss of the update just made. One without a loss repeats its neighbour's.

        Args:
            mean_over_processes: The framework's own reduction.
            summed: Whether the micro-batches' losses are already weighted, and add up to the update's.
        """
        self.updates += 1
        self._unreported += 1
        if self._window:
            losses = torch.stack(self._window)
            self._window.clear()
            self._latest = mean_over_processes(losses.sum() if summed else losses.mean()).item()
        while self._latest is not None and self._unreported:
            self._unreported -= 1
            self.trial.report(self._latest)

    def restart(self, updates: int) -> None:
        """Begin a run at some update. Frameworks begin several when they search for a batch size."""
        self.updates, self._unreported = updates, 0
        self._window, self._latest = [], None
        self.trial.losses.clear()
