"""What the adapters for Lightning, transformers and Accelerate share."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stepsize.adapting.common import second_scheduler
from stepsize.torch.guarding.guard import Guard
from stepsize.torch.guarding.rescuer import Rescue
from stepsize.torch.scheduling import values
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.processes import Readback
from stepsize.trials import processes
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


class Window:
    """The losses of the micro-batches of one update."""

    def __init__(self) -> None:
        self._losses: list[torch.Tensor] = []

    def add(self, loss: torch.Tensor | float) -> None:
        """Take the loss of one micro-batch."""
        self._losses.append(torch.as_tensor(loss).detach().float().mean())

    def close(self, *, summed: bool = False) -> torch.Tensor | None:
        """Return the update's loss, given whether the micro-batches' are already weighted to add up to it."""
        losses, self._losses = self._losses, []
        if len(losses) < 2:
            return next(iter(losses), None)
        return torch.stack(losses).sum() if summed else torch.stack(losses).mean()


class Guarding:
    """An adapter's `guard=`, which is True or a dict of the options of `Guard`."""

    def __init__(self, wanted: bool | Mapping[str, Any]) -> None:
        self.is_wanted, self._options = wanted is not False, wanted if isinstance(wanted, Mapping) else {}
        self.guard: Guard | None = None
        self.rescues: list[Rescue] = []

    def start(self, model: torch.nn.Module, scheduler: Scheduler, saved: Mapping[str, Any] | None = None) -> None:
        """Begin a run, or go on with one whose guard was saved."""
        if self.is_wanted:
            self.guard = Guard(model, scheduler.optimizers, scheduler, **self._options)
            if saved:
                self.guard.load_state_dict(saved)
            self.rescues[:] = self.guard.rescues

    def check(self, loss: torch.Tensor | None) -> None:
        """Take an update's loss, if it had one."""
        if self.guard and loss is not None:
            self.guard.check(loss)
            self.rescues[:] = self.guard.rescues

    def check_now(self) -> None:
        """Make sure that the weights are healthy, before they are scored or saved."""
        if self.guard:
            self.guard.check_now()
            self.rescues[:] = self.guard.rescues

    def before_a_save(self) -> None:
        """The same, where one of several processes may be saving alone."""
        if processes.count() == 1:
            self.check_now()
        elif self.guard and self.guard._rescuer:
            self.guard._rescuer.heal_alone()


class Reporter:
    """Tells a trial the loss of each update, the same in every process.

    Attributes:
        updates: The updates attempted so far, with those that mixed precision skipped.
    """

    _due: deque[int]
    _latest: float | None

    def __init__(self, trial: Trial) -> None:
        self.trial, trial._stopping = trial, None
        self.restart(0)
        watch_clock(lambda: self.updates)

    def describe(self, scheduler: Scheduler, steps_per_epoch: int | None) -> None:
        """Tell the trial the job's own rate, and the updates in a pass over its data."""
        describe_job(self.trial, steps_per_epoch=steps_per_epoch, peak=scheduler._top)

    def finish_update(self, loss: torch.Tensor | None) -> None:
        """Report the loss of the update just made, once it is read back. One without a loss repeats its neighbour's."""
        self.updates += 1
        read = []
        if loss is not None:
            self._due.append(self.updates)
            read = self._readback.add(loss)
        if self.updates >= self.trial.steps:
            read += self._readback.flush()
        for value in read:
            self._latest = value
            self._report_until(self._due.popleft())
        if not self._due:
            self._report_until(self.updates)

    def restart(self, updates: int) -> None:
        """Begin a run at some update. Frameworks begin several when they search for a batch size."""
        self.updates = self._reported = updates
        self._due, self._readback = deque(), Readback()
        self._latest = None
        self.trial.losses.clear()

    def _report_until(self, update: int) -> None:
        while self._latest is not None and self._reported < update:
            self._reported += 1
            self.trial.report(self._latest)
