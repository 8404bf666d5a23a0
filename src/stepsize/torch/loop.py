"""The training loop that searches run on a user's live model."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from stepsize.schedules import arguments
from stepsize.torch.batches import loaders
from stepsize.torch.ranks import Ranks
from stepsize.torch.scheduler import Scheduler
from stepsize.torch.untouched import Snapshot, untouched

Loss: TypeAlias = Callable[[Any, Any], Tensor]
_MOST_SKIPS_IN_A_ROW = 64


def device_of(model: nn.Module) -> torch.device:
    """Return the device on which a model takes its input."""
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors in a batch of any type, leaving the batch itself as it was."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device)
    if device.type == "cpu":
        return batch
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


def _samples(batch: Any) -> int | None:
    """Return the leading size of the first tensor in a batch."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else None
    items = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(_samples, items)), None)


@dataclass(frozen=True)
class Loop:
    """A model with all that it takes to train and score it. See `tune` for the fields."""

    model: nn.Module
    optimizer: Optimizer
    loss: Loss
    train_batches: Iterable[Any]
    valid_batches: Iterable[Any] | None = None
    score: Callable[[Any], Any] | None = None
    accumulate: int = 1
    clip: float | None = None
    autocast: torch.dtype | bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.model, nn.Module) and isinstance(self.optimizer, Optimizer)):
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
    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def loaders(self) -> list[Any]:
        """The sources of batches that have random state of their own."""
        return loaders(self.train_batches, self.valid_batches)

    @property
    def steps_per_epoch(self) -> int | None:
        """The updates in one pass over the training batches, if they have a length."""
        try:
            batches = len(self.train_batches) if isinstance(self.train_batches, Sized) else None
        except TypeError:  # A DataLoader over a stream.
            return None
        if batches == 0:
            raise ValueError("There are no training batches: check the data set's size, and drop_last.")
        return batches and math.ceil(batches / self.accumulate)

    def check_scorable(self) -> None:
        """Raise, before any training, if there is nothing to score a run by."""
        if self.score is None and self.valid_batches is None:
            raise ValueError("There is nothing to score a run by: pass valid_batches, or score=lambda model: ...")

    @contextmanager
    def session(self, seed: int) -> Iterator["Session"]:
        """Train from the present state, and put everything back afterwards."""
        callables = (item for item in (self.loss, self.score) if isinstance(item, nn.Module))
        with untouched(self.model, self.optimizer, *callables, *self.loaders) as snapshot, torch.enable_grad():
            if not self.model.training:  # Otherwise layers that the user froze with eval() stay so.
                self.model.train()
            session = Session(self, snapshot)
            session.seed(seed)
            yield session


class Session:
    """Training in progress."""

    def __init__(self, loop: Loop, snapshot: Snapshot) -> None:
        self.loop, self._snapshot = loop, snapshot
        self.ranks = Ranks(loop.model)
        self._device, self._parameters = device_of(loop.model), loop._parameters
        self._dtype = torch.bfloat16 if loop.autocast is True else loop.autocast
        self.scaler = GradScaler(self._device.type) if self._dtype == torch.float16 else None

    def seed(self, seed: int) -> None:
        """Seed the global generators, differently in each process."""
        self._snapshot.seed(seed + (torch.distributed.get_rank() << 20 if self.ranks.ddp else 0))

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._dtype) if self._dtype else nullcontext()

    def loss(self, batch: Any) -> Tensor:
        """Return the loss on a batch."""
        with self._precision():
            loss = self.loop.loss(self.loop.model, to_device(batch, self._device))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"loss(model, batch) must return a tensor with one value, not {got}.")
        return loss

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
        optimizer, scaler, applied = self.loop.optimizer, self.scaler, True
        if self.loop.clip:
            if scaler:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self._parameters, self.loop.clip)
        if scaler:
            scale = scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            applied = scaler.get_scale() >= scale
        else:
            optimizer.step()
        optimizer.zero_grad()
        return applied

    def evaluate(self, read: Callable[[Any], float] = float) -> float:
        """Return the score, the same in every process. `read` takes it out of what a scoring function returns."""
        model = self.loop.model.eval()
        with torch.no_grad():
            if self.loop.score is not None:
                return self.ranks.mean(read(self.loop.score(model)))
            total = samples = 0.0
            for batch in self.loop.valid_batches:  # type: ignore[union-attr]
                size = _samples(batch) or 1
                total, samples = total + size * self.loss(batch).item(), samples + size
        if not samples:
            raise ValueError("There are no validation batches: check the data set's size, and drop_last.")
        return self.ranks.mean(total, samples)
