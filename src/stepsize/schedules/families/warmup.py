"""Adding a warm-up to a schedule that was written without one."""

from stepsize.schedules.base import Schedule
from stepsize.schedules.families.decays import constant
from stepsize.schedules.families.family import Family
from stepsize.schedules.lengths import Length, UnresolvedError


def has_warmup(schedule: Schedule) -> bool:
    """Whether a schedule has a warm-up, even one whose length is still open."""
    try:
        return schedule.warmup_steps > 0
    except UnresolvedError:
        return True


def with_warmup(schedule: Schedule, warmup: Length, start: float = 0) -> Schedule:
    """Rise over `warmup` from the share `start` of the rate, leaving cuts and restarts where they are.

    A family that stretches with the run takes the warm-up as its own, and so still reaches its peak.
    In the others that would delay every landmark, so they are multiplied by a ramp.
    """
    rise = {"warmup": warmup, "warmup_from": f"{100 * start:.6g}%"}
    if isinstance(schedule, Family) and schedule._length_names:
        return schedule.replace(**rise)
    return schedule * constant(1).replace(**rise)
