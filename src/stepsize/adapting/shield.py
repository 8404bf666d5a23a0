"""Diverting the frameworks' outputs from the moment that a trial starts.

A script builds its arguments, trainer and loggers before it hands the trial to an adapter, and building them already
makes folders, repositories and runs. No framework has a hook that early, so for the length of a trial their public
constructors are wrapped. No framework is imported here.
"""

import sys
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from stepsize.adapting import hub, outputs
from stepsize.adapting.common import intercept
from stepsize.trials.trial import Trial

built_in_a_trial: weakref.WeakSet[Any] = weakref.WeakSet()
"""The transformers trainers that were therefore built without their repository and their reporting callbacks."""


def _after(trial: Trial, kind: type, method: str, divert: Callable[[Any], object]) -> None:
    def wrapper(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        divert(self)

    intercept(trial, kind, method, wrapper)


def _before(trial: Trial, kind: type, method: str, divert: Callable[[Any], object]) -> None:
    def wrapper(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        divert(self)
        return original(self, *args, **kwargs)

    intercept(trial, kind, method, wrapper)


def _training_arguments(trial: Trial, module: Any) -> None:
    def divert(args: Any) -> None:
        outputs.divert_arguments(trial, args, trial.dir)

    _after(trial, module.TrainingArguments, "__post_init__", divert)


def _trainer(trial: Trial, module: Any) -> None:
    def build(original: Any, trainer: Any, model: Any = None, args: Any = None, *more: Any, **named: Any) -> None:
        if args is not None:
            outputs.divert_arguments(trial, args, trial.dir)
        original(trainer, model, args, *more, **named)
        outputs.divert_trainer(trial, trainer, trial.dir)
        built_in_a_trial.add(trainer)

    def divert(trainer: Any) -> None:
        outputs.divert_trainer(trial, trainer, outputs.shared_folder(trial))

    intercept(trial, module.Trainer, "__init__", build)
    _before(trial, module.Trainer, "train", divert)


def _accelerate(trial: Trial, module: Any) -> None:
    def divert(accelerator: Any) -> None:
        outputs.divert_accelerator(trial, accelerator, trial.dir)

    _after(trial, module.Accelerator, "__init__", divert)
    _before(trial, module.Accelerator, "init_trackers", divert)


def _lightning(trial: Trial, pl: Any) -> None:
    kinds = [kind for kind in pl.loggers.Logger.__subclasses__() if kind is not pl.loggers.logger.DummyLogger]

    def silence(logger: Any) -> None:
        if type(logger) in kinds:  # A subclass is not built yet, and waits for its trainer.
            outputs.silence_logger(trial, pl, logger, trial.dir)

    for kind in kinds:
        _after(trial, kind, "__init__", silence)
    _after(trial, pl.Trainer, "__init__", lambda self: outputs.divert_lightning(trial, pl, self, trial.dir))


def _keras(trial: Trial, keras: Any) -> None:
    def build(original: Any, self: Any, callbacks: Any = None, *args: Any, **kwargs: Any) -> None:
        allowed = callbacks and outputs.divert_keras(trial, keras.tree.flatten(callbacks), trial.dir)
        original(self, allowed, *args, **kwargs)

    if hasattr(keras, "tree"):  # Keras 3.
        intercept(trial, keras.callbacks.CallbackList, "__init__", build)


_SHIELDS: dict[str, Callable[[Trial, Any], None]] = {
    "accelerate.accelerator": _accelerate,
    "huggingface_hub.hf_api": hub.withhold_uploads,
    "huggingface_hub.repocard": hub.withhold_cards,
    "keras": _keras,
    "lightning.pytorch": _lightning,
    "pytorch_lightning": _lightning,
    "transformers.trainer": _trainer,
    "transformers.training_args": _training_arguments,
}


class _ImportHook:
    """Shields a module that is first imported during the trial, as transformers' lazy modules often are."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _SHIELDS or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None

        def load(original: Any, module: Any) -> None:
            original(module)
            _SHIELDS[name](self._trial, module)

        intercept(self._trial, spec.loader, "exec_module", load)
        return spec


def raise_shields(trial: Trial) -> None:
    """Wrap the constructors until the trial ends."""
    for name, shield in _SHIELDS.items():
        if module := sys.modules.get(name):
            shield(trial, module)
    sys.meta_path.insert(0, hook := _ImportHook(trial))
    trial.cleanups.callback(sys.meta_path.remove, hook)
