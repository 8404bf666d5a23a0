"""What an optimizer needs of a loop, and whether its rate can be searched, both told by how it behaves."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from torch.optim import Optimizer

from stepsize.torch.scheduling.hooks import innermost

_RUNAWAY = 1000  # From the 20th step to the 60th, Adafactor's grows 45 times and Prodigy's 200,000 times.


def set_mode(optimizers: Iterable[Optimizer], *, training: bool) -> None:
    """Switch optimizers that, like Schedule-Free, train at one set of weights and are scored at another."""
    for optimizer in optimizers:
        if callable(switch := getattr(optimizer, "train" if training else "eval", None)):
            switch()


def asks_for_closure(error: Exception) -> bool:
    """Whether `step()` failed because the optimizer evaluates the loss itself, as LBFGS and SAM do."""
    return "closure" in str(error).lower()


def runs_foreign_code(optimizer: Optimizer) -> bool:
    """Whether a step might write to more than the optimizer's own parameters and state, as a hook for an EMA does."""
    optimizer = innermost(optimizer)
    if not type(optimizer).__module__.startswith("torch.optim."):
        return True
    hooks = [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]
    return not all(getattr(hook, "__module__", "").startswith("stepsize.") for hook in hooks)


def check_follows_rate(optimizer: Optimizer) -> None:
    """Raise if an optimizer reads its rate only once, as Rprop does."""
    steady = _step_sizes(optimizer, [0.01] * 8)
    if any(steady) and steady == _step_sizes(optimizer, [0.01] + [0.005] * 7):
        raise ValueError(
            f"{type(innermost(optimizer)).__name__} ignores changes to its rate after the first update, so it cannot "
            "follow a schedule: search with ss.tune(train, ...), and build it there with lr=trial.peak."
        )


def check_rate_sets_step(optimizer: Optimizer) -> None:
    """Raise if an optimizer finds a step size of its own, as Prodigy does, which would cancel a sweep of the rate."""
    sizes = _step_sizes(optimizer, [0.1] * 60)
    if sizes and 0 < _RUNAWAY * sizes[19] < sizes[-1]:
        raise ValueError(
            f"{type(innermost(optimizer)).__name__} finds its own step size and makes up for a low rate, so a range "
            "test says nothing of it: keep lr=1, or compare whole runs with ss.torch.tune."
        )


def _step_sizes(optimizer: Optimizer, rates: Sequence[float]) -> list[float]:
    """Return how far a copy of the optimizer moves a small matrix down a constant slope, at each of some rates."""
    optimizer, sizes = innermost(optimizer), []
    # One that cannot run on these terms, for want of a closure or of sparse gradients, gets the benefit of the doubt.
    with suppress(Exception), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        weight = torch.zeros(2, 2, dtype=torch.float64, device="cpu", requires_grad=True)
        group = copy.deepcopy({**optimizer.param_groups[0], "params": None}) | {"params": [weight]}
        stand_ins = {id(optimizer.param_groups): [group], id(optimizer.state): defaultdict(dict)}
        twin = copy.deepcopy(optimizer, stand_ins)
        set_mode([twin], training=True)
        for rate in rates:
            before, weight.grad, group["lr"] = weight.detach().clone(), torch.ones_like(weight), rate
            twin.step()
            sizes.append(float((weight.detach() - before).norm()))
        return sizes
    return []
