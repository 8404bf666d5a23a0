"""From logged rates to the schedule that gave them."""

from stepsize.runs.recovery.search import TOLERANCE, Recovery, recover

__all__ = ["TOLERANCE", "Recovery", "recover"]
