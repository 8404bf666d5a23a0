"""How a scheduler hears of what happens to its optimizers."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from stepsize.torch.scheduling.pace import Pace


def innermost(optimizer: Optimizer) -> Optimizer:
    """Look through the wrappers of Accelerate, Lightning and DeepSpeed, which do not run hooks themselves."""
    return _layers(optimizer)[-1]


def is_deepspeeds(optimizer: Optimizer) -> bool:
    """Whether DeepSpeed wraps an optimizer, and so steps it once for each group or part of one."""
    return any(type(layer).__module__.startswith("deepspeed.runtime") for layer in _layers(optimizer))


def _layers(optimizer: Optimizer) -> list[Optimizer]:
    layers = [optimizer]
    while hasattr(inner := getattr(layers[-1], "optimizer", None), "param_groups"):
        layers.append(inner)  # type: ignore[arg-type]
    return layers


class Attachment:
    """The hooks on one optimizer. They hold the scheduler weakly, and the newest scheduler gets them.

    Attributes:
        pace: The check that the scheduler keeps up with the optimizer, if it has one.
        unstepped: The scheduler until its first step, so that one which the user did not keep is noticed too.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.owner: Callable[[], Any] = lambda: None
        optimizer.register_load_state_dict_post_hook(lambda _: self._tell("_optimizer_loaded"))
        optimizer.register_step_post_hook(self._count_step)
        self.pace: Pace | None = None
        self.unstepped: object = None
        self._optimizer = weakref.ref(optimizer)
        vars(optimizer)["add_param_group"] = self
        self._counts_updates = False

    @classmethod
    def of(cls, optimizer: Optimizer) -> Attachment:
        """Return an optimizer's hooks, adding them if it has none."""
        optimizer = innermost(optimizer)
        return present if isinstance(present := optimizer.add_param_group, cls) else cls(optimizer)

    @classmethod
    def notify_of_changes(cls, optimizer: Optimizer) -> None:
        """Tell an optimizer's scheduler, if it has one, that its groups or their base rates have changed."""
        if isinstance(present := innermost(optimizer).add_param_group, cls):
            present._tell("_bind")

    def claim(self, scheduler: object, pace: Pace | None) -> None:
        """Make `scheduler` the one that drives the optimizer."""
        if self.owner() is not scheduler:
            self._tell("_replaced")
        self.owner, self.pace, self.unstepped = weakref.ref(scheduler), pace, pace and scheduler

    def __call__(self, param_group: dict[str, Any]) -> None:
        """Stand in for `add_param_group`, which has no hook, so a new group's first update is on schedule."""
        optimizer: Any = self._optimizer()
        has_own_rate = "lr" in param_group
        type(optimizer).add_param_group(optimizer, param_group)
        try:
            self._tell("_group_added", optimizer.param_groups[-1], has_own_rate)
        except ValueError:  # The scheduler has no schedule for it.
            optimizer.param_groups.pop()
            self._tell("_bind")
            raise

    def count_updates(self) -> None:
        """Tell the scheduler of each optimizer step."""
        if not self._counts_updates and (optimizer := self._optimizer()):
            optimizer.register_step_post_hook(lambda stepped, *_: self._tell("_optimizer_stepped", stepped))
            self._counts_updates = True

    def _count_step(self, *_: object) -> None:
        if not is_dynamo_compiling() and (pace := self.pace):  # Compiled code would be compiled anew for each count.
            pace.steps += 1
            if pace.steps >= pace.due:
                pace.end_stretch()

    def _tell(self, event: str, *details: object) -> None:
        if (scheduler := self.owner()) is not None:
            getattr(scheduler, event)(*details)


def update_was_applied(optimizer: Optimizer, scaler: GradScaler) -> bool:
    """Whether the optimizer step that just ran was a real update.

    The scaler's own record of a step in progress rules out the dummy step of distributed
    checkpointing. A fused optimizer is called even on overflow, and is then handed `found_inf`.
    """
    return bool(scaler._per_optimizer_states) and not getattr(optimizer, "found_inf", False)
