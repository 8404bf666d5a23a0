"""`log_to=`: a search as one group of runs in W&B, MLflow or TensorBoard."""

import math
import secrets
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from stepsize.extras import needs
from stepsize.schedules.arguments import unknown
from stepsize.search.result import TuneResult
from stepsize.trials.record import TrialRecord


class _Entry(NamedTuple):
    """A trial or the recommendation, with its training losses by update."""

    name: str
    settings: dict[str, Any]
    results: dict[str, float]
    curve: dict[int, float]


class _Tracker(Protocol):
    @property
    def paths(self) -> list[Path]:
        """Where in the working folder it may write."""

    def write(self, entry: _Entry) -> None: ...


class _WandB:
    def __init__(self, group: str, project: str) -> None:
        with needs("wandb"):
            import wandb
        self._wandb, self._group, self._project = wandb, group, project or None
        self.paths = [Path("wandb")]

    def write(self, entry: _Entry) -> None:
        # A run of the user's own may be open, and must stay so. The metadata would hold the command line's secrets.
        settings = self._wandb.Settings(
            reinit="create_new", run_id=secrets.token_hex(4), silent=True, console="off", x_disable_meta=True,
            x_disable_stats=True,
        )  # fmt: skip
        with self._wandb.init(
            project=self._project, group=self._group, name=entry.name, config=entry.settings, settings=settings
        ) as run:
            for update, loss in entry.curve.items():
                run.log({"train_loss": loss}, step=update)
            run.log(entry.results)


class _MLflow:
    """The search is a parent run, which holds the recommendation."""

    def __init__(self, group: str, experiment: str) -> None:
        with needs("mlflow"):
            import mlflow
        self._mlflow, self._group, self._experiment = mlflow, group, experiment or "stepsize"
        self._parent: Any = None
        store = mlflow.get_tracking_uri().removeprefix("sqlite:///").removeprefix("file://")
        self.paths = [Path("mlruns"), *(Path(store + end) for end in ("", "-journal", "-wal", "-shm"))]

    def write(self, entry: _Entry) -> None:
        client, entities, now = self._mlflow.MlflowClient(), self._mlflow.entities, int(1000 * time.time())
        if self._parent is None:
            found = client.get_experiment_by_name(self._experiment)
            experiment = found.experiment_id if found else client.create_experiment(self._experiment)
            self._parent = client.create_run(experiment, run_name=self._group).info
        run = self._parent
        if entry.name != _RECOMMENDATION:
            run = client.create_run(
                run.experiment_id, tags={"mlflow.parentRunId": run.run_id}, run_name=entry.name
            ).info
        metrics = [entities.Metric(name, value, now, 0) for name, value in entry.results.items()]
        metrics += [entities.Metric("train_loss", loss, now, update) for update, loss in entry.curve.items()]
        client.log_batch(run.run_id, metrics, [entities.Param(name, str(x)) for name, x in entry.settings.items()])
        client.set_terminated(run.run_id)


class _TensorBoard:
    def __init__(self, group: str, folder: str) -> None:
        with needs("logs"):
            from tensorboard.summary import Writer
        self._writer, self.paths = Writer, [Path(folder or "runs").expanduser().resolve() / group]
        self.paths[0].mkdir(parents=True, exist_ok=True)

    def write(self, entry: _Entry) -> None:
        writer = self._writer(str(self.paths[0] / entry.name))
        numbers = {name: value for name, value in entry.settings.items() if isinstance(value, int | float)}
        for name, value in (numbers | entry.results).items():
            writer.add_scalar(name, value, 0)
        for update, loss in entry.curve.items():
            writer.add_scalar("train_loss", loss, update)
        writer.close()


_KINDS: dict[str, Callable[[str, str], _Tracker]] = {"wandb": _WandB, "mlflow": _MLflow, "tensorboard": _TensorBoard}
_RECOMMENDATION = "recommendation"


class Trackers:
    """Writes to each tracker between trials. One that fails is left alone until the end, and then gets all the rest.

    Args:
        places: Each is a tracker's name, and after a colon its project, experiment or folder.
    """

    def __init__(self, places: str | Sequence[str]) -> None:
        group = f"stepsize-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self._trackers: dict[str, _Tracker] = {}
        for place in [places] if isinstance(places, str) else places:
            kind, _, where = place.partition(":")
            if kind.lower() not in _KINDS:
                raise unknown("tracker", kind, _KINDS)
            self._trackers[place] = _KINDS[kind.lower()](group, where)
        self._unsent: dict[str, list[_Entry]] = {place: [] for place in self._trackers}

    @property
    def paths(self) -> list[Path]:
        """Where they may write."""
        return [path.resolve() for tracker in self._trackers.values() for path in tracker.paths]

    def add(self, trial: TrialRecord) -> None:
        """Log a finished trial."""
        settings: dict[str, Any] = {"peak": trial.peak, "steps": trial.steps, "recipe": trial.recipe, **trial.values}
        settings |= {"size": trial.size} if trial.size else {}
        results = {"diverged": float(trial.diverged), "seconds": trial.seconds}
        results |= {} if trial.score is None else {"score": trial.score}
        curve = {
            (index + 1) * trial.updates // len(trial.curve): math.nan if loss is None else loss
            for index, loss in enumerate(trial.curve)
        }
        for place, unsent in self._unsent.items():
            unsent.append(_Entry(f"trial-{trial.number:03}", settings, results, curve))
            if len(unsent) == 1:
                self._send(place, "It will be tried again when the search ends")

    def finish(self, result: TuneResult) -> None:
        """Log the recommendation, and whatever is still unsent."""
        settings = {"schedule": str(result.schedule), **result.values} if result.schedule else {"reason": result.reason}
        results = {"cost": result.cost}
        if result.peak and result.interval:
            results |= {"peak": result.peak, "peak_low": result.interval[0], "peak_high": result.interval[1]}
        for place, unsent in self._unsent.items():
            unsent.append(_Entry(_RECOMMENDATION, settings, results, {}))
            self._send(place, "Its record of the search is incomplete")

    def _send(self, place: str, consequence: str) -> None:
        unsent = self._unsent[place]
        try:
            while unsent:
                self._trackers[place].write(unsent[0])
                unsent.pop(0)
        except Exception as error:
            warnings.warn(f"Logging to {place} failed ({error!s:.300}). {consequence}.", stacklevel=1)
