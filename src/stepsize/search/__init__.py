"""Searches for a learning rate. They know nothing of any framework."""

from stepsize.search.cluster import RayExecutor
from stepsize.search.command import Command
from stepsize.search.journal import JournalError
from stepsize.search.ranging import RangeTestResult, range_test
from stepsize.search.record import TrialRecord
from stepsize.search.result import TuneResult
from stepsize.search.running import TrialFailedError
from stepsize.search.search import Plan, Search
from stepsize.search.trial import Trial, TrialNotObeyedError, TrialStopped
from stepsize.search.tuning import tune

__all__ = [
    "Command",
    "JournalError",
    "Plan",
    "RangeTestResult",
    "RayExecutor",
    "Search",
    "Trial",
    "TrialFailedError",
    "TrialNotObeyedError",
    "TrialRecord",
    "TrialStopped",
    "TuneResult",
    "range_test",
    "tune",
]
