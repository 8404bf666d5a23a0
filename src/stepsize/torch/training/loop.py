"""The training loop that searches run on a user's live model."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from stepsize.schedules import arguments
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.batches import NO_BATCHES, loaders, samples_in
from stepsize.torch.training.processes import Ranks
from stepsize.torch.training.restoring import SavedState, untouched
from stepsize.trials.record import score_of
from stepsize.trials.running import shows_divergence

Loss: TypeAlias = Callable[[Any, Any], Tensor]
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer]
_MOST_SKIPS_IN_A_ROW = 64


def device_of(model: nn.Module) -> torch.device:
    """Return the device on which a model takes its input."""
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors in a batch of any type, leaving the batch itself as it was."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device)
    if device.type == "cpu":
        return copy.copy(batch) if isinstance(batch, Mapping) else batch  # A loss may pop keys.
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple) and not hasattr(batch, "to"):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if hasattr(batch, "to"):
        return copy.copy(batch).to(device)
    if hasattr(batch, "__dataclass_fields__") and hasattr(batch, "__dict__"):
        moved = copy.copy(batch)
        vars(moved).update(to_device(vars(batch), device))
        return moved
    return batch


def loss_on(model: nn.Module, loss: Loss, batch: Any, device: torch.device) -> Tensor:
    """Call the user's loss on a batch, and check what it returns."""
    value = loss(model, to_device(batch, device))
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"loss(model, batch) returned {found}: return the batch's mean loss as a tensor of one value.")
    return value


@dataclass(frozen=True)
class Loop:
    """A model with all that it takes to train and score it. See `tune` for the fields."""

    model: nn.Module
    optimizer: Optimizers
    loss: Loss
    train_batches: Iterable[Any]
    valid_batches: Iterable[Any] | None = None
    score: Callable[[Any], Any] | None = None
    accumulate: int = 1
    clip: float | None = None
    autocast: torch.dtype | bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.model, nn.Module) and all(isinstance(item, Optimizer) for item in self.optimizers)):
            raise TypeError("The first two arguments are the model and its optimizer, both already built.")
        if isinstance(self.loss, nn.modules.loss._Loss) or not callable(self.loss):
            raise TypeError(
                "loss is called as loss(model, batch): pass lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        if not set(self._parameters) & set(self.model.parameters()):
            raise ValueError("The optimizer holds none of this model's parameters: build it from model.parameters().")
        if isinstance(self.valid_batches, Iterator):
            raise ValueError("The validation batches can be read only once: pass the DataLoader or a list itself.")
        arguments.count("accumulate", self.accumulate)
        if self.clip is not None:
            arguments.positive("clip", self.clip)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizer, or the several that share the model."""
        return list(self.optimizer) if isinstance(self.optimizer, Sequence) else [self.optimizer]

    @property
    def state(self) -> list[Any]:
        """All that training changes."""
        return [self.model, *self.optimizers, self.loss, self.score, *loaders(self.train_batches, self.valid_batches)]

    @property
    def _parameters(self) -> list[Tensor]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    @property
    def steps_per_epoch(self) -> int | None:
        """The updates in one pass over the training batches, if they have a length."""
        try:
            batches = len(self.train_batches) if isinstance(self.train_batches, Sized) else None
        except TypeError:  # A DataLoader over a stream.
            return None
        if batches == 0:
            raise ValueError(NO_BATCHES)
        return batches and math.ceil(batches / self.accumulate)

    def check_scorable(self) -> None:
        """Raise, before any training, if there is nothing to score a run by."""
        if self.score is None and self.valid_batches is None:
            raise ValueError("There is nothing to score a run by: pass valid_batches, or score=lambda model: ...")

    @contextmanager
    def session(self, seed: int) -> Iterator["Session"]:
        """Train from the present state, and put everything back afterwards."""
        with untouched(*self.state) as saved, torch.enable_grad():
            if not self.model.training:  # Otherwise layers that the user froze with eval() stay so.
                self.model.train()
            session = Session(self, saved)
            session.seed(seed)
            yield session


class Session:
    """Training in progress."""

    def __init__(self, loop: Loop, saved: SavedState) -> None:
        self.loop, self._saved = loop, saved
        self.ranks = Ranks(loop.model)
        self._device, self._parameters, self._optimizers = device_of(loop.model), loop._parameters, loop.optimizers
        self._dtype = torch.bfloat16 if loop.autocast is True else loop.autocast
        self.scaler = GradScaler(self._device.type) if self._dtype == torch.float16 else None

    def seed(self, seed: int) -> None:
        """Seed the global generators, differently in each process."""
        self._saved.seed(seed + (torch.distributed.get_rank() << 20 if self.ranks.ddp else 0))

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._dtype) if self._dtype else nullcontext()

    def loss(self, batch: Any) -> Tensor:
        """Return the loss on a batch."""
        with self._precision():
            return loss_on(self.loop.model, self.loop.loss, batch, self._device)

    def update(self, batches: Iterator[Any], scheduler: Scheduler) -> float:
        """Take one update and return its loss, the same in every process. An overflow is tried again."""
        for _ in range(_MOST_SKIPS_IN_A_ROW):
            loss = self._backward(batches)
            if self._step() or not math.isfinite(loss):
                scheduler.step()
                return loss
        return math.nan

    def _backward(self, batches: Iterator[Any]) -> float:
        total, count, ddp = 0.0, self.loop.accumulate, self.ranks.ddp
        for index in range(count):
            with ddp.no_sync() if ddp and index < count - 1 else nullcontext():
                loss = self.loss(next(batches))
                share = loss / count if count > 1 else loss
                (self.scaler.scale(share) if self.scaler else share).backward()
            total += loss.item()
        return self.ranks.mean(total, count)

    def _step(self) -> bool:
        optimizers, scaler = self._optimizers, self.scaler
        if self.loop.clip:
            for optimizer in optimizers if scaler else ():
                scaler.unscale_(optimizer)  # type: ignore[union-attr]
            nn.utils.clip_grad_norm_(self._parameters, self.loop.clip)
        for optimizer in optimizers:
            if scaler:
                scaler.step(optimizer)
            else:
                optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
        if not scaler:
            return True
        scale = scaler.get_scale()
        scaler.update()
        return scaler.get_scale() >= scale

    def evaluate(self, metric: str | None = None) -> float:
        """Return the score, the same in every process."""
        try:
            with torch.no_grad():
                total, weight = self._score(metric)
        except Exception as error:
            if self.ranks.ddp is None or not shows_divergence(error):
                raise
            total, weight = math.nan, 1  # The other processes are waiting for a number.
        return self.ranks.mean(total, weight)

    def _score(self, metric: str | None) -> tuple[float, int]:
        model = self.loop.model.eval()
        if self.loop.score is not None:
            return score_of(self.loop.score(model), metric), 1
        total, samples = 0.0, 0
        for batch in self.loop.valid_batches:  # type: ignore[union-attr]
            size = samples_in(batch) or 1
            total, samples = total + size * self.loss(batch).item(), samples + size
        if not samples:
            raise ValueError("There are no validation batches: check the data set's size, and drop_last.")
        return total, samples
