"""What the adapters for Lightning, transformers and Accelerate share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stepsize.adapting.common import second_scheduler
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.trials.trial import Trial, TrialNotObeyedError, watch_clock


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


def shared_folder(trial: Trial) -> Path:
    """Return the first process's folder for a trial, having checked that every process runs that trial."""
    if not (dist.is_available() and dist.is_initialized()):
        return trial.dir
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (str(trial.schedule), str(trial.dir)))
    schedules, folders = zip(*everyone, strict=True)
    if len(distinct := sorted(set(schedules))) > 1:
        raise TrialNotObeyedError(
            f"The processes of this run were given different trials, {distinct[0]} and {distinct[1]}. Each runs the "
            "search itself, so give all the same seed, and return the same score from train() in each."
        )
    return Path(folders[0])
