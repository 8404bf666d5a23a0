"""Sharpness: the largest eigenvalue of the loss's Hessian, and the largest rate that it allows."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stepsize.schedules import arguments
from stepsize.torch.measuring.hessian import Hessian, twice_differentiable
from stepsize.torch.measuring.lanczos import Eigenvalue, largest_eigenvalue
from stepsize.torch.measuring.objective import Objective, measuring
from stepsize.torch.measuring.stability import Dynamics
from stepsize.torch.training.loop import Loss
from stepsize.torch.training.sharding import is_sharded

type _Solver = Callable[[Callable[[Tensor], Tensor], Tensor], Eigenvalue]
_USUAL_BATCHES = 16


@dataclass(frozen=True)
class Sharpness:
    """The result of `sharpness`.

    Attributes:
        value: The largest eigenvalue of the Hessian.
        error: An estimate of how far `value` is from it. Other batches would give another Hessian;
            that is not counted.
        products: The Hessian-vector products spent, each over all the batches.
        batches: The number of batches measured.
        stable_rate: The rate, for the optimizer's fastest group, above which training is unstable
            here; infinite if nothing curves upward. None without an optimizer.
        preconditioned: For Adam and its kin, the largest eigenvalue of P⁻¹H (with weight decay and the
            groups' ratios), from which `stable_rate` follows. Otherwise None.
    """

    value: float
    error: float
    products: int
    batches: int
    stable_rate: float | None = None
    preconditioned: float | None = None

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        rate = "" if self.stable_rate is None else f", stable up to a rate of {self.stable_rate:.3g}"
        return f"sharpness {self.value:.4g} ± {self.error:.1g}{rate}"


def sharpness(
    model: nn.Module,
    loss: Loss,
    batches: Iterable[Any],
    optimizer: Optimizer | None = None,
    *,
    count: int | None = None,
    tolerance: float = 1e-3,
    most_products: int = 100,
    seed: int = 0,
) -> Sharpness:
    """Measure the largest eigenvalue λ of the Hessian of the mean loss, leaving no trace.

    The model is measured in the mode that it is in, with one fixed dropout mask for each batch.
    Given the optimizer, the result holds its largest stable rate:

    | Optimizer | Stable rate |
    |---|---|
    | SGD | 2 / λ |
    | with momentum β | 2(1 + β) / λ |
    | with Nesterov momentum | 2(1 + β) / ((1 + 2β)λ) |
    | Adam, AdamW | 2(1 + β₁) / ((1 − β₁) λ(P⁻¹H)), with P = √v̂ + ε held fixed |
    | RMSprop, Adagrad | as SGD, with λ(P⁻¹H) |

    Weight decay, dampening and the ratios between the groups' rates are taken into account.

    Args:
        model: The model, on any device.
        loss: `loss(model, batch)` returns the mean loss of a batch.
        batches: Batches of any type, weighted by their first dimension.
        optimizer: The optimizer as it stands. The Hessian is then over the parameters that it trains.
        count: How many batches to use. Left out: all of a list, or the first 16 of a loader or stream.
        tolerance: The relative error at which to stop.
        most_products: The Hessian-vector products after which to give up, with a warning.
        seed: The seed of the dropout masks, a loader's shuffling and the starting vector.

    Examples:
        >>> import torch
        >>> model, batch = torch.nn.Linear(2, 1, bias=False), torch.tensor([[2.0, 0.0], [0.0, 1.0]])
        >>> optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        >>> result = sharpness(model, lambda model, x: model(x).square().mean(), [batch], optimizer)
        >>> round(result.value, 4), round(result.stable_rate, 4)
        (4.0, 0.95)
    """
    tolerance, most_products = (
        arguments.positive("tolerance", tolerance),
        arguments.count("most_products", most_products),
    )
    solve = partial(largest_eigenvalue, tolerance=tolerance, most_products=most_products, seed=seed)
    if is_sharded(model):
        raise ValueError("FSDP has no second derivatives: measure sharpness on a copy that is whole in one process.")
    dynamics = None if optimizer is None else Dynamics(optimizer)
    parameters = None if dynamics is None else dynamics.parameters
    with (
        measuring(
            model, loss, batches, count=count, usual_count=_USUAL_BATCHES, seed=seed, parameters=parameters
        ) as objective,
        twice_differentiable(model),
    ):
        hessian = Hessian(objective)
        plain = solve(hessian, hessian.gradient)
        update = None if dynamics is None else _of_update(dynamics, objective, hessian, plain, solve)
    for found in filter(None, (plain, update)):
        if not found.converged:
            warnings.warn(
                f"After {found.products} products the largest eigenvalue is only known to be at least "
                f"{found.value:.4g}: raise most_products or tolerance.",
                stacklevel=2,
            )
            break
    if dynamics is None or update is None:
        return Sharpness(plain.value, plain.error, plain.products, len(objective.batches))
    return Sharpness(
        plain.value,
        plain.error,
        plain.products + update.products,
        len(objective.batches),
        stable_rate=2 / update.value if update.value > 0 else math.inf,
        preconditioned=update.value / dynamics.leading_gain if dynamics.is_adaptive else None,
    )


def _of_update(
    dynamics: Dynamics, objective: Objective, hessian: Hessian, plain: Eigenvalue, solve: _Solver
) -> Eigenvalue:
    """Return the largest eigenvalue of the update's matrix M = scale · H + shift; see `stability`.

    Lanczos needs a symmetric matrix, so it is given √scale · H · √scale + shift, which has the same eigenvalues.
    """
    responses = list(dynamics.responses(objective.split(hessian.gradient)))
    if not dynamics.is_adaptive and len(set(responses)) == 1:
        scale, shift = float(responses[0].scale), float(responses[0].shift)
        return plain._replace(value=scale * plain.value + shift, error=scale * plain.error, products=0)
    root = objective.flatten([response.scale for response in responses]).sqrt_()
    shifts = objective.flatten([response.shift for response in responses])
    del responses
    return solve(lambda vector: hessian(root * vector).mul_(root).addcmul_(shifts, vector), root * hessian.gradient)
