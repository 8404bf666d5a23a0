"""Training in progress on a user's live model."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.batches import samples_in
from stepsize.torch.training.loop import Loop, device_of, loss_on
from stepsize.torch.training.optimizers import asks_for_closure, runs_foreign_code, set_mode
from stepsize.torch.training.processes import Ranks
from stepsize.torch.training.restoring import SavedState
from stepsize.trials import breakdown
from stepsize.trials.record import score_of
from stepsize.trials.running import is_passing_failure
from stepsize.trials.trial import TrialStopped

_MOST_SKIPS_IN_A_ROW = 64


def starting_state(loop: Loop) -> SavedState:
    """Keep all that training could change."""
    objects, sources = _state_of(loop)
    return SavedState(*objects, sources=sources)


@contextmanager
def training(loop: Loop, seed: int, start: SavedState | None = None) -> Iterator[Session]:
    """Train from the present state, and put everything back afterwards. Many runs can share one `start`."""
    with (start or starting_state(loop)).borrowed() as saved, torch.enable_grad():
        if not loop.model.training:  # Otherwise layers that the user froze with eval() stay so.
            loop.model.train()
        set_mode(loop.optimizers, training=True)
        session = Session(loop, saved)
        session.seed(seed)
        yield session


def _state_of(loop: Loop) -> tuple[list[object], list[object]]:
    return [loop.model, *loop.optimizers, loop.loss, loop.score], [loop.train_batches, loop.valid_batches]


class Session:
    """Takes updates and scores. An error that the run caused by blowing up becomes `TrialStopped`, or a NaN score."""

    def __init__(self, loop: Loop, saved: SavedState) -> None:
        self.loop, self._saved = loop, [saved]
        self.ranks = Ranks(loop.model)
        self._device, self._parameters, self._optimizers = device_of(loop.model), loop.parameters, loop.optimizers
        self._dtype = torch.bfloat16 if loop.autocast is True else loop.autocast
        self._scaler = GradScaler(self._device.type) if self._dtype == torch.float16 else None
        self._need_closure: list[Optimizer] = []
        self._watches_steps = any(map(runs_foreign_code, self._optimizers))
        self._has_trained = False

    def seed(self, seed: int) -> None:
        """Seed the global generators, differently in each process."""
        self._saved[0].seed(seed + (torch.distributed.get_rank() << 20 if self.ranks.ddp else 0))

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Come back to the present state on exit."""
        objects, sources = _state_of(self.loop)
        self._saved.append(SavedState(*objects, self._scaler, sources=sources))
        try:
            yield
        finally:
            self._saved.pop().restore()

    def update(self, batches: Iterator[Any], scheduler: Scheduler) -> float:
        """Take one update and return its loss, the same in every process. An overflow is tried again."""
        for _ in range(_MOST_SKIPS_IN_A_ROW):
            loss, used = self._backward(islice(batches, self.loop.accumulate))
            self._has_trained = True
            with self._watching(for_strangers=False) if self._watches_steps else nullcontext():
                applied = self._judged(partial(self._step, used), repeatable=False)
            del used  # A batch that is gone leaves no trace, whatever the loss did to it.
            for saved in self._saved:
                saved.writes.settle()
            if applied or not math.isfinite(loss):
                scheduler.step()
                return loss
        return math.nan

    def mean_loss(self, batches: list[Any]) -> float:
        """Return the mean loss on some batches, the same in every process, without training on them."""
        set_mode(self._optimizers, training=False)
        with torch.no_grad(), self._watching():
            total = sum(self._shared_loss(batch).item() for batch in batches)
        set_mode(self._optimizers, training=True)
        return self.ranks.mean(total, len(batches))

    def evaluate(self, metric: str | None = None) -> float:
        """Return the score, the same in every process. Training cannot go on from here."""
        set_mode(self._optimizers, training=False)
        total, weight = math.nan, 1  # The other processes wait for a number.
        with suppress(TrialStopped), torch.no_grad(), self._watching():
            total, weight = self._judged(partial(self._score, metric))
        return self.ranks.mean(total, weight)

    def _score(self, metric: str | None) -> tuple[float, int]:
        model = self.loop.model.eval()
        if self.loop.score is not None:
            return score_of(self.loop.score(model), metric), 1
        total, samples = 0.0, 0
        for batch in self.loop.valid_batches:  # type: ignore[union-attr]
            size = samples_in(batch) or 1
            total, samples = total + size * self._loss(batch).item(), samples + size
        if not samples:
            raise ValueError("There are no validation batches: check the data set's size, and drop_last.")
        return total, samples

    def _loss(self, batch: Any) -> Tensor:
        with torch.autocast(self._device.type, self._dtype) if self._dtype else nullcontext():
            return loss_on(self.loop.model, self.loop.loss, batch, self._device)

    def _shared_loss(self, batch: Any) -> Tensor:
        """Return the loss on a batch. If the run has blown up in one process, it stops in all."""
        try:
            loss = self._judged(partial(self._loss, batch))
        except TrialStopped:
            self.ranks.any(True)
            raise
        if self.ranks.any(False):
            raise TrialStopped("The run blew up in another process.")
        return loss

    def _backward(self, batches: Iterable[Any]) -> tuple[float, list[Any]]:
        """Accumulate the gradient. Return the mean loss and the batches."""
        count, ddp, losses, used = self.loop.accumulate, self.ranks.ddp, [], []
        for batch in batches:
            used.append(batch)
            with ddp.no_sync() if ddp and len(used) < count else nullcontext(), self._watching():
                loss = self._shared_loss(batch)
                share = loss / count if count > 1 else loss
                backward: Callable[[], None] = (self._scaler.scale(share) if self._scaler else share).backward
                backward() if ddp else self._judged(backward, repeatable=False)  # One process cannot stop alone.
            losses.append(loss)
        return self.ranks.mean(sum(loss.item() for loss in losses), count), used

    def _clip(self) -> None:
        if self.loop.clip:
            for optimizer in self._optimizers if self._scaler else ():
                self._scaler.unscale_(optimizer)  # type: ignore[union-attr]
            nn.utils.clip_grad_norm_(self._parameters, self.loop.clip)

    def _step(self, batches: list[Any]) -> bool:
        """Step the optimizers, and return False if the scaler skipped the update."""
        self._clip()
        for optimizer in self._optimizers:
            self._step_one(optimizer, batches)
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        if not self._scaler:
            return True
        scale = self._scaler.get_scale()
        self._scaler.update()
        return self._scaler.get_scale() >= scale

    def _step_one(self, optimizer: Optimizer, batches: list[Any]) -> None:
        if optimizer not in self._need_closure:
            try:
                self._scaler.step(optimizer) if self._scaler else optimizer.step()
                return
            except Exception as error:
                if not asks_for_closure(error):
                    raise
            if self._scaler:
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
            return torch.tensor(loss, dtype=torch.float64)

        optimizer.step(closure)  # type: ignore[arg-type]  # Closures return tensors, whatever the stub says.

    def _watching(self, *, for_strangers: bool = True) -> ExitStack:
        stack = ExitStack()
        for saved in self._saved:
            if saved.writes.is_needed(for_strangers=for_strangers):
                stack.enter_context(saved.writes.watching())
        return stack

    def _judged[T](self, call: Callable[[], T], *, repeatable: bool = True) -> T:
        """Return what a call does. If it raises because the run has blown up, stop the run."""
        try:
            return call()
        except Exception as error:
            if not self._has_trained or is_passing_failure(error):
                raise
            gradients = [] if self._scaler else [parameter.grad for parameter in self._parameters]
            if all(map(_is_finite, (*self._parameters, *gradients, *_activations(error)))):
                if not breakdown.names_non_finite(error):
                    raise
                # A scale that fell to zero and a bad label draw the same complaint, but the label does so untrained.
                if repeatable and self.ranks.ddp is None:
                    self._saved[-1].restore()
                    call()
            raise TrialStopped(f"The run blew up: {error}") from error


def _is_finite(tensor: Tensor | None) -> bool:
    return tensor is None or bool(tensor.detach().to_dense().isfinite().all())


def _activations(error: Exception) -> Iterator[Tensor]:
    """Yield the activations in an error's traceback, and all that the call that failed was working on."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in frames:
        for value in list(frame.f_locals.values()):
            # Outside that call, a NaN without a gradient may be a missing label.
            if isinstance(value, Tensor) and value.is_floating_point() and (value.requires_grad or frame is frames[-1]):
                yield value.detach().to_dense().clamp(min=0)  # -inf is how attention is masked.
