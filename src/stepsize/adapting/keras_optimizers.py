"""All that the Keras adapter needs of an optimizer and has no public way to get. `check` lists it."""

import traceback
import warnings
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import keras
from keras import ops

from stepsize.adapting.common import check_internals
from stepsize.schedules import Schedule
from stepsize.schedules.arrays import Array, Backend, backend_of

_OPS = Backend(
    ops,
    real=lambda x: ops.cast(x, "float32"),
    whole=lambda x: ops.cast(x, "int32"),
    constant=lambda x: ops.convert_to_tensor(x, "float32" if x.dtype == float else "int32"),
    largest=2**31 - 1,
)
counter_of = attrgetter("_iterations")  # It counts micro-batches, where `iterations` counts updates.
rate_of = attrgetter("_learning_rate")  # The variable or the schedule, where `learning_rate` is only its value.


class _Probe(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    def __call__(self, step: Any) -> Any:
        return owner_of(step)


def check() -> None:
    """Try out on a spare optimizer what this module relies on."""
    spare = keras.optimizers.SGD(probe := _Probe(), gradient_accumulation_steps=2)
    holds = {
        "Optimizer._learning_rate": vars(spare).get("_learning_rate") is probe,
        "an optimizer calling its schedule with Optimizer._iterations": spare.learning_rate is spare,
    }
    check_internals("keras", holds)


def owner_of(counter: Any) -> Any:
    """Find among the callers the optimizer that is asking for a rate. Keras passes a schedule only the counter."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    optimizers = (caller for caller in callers if isinstance(caller, keras.optimizers.Optimizer))
    return next((optimizer for optimizer in optimizers if vars(optimizer).get("_iterations") is counter), None)


def evaluate(schedule: Schedule, step: Any) -> Array:
    """Return a schedule's value as a tensor."""
    t = ops.convert_to_tensor(step)
    if keras.backend.backend() == "torch":  # It runs eagerly, and there keras.ops cost several times PyTorch's own.
        return schedule.evaluate(t, backend_of(t)).float()
    return schedule.evaluate(t, _OPS)


def lend_rate(optimizer: Any, rate: Any, undo: ExitStack) -> None:
    """Set the rate for a while. Setting `learning_rate` drops a variable, and checkpoints would no longer match."""
    _replace_unsaved(optimizer, "_learning_rate", rate, undo)


def drive_momentum(optimizer: Any, undo: ExitStack) -> None:
    """Make an optimizer's momentum, if it has one, follow that of its schedule."""
    name = "beta_1" if hasattr(optimizer, "beta_1") else "momentum"
    if not isinstance(own := getattr(optimizer, name, None), int | float):
        return
    if own:
        _replace_unsaved(optimizer, name, _Momentum(optimizer, own), undo)
    else:
        warnings.warn(
            f"This schedule also moves momentum, but with {name}=0 the optimizer keeps none: give it {name}=0.9, "
            "or turn that off with one_cycle(momentum_range=[]).",
            stacklevel=2,
        )


def _replace_unsaved(optimizer: Any, name: str, live: Any, undo: ExitStack) -> None:
    """Replace an attribute everywhere but in what the optimizer saves."""
    state, own, get_config = vars(optimizer), getattr(optimizer, name), optimizer.get_config

    def get_own_config() -> Any:
        state[name] = own
        try:
            return get_config()
        finally:
            state[name] = live

    state.update({name: live, "get_config": get_own_config})
    undo.callback(state.update, {name: own, "get_config": get_config})


class _Momentum(keras.Variable):  # type: ignore[misc]
    """A variable whose value follows the optimizer's schedule. Compiled code would freeze a plain number."""

    dtype, shape, ndim, path = "float32", (), 0, "momentum"

    def __init__(self, optimizer: Any, own: float) -> None:
        self._optimizer, self._own = optimizer, own

    @property
    def value(self) -> Array:
        if momentum := getattr(self._optimizer._learning_rate, "momentum", None):
            return evaluate(momentum, self._optimizer.iterations)
        return ops.convert_to_tensor(self._own, self.dtype)

    def __ne__(self, other: object) -> bool:
        """Tell optimizers that they have momentum: they ask `!= 0` or `> 0`, and need a plain answer."""
        return True

    __gt__ = __ne__
