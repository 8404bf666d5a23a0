"""A schedule, or a trial of a search, for optax."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from stepsize.adapting.common import Usage, fitted
from stepsize.extras import needs
from stepsize.schedules import Schedule
from stepsize.trials.trial import ScheduleLike, schedule_of

with needs("optax"):
    import jax
    import optax

__all__ = ["inject", "schedule"]

_MOMENTUM_NAMES = ("b1", "momentum")


def schedule(schedule: ScheduleLike, steps: int | None = None) -> Callable[[Any], jax.Array]:
    """Return a schedule as optax takes it: `optax.adamw(ss.optax.schedule(schedule))`.

    optax keeps the count of updates in the optimizer's state, so it is saved with it, and
    `optax.MultiSteps` and `optax.apply_if_finite` around the optimizer advance it on real updates only.

    Args:
        schedule: A schedule, its text form, a config or a `Trial`.
        steps: The length of the run, for a schedule that has no total of its own.

    Examples:
        >>> float(schedule("linear(peak=1)", steps=10)(5))
        0.5
    """
    resolved = _resolved(schedule, steps)
    if resolved.momentum:
        warnings.warn(
            "This schedule also moves momentum, which a learning rate alone cannot: use "
            "ss.optax.inject(optax.adamw, schedule), or turn it off with one_cycle(momentum_range=[]).",
            stacklevel=2,
        )
    return _compiled(resolved, schedule)


def inject(
    optimizer: Callable[..., optax.GradientTransformation],
    schedule: ScheduleLike,
    steps: int | None = None,
    **arguments: Any,
) -> optax.GradientTransformationExtraArgs:
    """Build an optimizer that follows a schedule, with one-cycle's momentum, and keeps what it applied.

    After an update, `state.hyperparams["learning_rate"]` is the rate that it used, ready to log.

    Args:
        optimizer: A function with a `learning_rate` argument, such as `optax.adamw`.
        schedule: A schedule, its text form, a config or a `Trial`.
        steps: The length of the run, for a schedule that has no total of its own.
        **arguments: The optimizer's other arguments. One-cycle's momentum replaces `b1` or `momentum`.

    Examples:
        >>> sgd = inject(optax.sgd, "one_cycle(peak=1)", steps=100)
        >>> {name: round(float(value), 2) for name, value in sgd.init(jax.numpy.zeros(2)).hyperparams.items()}
        {'learning_rate': 0.04, 'momentum': 0.95}
    """
    names = inspect.signature(optimizer).parameters if callable(optimizer) else ()
    if "learning_rate" not in names:
        raise TypeError("inject() takes a function with a learning_rate argument: optax.adamw, not optax.adamw(...).")
    if "learning_rate" in arguments:
        raise ValueError("The schedule sets the learning rate: drop learning_rate=, and give the schedule a peak.")
    resolved = _resolved(schedule, steps)
    moving = {"learning_rate": _compiled(resolved, schedule)}
    if (momentum := resolved.momentum) and (name := next(filter(names.__contains__, _MOMENTUM_NAMES), None)):
        moving[name] = _compiled(momentum, momentum)
    # Left to itself, optax casts every number to the parameters' type, and bfloat16 turns 0.999 into 1.
    build = optax.inject_hyperparams(optimizer, static_args=set(names) - set(moving), hyperparam_dtype=float)
    injected = build(**arguments | moving)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        # The wider hyperparameters must not widen the state, which `scan` and checkpoints expect unchanged.
        updates, new_state = injected.update(updates, state, params, **extra)
        return updates, jax.tree.map(lambda new, old: jax.numpy.asarray(new, old.dtype), new_state, state)

    return optax.GradientTransformationExtraArgs(injected.init, update)


def _resolved(source: ScheduleLike, steps: int | None) -> Schedule:
    resolved = fitted(schedule_of(source), "optax does not know the run; steps= gives its length too.", steps=steps)
    if resolved.peak is None:
        raise ValueError(f"{resolved} has no peak, and optax has no rate of its own to take: give it peak=.")
    return resolved


def _compiled(resolved: Schedule, source: ScheduleLike) -> Callable[[Any], jax.Array]:
    """Compile the schedule, so that outside `jit` too it costs one call and not one for each operation."""
    usage = Usage(source, "build the optimizer, and the jitted step that uses it, inside train()")

    def rate(count: jax.Array) -> jax.Array:
        usage.seen = True
        return resolved(jax.numpy.asarray(count))

    return jax.jit(rate)
