"""`Guard`: when a run breaks down, go back to before the trouble and go on."""

import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from stepsize.schedules import Schedule, arguments
from stepsize.torch.guarding.copies import Copy
from stepsize.torch.guarding.state import State, has_nan
from stepsize.torch.scheduling.hooks import innermost, is_deepspeeds
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.processes import Readback, anywhere, largest
from stepsize.trials import processes
from stepsize.trials.monitor import Cause, Monitor, Trouble
from stepsize.trials.trial import running_trial

FORMAT = 1
_SHARE_OF_TIME = 0.01  # For copying.
_FEWEST_BLOCKS = 2  # Between copies.
_MEMORY = 20  # Blocks after a rescue, within which more trouble is the same trouble.
_CUT, _DEEPEST_CUT = 0.5, 1 / 32
_BELOW_THE_TROUBLE = 1 / 3  # A rate does harm well before the loss shows it.
_log = logging.getLogger("stepsize")


class RunLostError(RuntimeError):
    """A run kept breaking down. The model holds its last healthy weights."""


class Rescue(NamedTuple):
    """One time that a run went back.

    Attributes:
        update: When.
        cause: `"not finite"`, `"explosion"`, `"lasting rise"` or `"dead network"`.
        back_to: The update whose weights it took. The schedule does not go back.
        factor: What the rate was multiplied by; 1 unless the trouble had come back.
        rate: The highest group's rate when the trouble began.
    """

    update: int
    cause: Cause
    back_to: int
    factor: float
    rate: float

    def __str__(self) -> str:
        cause = (
            "a loss that is not finite"
            if self.cause == "not finite"
            else f"a{'n' * (self.cause[0] == 'e')} {self.cause}"
        )
        cut = f", at {self.factor:.2g} times the rate" * (self.factor != 1)
        return f"Update {self.update:,}: {cause}. Going on from the weights of update {self.back_to:,}{cut}."


class Guard:
    """Saves a run that blows up. Call `check(loss)` after each `scheduler.step()`.

    It keeps two healthy copies of the trained weights, the buffers and the state of the optimizer and the scaler, in
    main memory. A healthy run is not changed at all. In a search's trial it does nothing, so that a peak which is too
    high shows as such. With several processes, build and call it in each.

    Args:
        model: The model.
        optimizer: Its optimizer, or a list of them.
        scheduler: Their `Scheduler`. A cut of the rate is saved with its state.
        scaler: The gradient scaler, unless the scheduler has it.
        folder: Keep the copies in files here, for a model that is too large for main memory.
        max_rescues: After this many, the next trouble raises `RunLostError`.
        may_rise: Whether the loss may rise by right, so that only NaN and explosions are trouble. Left out, that is
            assumed for two optimizers of one kind, as a GAN has, and suspected of a loss that rises from the start.

    Attributes:
        rescues: Each `Rescue` so far. They are logged as warnings too.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1)
        >>> scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters()), "linear(0.1).over(100)")
        >>> guard = Guard(model, optimizer, scheduler)
        >>> for step in range(100):
        ...     loss = model(torch.ones(2) * (math.nan if step == 50 else 1)).square().sum()
        ...     loss.backward()
        ...     optimizer.step()
        ...     scheduler.step()
        ...     optimizer.zero_grad()
        ...     if rescue := guard.check(loss):
        ...         print(rescue.update, rescue.cause, rescue.factor)
        51 not finite 1.0
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        scheduler: Scheduler,
        scaler: GradScaler | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        max_rescues: int = 12,
        may_rise: bool | None = None,
    ) -> None:
        scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate's adapter holds one.
        if not (isinstance(model, nn.Module) and isinstance(scheduler, Scheduler)):
            raise TypeError(
                f"Guard takes the model, its optimizer and their ss.torch.Scheduler, not {scheduler!r:.80}."
            )
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if any(map(is_deepspeeds, optimizers)):
            raise ValueError(
                "DeepSpeed keeps weights of its own, which the guard cannot put back: use FSDP, or no guard."
            )
        self.rescues: list[Rescue] = []
        self._scheduler, self._most = scheduler, arguments.count("max_rescues", max_rescues)
        self._schedule: Schedule = scheduler._rates[0][0]
        if may_rise is None and len({type(innermost(each)) for each in optimizers}) < len(optimizers):
            may_rise = True
        self._monitor = Monitor.for_a_run(self._schedule.total, self._schedule.warmup_steps, may_rise=may_rise)
        self._state, self._readback = State(model, optimizers, scaler or scheduler._scaler), Readback()
        self._copies = [Copy(None if folder is None else Path(folder)) for _ in range(2)]
        self._last_update, self._next_copy = (self._schedule.total or math.inf), 0
        self._is_off = bool((trial := running_trial()) and trial.scratch)
        if not self._is_off:
            processes.roll_call()
            self._start()
            # A checkpoint may yet be loaded. By the first update it has been.
            self._hook = innermost(optimizers[0]).register_step_pre_hook(self._start_again)

    def check(self, loss: SupportsFloat) -> Rescue | None:
        """Take the loss of the update just made, and rescue the run if it has broken down.

        On an accelerator, losses are read back 16 at a time.

        Raises:
            RunLostError: The run has used up its rescues.
        """
        if self._is_off:
            return None
        losses = self._readback.add(loss)
        if self._scheduler.last_epoch == self._last_update:
            return self._judge(losses + self._readback.flush(), is_last=True)
        return self._judge(losses) if losses else None

    def check_now(self) -> Rescue | None:
        """Judge the losses that are not yet read back, and the weights. Call it before you save a checkpoint."""
        return None if self._is_off else self._judge(self._readback.flush(), is_last=True)

    def state_dict(self) -> dict[str, Any]:
        """Return the rescues and what is known of the loss, as plain values. The copies are not part of it."""
        return {"format": FORMAT, "monitor": asdict(self._monitor), "rescues": [list(each) for each in self.rescues]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state. Without one, a resumed guard learns the level of the loss anew."""
        if state_dict["format"] != FORMAT:
            raise ValueError(f"This guard's state has format {state_dict['format']}: upgrade stepsize to read it.")
        self._monitor = Monitor(**state_dict["monitor"])
        self._monitor.best = {int(band): level for band, level in self._monitor.best.items()}
        self.rescues = [Rescue(*each) for each in state_dict["rescues"]]

    def _start(self) -> None:
        self._copies[1].update = -1
        self._copies[0].take(self._state.read(), update := self._scheduler.last_epoch)
        self._monitor.calm_until, self._trained = update, self._count_trained()
        self._timed_from = update, time.perf_counter()

    def _start_again(self, *_: object) -> None:
        if hook := vars(self).pop("_hook", None):
            self._spent_hook = hook  # Hooks cannot be removed while they run.
            if not anywhere(has_nan(self._state.weights())):  # A first batch of NaN has spoilt the buffers by now.
                self._start()

    def _count_trained(self) -> int:
        return sum(each.requires_grad for group in self._scheduler._groups() for each in group["params"])

    def _judge(self, losses: list[float], *, is_last: bool = False) -> Rescue | None:
        monitor, now = self._monitor, self._scheduler.last_epoch
        has_ended_a_block = False
        for update, loss in enumerate(losses, now - len(losses) + 1):
            if monitor.add(loss):
                is_corrupt = not math.isfinite(loss) and anywhere(has_nan(self._state.weights()))
                if trouble := monitor.judge(update, self._schedule(max(update - 1, 0)), is_corrupt=is_corrupt):
                    return self._rescue(trouble)
                has_ended_a_block |= not monitor.losses
        if is_last and anywhere(has_nan(self._state.weights())):
            return self._rescue(Trouble("not finite", now - 1, is_sudden=True))
        if has_ended_a_block and monitor.calm_until + len(monitor.losses) >= now:
            self._copy_if_due(now)
        return None

    def _copy_if_due(self, now: int) -> None:
        if hook := vars(self).pop("_spent_hook", None):
            hook.remove()
        if now < self._next_copy and self._count_trained() == self._trained:
            return
        self._copies.sort(key=lambda copy: copy.update)
        started, (since, then) = time.perf_counter(), self._timed_from
        self._copies[0].take(self._state.read(), now)
        self._trained, self._timed_from = self._count_trained(), (now, time.perf_counter())
        pace = (started - then) / max(now - since, 1)
        wait = largest((self._timed_from[1] - started) / pace / _SHARE_OF_TIME)
        self._next_copy = now + max(_FEWEST_BLOCKS * self._monitor.block, math.ceil(wait))

    def _rescue(self, trouble: Trouble) -> Rescue:
        now, copy = self._scheduler.last_epoch, self._healthy_copy(trouble)
        self._state.write(copy.contents)
        began = self._rate_at(max(trouble.sound_until, 0))
        rescue = Rescue(now, trouble.cause, copy.update, self._factor(trouble, now, began), began)
        if len(self.rescues) >= self._most:
            self._scheduler._cut(1)
            raise RunLostError(self._why_lost(rescue))
        self._scheduler._cut(rescue.factor)
        self._monitor.go_on(now)
        self._next_copy = now + _FEWEST_BLOCKS * self._monitor.block
        self.rescues.append(rescue)
        if processes.rank() == 0:
            _log.warning("stepsize: %s", rescue)
        return rescue

    def _healthy_copy(self, trouble: Trouble) -> Copy:
        """Return the latest copy from before the trouble, and drop any later one."""
        taken = sorted((copy for copy in self._copies if copy.update >= 0), key=lambda copy: copy.update)
        sound = [copy for copy in taken if not anywhere(has_nan(copy.contents.tensors))]
        if not sound:
            raise RunLostError(
                "The weights held NaN before the guard's first update: start from an earlier checkpoint."
            )
        margin = 0 if trouble.is_sudden else self._monitor.block
        chosen = ([copy for copy in sound if copy.update <= trouble.sound_until - margin] or sound[:1])[-1]
        for copy in taken[taken.index(chosen) + 1 :]:
            copy.update = -1
        return chosen

    def _rate_at(self, update: int) -> float:
        return float(self._schedule(update)) * self._scheduler._multiplier

    def _factor(self, trouble: Trouble, now: int, began: float) -> float:
        """Trouble that comes back keeps every rate to come well below that at which it began."""
        if not (last := self.rescues[-1] if self.rescues else None):
            return 1.0
        block = self._monitor.block
        if now - last.update > (
            min(last.update - last.back_to, 3 * block) + block if trouble.is_sudden else _MEMORY * block
        ):
            return 1.0
        to_come = np.linspace(now, max(self._schedule.total or 0, self._schedule.warmup_steps, now), 256).astype(int)
        highest = (
            float(self._schedule(np.append(to_come, max(self._schedule.warmup_steps, now))).max())
            * self._scheduler._multiplier
        )
        began = min(began, last.rate) if last.factor == 1 else began
        return float(f"{min(max(_BELOW_THE_TROUBLE * began / highest, _DEEPEST_CUT), _CUT) if highest else _CUT:.2g}")

    def _why_lost(self, rescue: Rescue) -> str:
        is_the_data = all(each.factor == 1 for each in self.rescues) or self._scheduler._multiplier < _DEEPEST_CUT**2
        fix = (
            "The rate is not the cause: look for NaN in the data or the loss"
            if is_the_data
            else "Lower the peak, or clip the gradients"
        )
        return (
            f"The run broke down again at update {rescue.update:,} ({rescue.cause}), after {self._most} rescues. The "
            f"model holds its weights of update {rescue.back_to:,}. {fix}, or raise max_rescues."
        )
