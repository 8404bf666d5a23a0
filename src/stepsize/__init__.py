"""Find the learning rate and schedule for a training job, and apply them exactly in any framework."""

import importlib
from typing import TYPE_CHECKING, Any

from stepsize.schedules import *  # noqa: F403

if TYPE_CHECKING:
    from stepsize import accelerate as accelerate
    from stepsize import keras as keras
    from stepsize import lightning as lightning
    from stepsize import optax as optax
    from stepsize import runs as runs
    from stepsize import torch as torch
    from stepsize import transformers as transformers
    from stepsize.schedules.files import dumps as dumps
    from stepsize.schedules.files import load as load
    from stepsize.schedules.files import loads as loads
    from stepsize.schedules.files import save as save
    from stepsize.search import *  # noqa: F403

__version__ = "0.1.0"

_MODULES = ("accelerate", "keras", "lightning", "optax", "runs", "search", "torch", "transformers")
_SEARCH_NAMES = (
    "Command JournalError Plan RangeTestResult RayExecutor Search Trial TrialFailedError TrialNotObeyedError "
    "TrialRecord TrialStopped TuneResult range_test tune"
)
_HOMES = {
    **dict.fromkeys(("dumps", "load", "loads", "save"), "schedules.files"),
    **dict.fromkeys(_SEARCH_NAMES.split(), "search"),
}

if not TYPE_CHECKING:  # Type checkers keep reporting misspelt names.

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"stepsize.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"stepsize.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'stepsize' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*globals(), *_MODULES, *_HOMES])
