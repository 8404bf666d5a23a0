"""An optimizer as a linear system near a point, from which its largest stable rate follows.

Training goes unstable by swinging from side to side. When gradients alternate in sign, momentum
passes on only a share of them, its gain. So an update at rate η moves the parameters by ηMx, with

    M = ratio · (gain · P⁻¹(H + coupled decay) + decoupled decay),

and the swing grows once η · λ(M) > 2. P is the preconditioner, and ratio a group's share of the highest rate.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from stepsize.torch.scheduling.groups import Group
from stepsize.torch.scheduling.hooks import innermost


@dataclass(frozen=True)
class Response:
    """One parameter's part of M = scale · H + shift."""

    scale: Tensor | float
    shift: Tensor | float


class Dynamics:
    """How an optimizer, as it stands now, responds to curvature."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer = innermost(optimizer)
        name = type(optimizer).__name__
        if not isinstance(optimizer, optim.SGD | optim.Adam | optim.AdamW | optim.RMSprop | optim.Adagrad):
            raise TypeError(
                f"The stable rate is known for SGD, Adam, AdamW, RMSprop and Adagrad, not for {name}: "
                "leave out optimizer= to measure the sharpness alone."
            )
        self.is_adaptive = not isinstance(optimizer, optim.SGD)
        self._groups = [group for group in optimizer.param_groups if any(p.requires_grad for p in group["params"])]
        if any(group.get("maximize") for group in self._groups):
            raise ValueError("The optimizer has maximize=True: negate the loss, and measure with one that minimises.")
        if self.is_adaptive and not any(float(state.get("step", 0)) for state in optimizer.state.values()):
            raise ValueError(f"{name} has no preconditioner before its first update: train a little, then measure.")
        rates = [float(group["lr"]) for group in self._groups]
        if not any(rates):  # At either end of a schedule.
            rates = [float(group.get("initial_lr", 1)) for group in self._groups]
        self._ratios = [rate / max(rates) if any(rates) else 1.0 for rate in rates]

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters that the optimizer trains."""
        return [parameter for parameter, _, _ in self._members()]

    @property
    def leading_gain(self) -> float:
        """The gain of the group with the highest rate."""
        return _gain(self._groups[self._ratios.index(1)])

    def responses(self, gradients: list[Tensor]) -> Iterator[Response]:
        """Yield the response of each parameter, given the gradients here."""
        for (parameter, group, ratio), gradient in zip(self._members(), gradients, strict=True):
            scale: Tensor | float = ratio * _gain(group)
            if self.is_adaptive:
                scale = scale * _inverse_preconditioner(group, self._optimizer.state.get(parameter, {}), gradient)
            is_decoupled = isinstance(self._optimizer, optim.AdamW) or group.get("decoupled_weight_decay")
            yield Response(scale, float(group["weight_decay"]) * (ratio if is_decoupled else scale))

    def _members(self) -> Iterator[tuple[Tensor, Group, float]]:
        for group, ratio in zip(self._groups, self._ratios, strict=True):
            yield from ((parameter, group, ratio) for parameter in group["params"] if parameter.requires_grad)


def _gain(group: Group) -> float:
    if "betas" in group:
        beta = float(group["betas"][0])
        return (1 - beta) / (1 + beta)
    if not (beta := float(group.get("momentum", 0))):
        return 1.0
    return (1 + 2 * beta if group.get("nesterov") else 1 - float(group.get("dampening", 0))) / (1 + beta)


def _inverse_preconditioner(group: Group, state: dict[str, Any], gradient: Tensor) -> Tensor:
    if gradient.is_complex():
        raise TypeError("The stable rate of an adaptive optimizer needs real parameters: leave out optimizer=.")
    gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))

    def moment(*names: str) -> Tensor:
        return next((state[name].to(gradient) for name in names if name in state), torch.zeros_like(gradient))

    if "betas" in group:
        beta = float(group["betas"][1])
        correction = 1 - beta ** max(float(state.get("step", 0)), 1)
        second, new_share = moment("max_exp_avg_sq", "exp_avg_sq") / correction, (1 - beta) / correction
    elif "alpha" in group:
        second, new_share = (moment("square_avg") - moment("grad_avg") ** 2).clamp(min=0), 1 - group["alpha"]
    else:
        second, new_share = moment("sum"), 1.0
    # Where no gradient has come yet (an unseen token, say) P would be ε, but the optimizer adds the
    # present gradient to its moment before it divides. A coordinate whose gradient is zero does not move.
    second = torch.where(second > 0, second, new_share * gradient**2)
    return torch.where(second > 0, 1 / (second.sqrt() + group["eps"]), 0)
