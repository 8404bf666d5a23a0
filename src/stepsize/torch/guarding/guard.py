"""`Guard`: when a run breaks down, go back to before the trouble and go on."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from stepsize.schedules import arguments
from stepsize.torch.guarding.rescuer import Rescue, Rescuer
from stepsize.torch.guarding.state import State
from stepsize.torch.scheduling.hooks import innermost, is_deepspeeds
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.processes import Readback
from stepsize.trials import processes
from stepsize.trials.trial import running_trial

MAX_RESCUES = 12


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
        max_rescues: int = MAX_RESCUES,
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
        if may_rise is None and len({type(innermost(each)) for each in optimizers}) < len(optimizers):
            may_rise = True
        most, state = arguments.count("max_rescues", max_rescues), State(model, optimizers, scaler or scheduler._scaler)
        self._scheduler, self._readback = scheduler, Readback()
        self._rescuer: Rescuer | None = None
        if not ((trial := running_trial()) and trial.scratch):
            processes.roll_call()
            self._rescuer = Rescuer(state, scheduler, None if folder is None else Path(folder), most, may_rise)
        self.rescues = self._rescuer.rescues if self._rescuer else []
        self._is_first = True

    def check(self, loss: SupportsFloat) -> Rescue | None:
        """Take the loss of the update just made, and rescue the run if it has broken down.

        On an accelerator, losses are read back 16 at a time.

        Raises:
            RunLostError: The run has used up its rescues.
        """
        if not (rescuer := self._rescuer):
            return None
        if self._is_first:
            self._check_the_call(loss, rescuer)
        losses = self._readback.add(loss)
        if self._scheduler.last_epoch == rescuer.total:
            return rescuer.take(losses + self._readback.flush(), with_weights=True)
        return rescuer.take(losses) if losses else None

    def check_now(self) -> Rescue | None:
        """Judge the losses that are not yet read back, and the weights. Call it in each process before a checkpoint."""
        return self._rescuer.take(self._readback.flush(), with_weights=True) if self._rescuer else None

    def state_dict(self) -> dict[str, Any]:
        """Return the rescues and what is known of the loss, as plain values. The copies are not part of it."""
        return self._rescuer.state_dict() if self._rescuer else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state. Without one, a resumed guard learns the level of the loss anew."""
        if self._rescuer and state_dict:
            self._rescuer.load_state_dict(state_dict)

    def _check_the_call(self, loss: Any, rescuer: Rescuer) -> None:
        self._is_first = False
        if not isinstance(loss, SupportsFloat) or math.prod(getattr(loss, "shape", ())) != 1:
            raise TypeError(f"check() takes the update's mean loss, as a number or a tensor of one, not {loss!r:.80}.")
        has_gradients = any(each.grad is not None for group in self._scheduler._groups() for each in group["params"])
        if getattr(loss, "requires_grad", False) and not (
            rescuer.has_stepped or has_gradients or self._scheduler.last_epoch or self._scheduler._scaler
        ):
            raise ValueError("A rescue changes the weights, so call guard.check(loss) last: after scheduler.step().")
