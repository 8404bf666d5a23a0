"""Products with the Hessian of a mean loss, holding one batch's graph at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepsize.torch.measuring.objective import Objective
from stepsize.torch.training.batches import samples_in

_ADVICE = (
    "Sharpness needs second derivatives: measure with a plain PyTorch version of that operation "
    "(for checkpointing, use_reentrant=False; in transformers, attn_implementation='sdpa')."
)


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Switch from kernels that have no second derivative to ones that compute the same and have one."""
    with ExitStack() as undo:
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.sparse:
                undo.callback(setattr, module, "sparse", True)
                module.sparse = False
        yield


@contextmanager
def _with_advice() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in ("not implemented", "double backward", "checkpoint")):
            error.add_note(_ADVICE)
        raise


class Hessian:
    """The Hessian of the mean loss over all samples.

    The graph of the batch used last is kept, and the next pass starts with it. So a single batch
    is run forward only once.

    Attributes:
        gradient: The gradient of the same loss.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        sizes = [samples_in(batch) for batch in objective.batches]
        counts = [size or 1 for size in sizes] if all(sizes) else [1] * len(sizes)
        self._weights = [count / sum(counts) for count in counts]
        self._order = list(range(len(counts)))
        self._kept: tuple[int, Sequence[Tensor | None]] | None = None
        self.gradient = self._mean(None)
        _check_second_derivatives(self._graph(self._order[0]))

    def __call__(self, vector: Tensor) -> Tensor:
        """Multiply a flat vector."""
        return self._mean(self._objective.split(vector))

    @_with_advice()
    def _mean(self, direction: list[Tensor] | None) -> Tensor:
        first, *others = self._order
        total = self._term(first, direction)
        for index in others:
            total += self._term(index, direction)
        self._order.reverse()
        return total

    def _term(self, index: int, direction: list[Tensor] | None) -> Tensor:
        """Return one batch's share of the gradient, or of its derivative along a direction."""
        pieces = self._graph(index)
        if direction is not None:
            curved = {i: piece for i, piece in enumerate(pieces) if piece is not None and piece.requires_grad}
            pieces = torch.autograd.grad(
                list(curved.values()),
                self._objective.parameters,
                [direction[i] for i in curved],
                retain_graph=True,
                allow_unused=True,
            )
        return self._objective.flatten(pieces)

    def _graph(self, index: int) -> Sequence[Tensor | None]:
        if self._kept is None or self._kept[0] != index:
            self._kept = None  # Free one graph before building the next.
            loss = self._objective.loss(index)
            # With a weight that requires a gradient, even a linear loss has a graph to differentiate.
            weight = torch.full_like(loss, self._weights[index], requires_grad=True)
            parameters = self._objective.parameters
            self._kept = index, torch.autograd.grad(loss, parameters, weight, create_graph=True, allow_unused=True)
        return self._kept[1]


def _check_second_derivatives(gradients: Sequence[Tensor | None]) -> None:
    """Raise if a `once_differentiable` function cut the graph: autograd would take its curvature for zero."""
    waiting: list[Any] = [gradient.grad_fn for gradient in gradients if gradient is not None]
    if not waiting:
        raise ValueError("The loss depends on none of the parameters measured: check that it uses the model given.")
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if type(node).__name__ == "Error":
                raise NotImplementedError(f"The model uses a function marked once_differentiable. {_ADVICE}")
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
