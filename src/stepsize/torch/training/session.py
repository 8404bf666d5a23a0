"""Training in progress on a user's live model."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training import sharding
from stepsize.torch.training.asserts import Asserts
from stepsize.torch.training.batches import samples_in
from stepsize.torch.training.loop import Loop, device_of, loss_on
from stepsize.torch.training.optimizers import asks_for_closure, runs_foreign_code, set_mode
from stepsize.torch.training.processes import Readback, anywhere, mean
from stepsize.torch.training.restoring import SavedState
from stepsize.trials import breakdown, processes
from stepsize.trials.record import score_of
from stepsize.trials.running import is_passing_failure
from stepsize.trials.trial import TrialStopped

_MOST_SKIPS_IN_A_ROW = 64
_MOST_BAD_BATCHES = 3  # In a row. Beyond that, the weights are at fault.
_NOTHING = nullcontext()


def starting_state(loop: Loop) -> SavedState:
    """Keep all that training could change."""
    objects, sources = _state_of(loop)
    return SavedState(*objects, sources=sources)


@contextmanager
def training(loop: Loop, seed: int, start: SavedState | None = None) -> Iterator[Session]:
    """Train from the present state, and put everything back afterwards. Many runs can share one `start`."""
    with (start or starting_state(loop)).borrowed() as saved, torch.enable_grad():
        session = Session(loop, saved)
        session.seed(seed)
        yield session


def _state_of(loop: Loop) -> tuple[list[object], list[object]]:
    return [loop.model, *loop.optimizers, loop.loss, loop.score], [loop.train_batches, loop.valid_batches]


class Session:
    """Takes updates and scores. An error that the run caused by blowing up becomes `TrialStopped`, or a NaN score.

    Args:
        loop: What to train.
        saved: The state to come back to afterwards, if the training is not for good.

    Attributes:
        skips_bad_batches: Whether a batch whose loss is not finite is passed over. That waits for the device.
    """

    skips_bad_batches = False

    def __init__(self, loop: Loop, saved: SavedState | None = None) -> None:
        self.loop, self._saved = loop, [saved] if saved else []
        self._device, self._parameters, self._optimizers = device_of(loop.model), loop.parameters, loop.optimizers
        self._dtype = torch.bfloat16 if loop.autocast is True else loop.autocast
        self.scaler = sharding.scaler_for(loop.model, self._device.type) if self._dtype == torch.float16 else None
        self._scale, self._flat_wrapper = math.inf, sharding.flat_wrapper(loop.model)
        self._is_shared = processes.group() is not None
        self._asserts = None if self._device.type == "cpu" else Asserts()  # type: ignore[no-untyped-call]
        self._need_closure: list[Optimizer] = []
        self._watches_steps = bool(saved) and any(map(runs_foreign_code, self._optimizers))
        self._has_trained = False
        if not loop.model.training:  # Otherwise layers that the user froze with eval() stay so.
            loop.model.train()
        set_mode(self._optimizers, training=True)

    def seed(self, seed: int) -> None:
        """Seed the global generators, differently in each process."""
        (self._saved[0] if self._saved else SavedState(self._parameters[0].new_empty(0))).seed(
            seed + (processes.rank() << 20)
        )

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Come back to the present state on exit."""
        objects, sources = _state_of(self.loop)
        self._saved.append(SavedState(*objects, self.scaler, sources=sources))
        try:
            yield
        finally:
            self._saved.pop().restore()
            self._scale = math.inf

    def update(self, batches: Iterator[Any], scheduler: Scheduler) -> Tensor:
        """Take one update and return this process's loss, on its device. An overflow is tried again."""
        for _ in range(_MOST_SKIPS_IN_A_ROW):
            loss, used = self._next_gradient(batches)
            self._has_trained = True
            with self._watching(for_strangers=False) if self._watches_steps else _NOTHING:
                applied = self._judged(self._step, used, repeatable=False)
            del used  # A batch that is gone leaves no trace, whatever the loss did to it.
            for saved in self._saved:
                saved.writes.settle()
            if applied or not math.isfinite(mean(loss.item())):
                scheduler.step()
                return loss
        return loss * math.nan

    def losses(self, batches: Iterator[Any], scheduler: Scheduler, count: int) -> Iterator[float]:
        """Take some updates, and yield their losses as they are read back, the same in every process."""
        readback = Readback()
        for _ in range(count):
            yield from readback.add(self.update(batches, scheduler))
        yield from readback.flush()

    def mean_loss(self, batches: list[Any]) -> float:
        """Return the mean loss on some batches, the same in every process, without training on them."""
        set_mode(self._optimizers, training=False)
        with torch.no_grad(), self._watching():
            total = torch.stack([self._shared_loss(batch).reshape(()) for batch in batches]).sum(dtype=torch.float32)
        sharding.reshard(self.loop.model)
        set_mode(self._optimizers, training=True)
        return mean(total.item(), len(batches))

    def evaluate(self, metric: str | None = None) -> float:
        """Return the score, the same in every process. Training cannot go on from here."""
        set_mode(self._optimizers, training=False)
        try:
            with torch.no_grad(), self._watching(), self._asserts or _NOTHING:
                return mean(*self._judged(self._score, metric))
        except TrialStopped as error:
            with processes.owning_up_to(error):
                return mean(math.nan)  # The other processes wait for a number.
        finally:
            sharding.reshard(self.loop.model)

    def _score(self, metric: str | None) -> tuple[float, int]:
        model = self.loop.model.eval()
        if self.loop.score is not None:
            return score_of(self.loop.score(model), metric), 1
        losses, sizes = [], []
        for batch in self.loop.valid_batches:  # type: ignore[union-attr]
            losses.append(self._loss(batch).reshape(()))
            sizes.append(samples_in(batch) or 1)
        if not losses:
            raise ValueError("There are no validation batches: check the data set's size, and drop_last.")
        return math.sumprod(torch.stack(losses).tolist(), sizes), sum(sizes)

    def _loss(self, batch: Any) -> Tensor:
        asserts = self._asserts if self._asserts and (self._asserts.is_needed or not self._has_trained) else _NOTHING
        with torch.autocast(self._device.type, self._dtype) if self._dtype else _NOTHING, asserts:
            return loss_on(self.loop.model, self.loop.loss, batch, self._device)

    def _shared_loss(self, batch: Any) -> Tensor:
        """Return the loss on a batch. If the run has blown up in one process, it stops in all."""
        try:
            loss = self._judged(self._loss, batch)
        except TrialStopped as error:
            with processes.owning_up_to(error):
                anywhere(True)
            raise
        if self._is_shared and anywhere(False):
            raise TrialStopped("The run blew up in another process.")
        return loss

    def _next_gradient(self, batches: Iterator[Any]) -> tuple[Tensor, list[Any]]:
        for _ in range(_MOST_BAD_BATCHES * self.skips_bad_batches):
            buffers = [(buffer, buffer.clone()) for buffer in self.loop.model.buffers()]
            loss, used = self._backward(islice(batches, self.loop.accumulate))
            if math.isfinite(mean(loss.item())):
                return loss, used
            for optimizer in self._optimizers:
                optimizer.zero_grad()
            for buffer, before in buffers:
                buffer.detach().copy_(before)
        return self._backward(islice(batches, self.loop.accumulate))

    def _backward(self, batches: Iterable[Any]) -> tuple[Tensor, list[Any]]:
        """Accumulate the gradient. Return the mean loss and the batches."""
        count, shares, used = self.loop.accumulate, [], []
        for batch in batches:
            used.append(batch)
            with sharding.without_sync(self.loop.model) if self._is_shared and len(used) < count else _NOTHING:
                with self._watching():
                    share = self._shared_loss(batch) / count if count > 1 else self._shared_loss(batch)
                scaled = self.scaler.scale(share) if self.scaler else share
                # Only a hook writes in the backward pass, and the first update shows if one does.
                with self._watching(is_backward=True):
                    # One process cannot stop alone.
                    scaled.backward() if self._is_shared else self._judged(Tensor.backward, scaled, repeatable=False)
            shares.append(share.detach())
        return shares[0] if count == 1 else torch.stack(shares).sum(), used

    def _clip(self) -> None:
        if self.loop.clip:
            for optimizer in self._optimizers if self.scaler else ():
                self.scaler.unscale_(optimizer)  # type: ignore[union-attr]
            sharding.clip(self._flat_wrapper, self._parameters, self.loop.clip)

    def _step(self, batches: list[Any]) -> bool:
        """Step the optimizers, and return False if the scaler skipped the update."""
        self._clip()
        for optimizer in self._optimizers:
            self._step_one(optimizer, batches)
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        if not self.scaler:
            return True
        before = self._scale if self._scale < math.inf else self.scaler.get_scale()
        self.scaler.update()
        self._scale = self.scaler.get_scale()
        return self._scale >= before

    def _step_one(self, optimizer: Optimizer, batches: list[Any]) -> None:
        if optimizer not in self._need_closure:
            try:
                self.scaler.step(optimizer) if self.scaler else optimizer.step()
                return
            except Exception as error:
                if not asks_for_closure(error):
                    raise
            if self.scaler:
                raise ValueError(
                    f"{type(optimizer).__name__} needs a closure, which a gradient scaler cannot serve: "
                    "use autocast=torch.bfloat16, or none."
                )
            self._need_closure.append(optimizer)

        @torch.enable_grad()
        def closure() -> Tensor:
            for each in self._optimizers:
                each.zero_grad()
            loss, _ = self._backward(batches)
            self._clip()
            return torch.tensor(mean(loss.item()), dtype=torch.float64)

        optimizer.step(closure)  # type: ignore[arg-type]  # Closures return tensors, whatever the stub says.

    def _watching(self, *, for_strangers: bool = True, is_backward: bool = False) -> AbstractContextManager[Any]:
        needed = [
            each.writes
            for each in self._saved
            if each.writes.is_needed(for_strangers=for_strangers, is_backward=is_backward)
        ]
        if not needed:
            return _NOTHING
        stack = ExitStack()
        for writes in needed:
            stack.enter_context(writes.watching())
        return stack

    def _judged[T](self, function: Callable[[Any], T], argument: Any, *, repeatable: bool = True) -> T:
        """Return what a call does. If it raises because the run has blown up, stop the run."""
        try:
            return function(argument)
        except Exception as error:
            if not self._has_trained or is_passing_failure(error):
                raise
            gradients = [] if self.scaler else [parameter.grad for parameter in self._parameters]
            if all(map(_is_finite, (*self._parameters, *gradients, *_activations(error)))):
                if not breakdown.names_non_finite(error):
                    raise
                # A scale that fell to zero and a bad label draw the same complaint, but the label does so untrained.
                if repeatable and self._saved and not self._is_shared:
                    self._saved[-1].restore()
                    function(argument)
            raise TrialStopped(f"The run blew up: {error}") from error


def _is_finite(tensor: Tensor | None) -> bool:
    return tensor is None or bool(sharding.local(tensor).detach().to_dense().isfinite().all())


def _activations(error: Exception) -> Iterator[Tensor]:
    """Yield the activations in an error's traceback, and all that the call that failed was working on."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in frames:
        for value in list(frame.f_locals.values()):
            # Outside that call, a NaN without a gradient may be a missing label.
            if isinstance(value, Tensor) and value.is_floating_point() and (value.requires_grad or frame is frames[-1]):
                yield sharding.local(value).detach().to_dense().clamp(min=0)  # -inf is how attention is masked.
