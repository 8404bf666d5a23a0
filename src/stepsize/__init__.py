"""Find the learning rate and schedule for a training job, and apply them exactly in any framework."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_MODULES = ("accelerate", "keras", "lightning", "optax", "runs", "schedules", "search", "torch", "transformers")
# Each lists its names in __all__.
_HOMES = (
    "stepsize.schedules",
    "stepsize.schedules.files",
    "stepsize.trials",
    "stepsize.search",
    "stepsize.search.past",
)

if TYPE_CHECKING:
    from stepsize import accelerate as accelerate
    from stepsize import keras as keras
    from stepsize import lightning as lightning
    from stepsize import optax as optax
    from stepsize import runs as runs
    from stepsize import torch as torch
    from stepsize import transformers as transformers
    from stepsize.schedules import *  # noqa: F403
    from stepsize.schedules.files import *  # noqa: F403
    from stepsize.search import *  # noqa: F403
    from stepsize.search.past import *  # noqa: F403
    from stepsize.trials import *  # noqa: F403
else:  # Everything is loaded on first use.

    def _names():
        return [name for home in _HOMES for name in import_module(home).__all__]

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"stepsize.{name}")
        if name == "__all__":
            return _names()
        for home in () if name.startswith("_") else map(import_module, _HOMES):
            if name in home.__all__:
                return globals().setdefault(name, getattr(home, name))
        raise AttributeError(f"module 'stepsize' has no attribute {name!r}")

    def __dir__():
        return sorted([*_MODULES, *_names(), "__version__"])
