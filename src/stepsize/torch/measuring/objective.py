"""A loss on fixed batches, as a function of one flat vector of parameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stepsize.schedules import arguments
from stepsize.torch.training import sharding
from stepsize.torch.training.loop import Loss, device_of, loss_on
from stepsize.torch.training.processes import anywhere, largest, summed
from stepsize.torch.training.restoring import SavedState, untouched
from stepsize.torch.training.writes import eager
from stepsize.trials import processes


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside the wrappers of `torch.compile` and data parallelism."""
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


class Objective:
    """Gives the gradient on each batch, and the same one every time: dropout masks and buffers are replayed."""

    def __init__(
        self, model: nn.Module, loss: Loss, batches: list[Any], parameters: Iterable[Tensor], seed: int
    ) -> None:
        self.batches = batches
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        if not self.parameters:
            raise ValueError("There is nothing to measure: every parameter has requires_grad=False.")
        self._model, self._loss, self._seed = model, loss, seed
        self._device = device_of(model)
        self._buffers = SavedState(
            *model.buffers(), *(module._buffers for module in model.modules() if module._buffers)
        )
        self._sizes = [
            sharding.local(parameter).numel() * (1 + parameter.is_complex()) for parameter in self.parameters
        ]
        is_double = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in self.parameters)
        self._dtype = torch.float64 if is_double else torch.float32

    def loss(self, index: int) -> Tensor:
        """Run the model on one batch."""
        self._buffers.restore()
        self._buffers.seed(self._seed + index)
        value = loss_on(self._model, self._loss, self.batches[index], self._device)
        if not value.requires_grad:
            raise ValueError("The loss does not depend on the parameters: return it without .detach() or no_grad().")
        if self._anywhere(not value.isfinite()):
            raise ValueError(f"The loss on batch {index} is {value.item()}: measure the model before it diverges.")
        return value

    def gradient(self, index: int) -> Tensor:
        """Return the gradient on one batch."""
        return self.flatten(torch.autograd.grad(self.loss(index), self.parameters, allow_unused=True))

    def dot(self, left: Tensor, right: Tensor) -> float:
        """Return the inner product of two gradients."""
        return dot(left, right)

    def samples(self, sizes: list[int]) -> list[float]:
        """Return how many samples each gradient is as good as, given those of this process's batches."""
        return list(sizes)

    def _anywhere(self, here: bool) -> bool:
        return here

    def flatten(self, pieces: Sequence[Tensor | float | None]) -> Tensor:
        """Join a tensor or a number for each parameter into a real vector of at least single precision."""
        vector = torch.empty(sum(self._sizes), dtype=self._dtype, device=self._device)
        for place, piece in zip(vector.split(self._sizes), pieces, strict=True):
            if not isinstance(piece, Tensor):
                place.fill_(piece or 0)
            else:
                dense = piece.detach().to_dense()
                real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
                place.view(real.shape).copy_(real)
        return vector

    def split(self, vector: Tensor) -> list[Tensor]:
        """Undo `flatten`."""
        return [
            (torch.complex(piece[::2], piece[1::2]) if parameter.is_complex() else piece)
            .view_as(parameter)
            .to(parameter)
            for piece, parameter in zip(vector.split(self._sizes), self.parameters, strict=True)
        ]


class ShardedObjective(Objective):
    """A gradient is the mean of all processes' on their batches, and each holds its own part of it."""

    def gradient(self, index: int) -> Tensor:
        """Return this process's part, scaled so that a part which several hold counts once."""
        self._model.zero_grad()
        self.loss(index).backward()
        scales = (sharding.copies_of(each, self._model) ** -0.5 for each in self.parameters)
        pairs = zip(self.parameters, scales, strict=True)
        return self.flatten([None if each.grad is None else sharding.local(each.grad) * scale for each, scale in pairs])

    def dot(self, left: Tensor, right: Tensor) -> float:
        """Return the inner product of two gradients."""
        return summed(dot(left, right))[0]

    def samples(self, sizes: list[int]) -> list[float]:
        """A mean of means is as noisy as one batch of this size."""
        return [processes.count() ** 2 / total for total in summed(*(1 / size for size in sizes))]

    def _anywhere(self, here: bool) -> bool:
        return anywhere(here)


def dot(left: Tensor, right: Tensor) -> float:
    """Return an inner product. `sum` adds in a cascade, where `torch.dot` and `norm` lose digits on long vectors."""
    return (left * right).sum().item()


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its recurrent layers have no second derivative, and no first one in eval mode."""
    # `cudnn.flags` also reads the old switch for TF32, which raises once the new one has been set.
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@contextmanager
def measuring(
    model: nn.Module,
    loss: Loss,
    batches: Iterable[Any],
    *,
    count: int | None,
    usual_count: int,
    seed: int,
    parameters: Iterable[Tensor] | None = None,
) -> Iterator[Objective]:
    """Fix `count` batches and yield their objective, leaving no trace.

    Without a count, a list is used whole, and a loader or stream, which may be endless, gives `usual_count`.
    """
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("batches is a single batch: put it in a list, as in [batch].")
    if count is not None:
        count = arguments.count("count", count)
    elif not isinstance(batches, list | tuple):
        count = usual_count
    model = unwrapped(model)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        eager(),  # Compiled code has no second derivative.
        _without_cudnn() if any(isinstance(each, nn.RNNBase) for each in model.modules()) else nullcontext(),
        untouched(model, loss, sources=[batches]) as saved,
    ):
        saved.seed(seed)
        if not (fixed := list(islice(batches, count))):
            raise ValueError("batches is empty: if it is an iterator that was used up, make a new one.")
        kind = ShardedObjective if sharding.is_sharded(model) else Objective
        fixed = fixed[: -int(largest(-len(fixed)))] if kind is ShardedObjective else fixed
        try:
            with saved.writes.watching() if saved.writes.is_needed(for_strangers=False) else nullcontext():
                yield kind(model, loss, fixed, model.parameters() if parameters is None else parameters, seed)
        except Exception as error:
            if isinstance(batches, tuple | list) and all(isinstance(batch, Tensor) for batch in batches):
                error.add_note("Each tensor in batches was taken for a batch. If they are one, write [(x, y)].")
            raise
