"""Leading each framework's files into a trial's folder, and switching off its reports.

The objects are changed in place, so that the user's own references to them lead there too, and are put back when
the trial ends. No framework is imported here.
"""

import gc
import sys
from pathlib import Path
from typing import Any

from stepsize.adapting.common import override
from stepsize.trials import processes
from stepsize.trials.trial import Trial, TrialNotObeyedError

_TRACKERS = (
    *("transformers.integrations", "aim", "clearml", "comet_ml", "dvclive", "litmodels", "mlflow", "neptune"),
    *("neptune_tensorflow_keras", "swanlab", "trackio", "wandb"),
)
_KERAS_PATHS = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}
_KERAS_LEFT_OUT = {"BackupAndRestore", "OrbaxCheckpoint", "RemoteMonitor", "TensorBoard"}


def shared_folder(trial: Trial) -> Path:
    """Return the first process's folder for a trial, having checked that every process runs that trial."""
    trials, folders = zip(*processes.gather((repr(trial), str(trial.dir))), strict=True)
    if len(distinct := sorted(set(trials))) > 1:
        raise TrialNotObeyedError(
            f"The processes of this run were given different trials, {distinct[0]} and {distinct[1]}. Give the "
            "search the same arguments in each."
        )
    return Path(folders[0])


def divert_arguments(trial: Trial, args: Any, folder: Path) -> None:
    """Divert transformers' `TrainingArguments`, and those that TRL may have copied them from."""
    same = [args]
    if not _lies_in(own := args.output_dir, folder):
        kinds = type(args).__mro__[:-1]
        same += [
            item for item in gc.get_referrers(*kinds) if type(item) in kinds and vars(item).get("output_dir") == own
        ]
        own = str(folder / Path(own).resolve().relative_to(trial.dir.resolve()) if _lies_in(own, trial.dir) else folder)
    for item in same:
        values = {"output_dir": own, "logging_dir": own, "report_to": []}
        values |= {"push_to_hub": False, "log_completions_hub_repo": None}
        override(trial.cleanups, item, **{name: value for name, value in values.items() if hasattr(item, name)})


def divert_trainer(trial: Trial, trainer: Any, folder: Path) -> None:
    """Divert transformers' `Trainer`."""
    divert_arguments(trial, trainer.args, folder)
    override(trial.cleanups, trainer, hub_model_id=None)
    override(trial.cleanups, trainer.callback_handler, callbacks=_without_trackers(trainer.callback_handler.callbacks))


def divert_accelerator(trial: Trial, accelerator: Any, folder: Path) -> None:
    """Divert Accelerate's project folders and trackers."""
    project = accelerator.project_configuration
    places = {name: str(folder) for name in ("project_dir", "logging_dir") if not _lies_in(vars(project)[name], folder)}
    override(trial.cleanups, project, iteration=project.iteration, **places)
    override(trial.cleanups, accelerator, log_with=[], trackers=[])


def divert_lightning(trial: Trial, pl: Any, trainer: Any, folder: Path) -> None:
    """Divert a `Trainer` of the package `pl`, with its loggers, profiler and checkpoint callbacks."""
    if processes.command_line:  # Lightning starts its other processes from `sys.argv`, and they must search too.
        override(trial.cleanups, sys, argv=processes.command_line)
    if not _lies_in(trainer.default_root_dir, folder):
        override(trial.cleanups, trainer, _default_root_dir=str(folder))
    override(trial.cleanups, trainer, callbacks=_without_trackers(trainer.callbacks))
    if not _lies_in(trainer.profiler.dirpath, folder):
        override(trial.cleanups, trainer.profiler, dirpath=str(folder))
    for logger in trainer.loggers:
        silence_logger(trial, pl, logger, folder)
    for number, saver in enumerate(trainer.checkpoint_callbacks):
        if not _lies_in(getattr(saver, "dirpath", None), folder):
            # It forgets the files that it has saved, or it would rotate them away.
            fresh = dict.fromkeys(("best_model_path", "kth_best_model_path", "last_model_path"), "")
            state: dict[str, Any] = {
                "best_k_models": {},
                "best_model_score": None,
                "dirpath": str(folder / f"checkpoints-{number}"),
            }
            private = {"_last_checkpoint_saved": "", "_last_global_step_saved": 0}
            override(trial.cleanups, saver, __dict__=vars(saver) | fresh | state | private)


def silence_logger(trial: Trial, pl: Any, logger: Any, folder: Path) -> None:
    """Turn a Lightning logger into one that does nothing, so that code which logs still runs."""
    if type(logger) in (pl.loggers.CSVLogger, pl.loggers.TensorBoardLogger) and _lies_in(logger.save_dir, folder):
        return
    dummy = pl.loggers.logger.DummyLogger
    places = dict.fromkeys(("save_dir", "root_dir", "log_dir"), str(folder))
    silent = type("SilentLogger", (dummy,), {**places, "__reduce__": lambda _: (dummy, ())})
    override(trial.cleanups, logger, __class__=silent, __dict__=vars(dummy()))


def divert_keras(trial: Trial, callbacks: list[Any], folder: Path) -> list[Any]:
    """Divert Keras's callbacks, and return those that may run."""
    allowed = []
    for number, callback in enumerate(_without_trackers(callbacks)):
        kinds = {kind.__name__ for kind in type(callback).__mro__ if kind.__module__.startswith("keras.")}
        for name in map(_KERAS_PATHS.__getitem__, kinds & _KERAS_PATHS.keys()):
            if not _lies_in(path := getattr(callback, name), folder):
                override(
                    trial.cleanups,
                    callback,
                    __dict__=vars(callback) | {name: str(folder / f"{number}-{Path(path).name}")},
                )
        if not kinds & _KERAS_LEFT_OUT:
            allowed.append(callback)
    return allowed


def _without_trackers(callbacks: list[Any]) -> list[Any]:
    prefixes = tuple(f"{package}." for package in _TRACKERS)
    return [
        item for item in callbacks if not any(f"{kind.__module__}.".startswith(prefixes) for kind in type(item).__mro__)
    ]


def _lies_in(path: str | Path | None, folder: Path) -> bool:
    return path is not None and Path(path).resolve().is_relative_to(folder.resolve())
