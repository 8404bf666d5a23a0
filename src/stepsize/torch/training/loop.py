"""A user's live model, with all that it takes to train and score it."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepsize.schedules import arguments
from stepsize.torch.training.batches import NO_BATCHES
from stepsize.torch.training.optimizers import check_follows_rate

type Loss = Callable[[Any, Any], Tensor]
type Optimizers = Optimizer | Sequence[Optimizer]


def device_of(model: nn.Module) -> torch.device:
    """Return the device on which a model takes its input."""
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors in a batch of any type, leaving the batch itself as it was."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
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
    """The arguments of `tune` that describe the training, checked."""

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
        if self.train_batches is None:
            raise TypeError("The training batches are missing: they follow the loss.")
        if not set(self.parameters) & set(self.model.parameters()):
            raise ValueError("The optimizer holds none of this model's parameters: build it from model.parameters().")
        if isinstance(self.valid_batches, Iterator):
            raise ValueError("The validation batches can be read only once: pass the DataLoader or a list itself.")
        arguments.count("accumulate", self.accumulate)
        if self.clip is not None:
            arguments.positive("clip", self.clip)
        for optimizer in self.optimizers:
            check_follows_rate(optimizer)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizer, or the several that share the model."""
        return list(self.optimizer) if isinstance(self.optimizer, Sequence) else [self.optimizer]

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The groups of all the optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters that the optimizers hold."""
        return [parameter for group in self.groups for parameter in group["params"]]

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
