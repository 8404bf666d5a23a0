"""Searches for a learning rate. They know nothing of any framework."""

from stepsize.search.also.setting import Setting
from stepsize.search.commands.command import Command
from stepsize.search.executors.cluster import RayExecutor
from stepsize.search.journal.file import JournalError
from stepsize.search.ranging import RangeTestResult, range_test
from stepsize.search.result import TuneResult
from stepsize.search.search import Plan, Search
from stepsize.search.tuning import tune

__all__ = [
    "Command",
    "JournalError",
    "Plan",
    "RangeTestResult",
    "RayExecutor",
    "Search",
    "Setting",
    "TuneResult",
    "range_test",
    "tune",
]
