"""What a search shows of itself: trackers, a callback, and the job's output."""

import logging
import math
import os
import sys
from pathlib import Path

import mlflow
import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from typer.testing import CliRunner

import stepsize as ss
from stepsize.cli import app
from stepsize.runs.logs.files import read_tables

SCRIPT = "import math, sys; print(int(sys.argv[2]) ** -0.3 + 0.002 * math.log2(float(sys.argv[1]) / 3e-3) ** 2)"


def train(trial):
    score = trial.steps**-0.3 + 0.002 * math.log2(trial.peak / 3e-3) ** 2
    for step in range(trial.steps):
        trial.report(score + 1 / (1 + step))
    return score


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    yield
    wandb.teardown()


def test_the_callback_gets_every_trial():
    seen = []
    result = ss.tune(train, 100, on_trial=seen.append)
    assert tuple(seen) == result.trials


@pytest.mark.parametrize("store", ["mlflow.db", "mlruns"])
def test_mlflow_gets_a_parent_with_a_child_for_each_trial_and_its_store_reads_back(store, tmp_path, monkeypatch):
    if store == "mlruns":
        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / store).as_uri())
    result, client = ss.tune(train, 100, log_to="mlflow:rates"), mlflow.MlflowClient()
    runs = {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("rates").experiment_id])
    }
    last = result.trials[-1]
    child = runs[name := f"trial-{last.number:03}"].data
    assert (len(runs), child.metrics["score"], child.params["peak"]) == (
        len(result.trials) + 1,
        last.score,
        str(last.peak),
    )
    assert client.get_run(child.tags["mlflow.parentRunId"]).data.metrics["peak"] == result.peak
    assert ss.runs.read(store, run=name).loss.values.tolist() == list(last.curve)


def test_wandb_gets_a_group_beside_the_users_run_and_its_folder_reads_back():
    with wandb.init(
        settings=wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
    ) as own:
        result = ss.tune(train, 100, 0.7, log_to="wandb:rates")
        assert wandb.run is own
        for step in range(50):
            own.log({"global_step": 10 * step, "train": {"loss": 1 / (1 + step) if step != 7 else math.nan}, "lr": 0.5})
    run = ss.runs.read(Path(own.dir).parent)
    assert (run.steps[-1], run.loss.values[4], math.isnan(run.loss.values[7])) == (490, 0.2, True)
    tables = read_tables(Path("wandb"), ()).values()
    scores = {table.columns["score"].iloc[-1] for table in tables if "score" in table.columns}
    assert scores == {trial.score for trial in result.trials}
    assert [table.columns["peak"].iloc[-1] for table in tables if "peak" in table.columns] == [result.peak]


def test_trackers_in_the_working_folder_do_not_trip_the_watch_on_a_command():
    mlflow.MlflowClient().create_experiment("stepsize")
    trackers = ["--log-to", "tensorboard", "--log-to", "mlflow", "--writes-nothing", "--show-output"]
    command = ["--", sys.executable, "-S", "-c", SCRIPT, "{peak}", "{steps}"]
    done = CliRunner().invoke(app, ["tune", "--steps", "1000", *trackers, *command])
    assert done.exit_code == 0, done.output
    (folder,) = Path("runs").glob("*/trial-000")
    score = make_ndarray(EventAccumulator(str(folder)).Reload().Tensors("score")[0].tensor_proto)
    printed = next(line for line in done.stderr.splitlines() if line[:1].isdigit())
    assert score == pytest.approx(float(printed))


def test_a_tracker_that_fails_costs_no_trial_and_gets_all_once_it_is_back(tmp_path):
    def block(trial):
        (group,) = Path("runs").iterdir()
        if trial.number in (0, 3):
            (group / "trial-001").touch() if trial.number == 0 else (group / "trial-001").unlink()

    with pytest.warns(UserWarning, match="tried again") as caught:
        result = ss.tune(train, 100, log_to="tensorboard", on_trial=block)
    assert (len(caught), result.peak) == (1, ss.tune(train, 100).peak)
    assert len(list(Path("runs").glob("*/*/*tfevents*"))) == len(result.trials) + 1


def test_an_unknown_tracker_is_refused_before_any_trial():
    with pytest.raises(ValueError, match="did you mean 'wandb'"):
        ss.tune(pytest.fail, 100, log_to="wand")


def test_the_jobs_output_goes_to_its_log_and_a_logger_made_in_a_trial_outlives_it(capfd):
    logger = logging.Logger("job")

    def noisy(trial):
        logger.handlers = logger.handlers or [logging.StreamHandler()]
        print("from python")
        os.write(2, b"from C\n")
        logger.warning("from a logger")
        return train(trial)

    ss.tune(noisy, 100, progress=True, journal="search.jsonl")
    logger.warning("afterwards")
    shown = "".join(capfd.readouterr())
    assert ("from" in shown, "Trial 2" in shown, "afterwards" in shown) == (False, True, True)
    assert Path("search.jsonl.trials/002/log.txt").read_text() == "from python\nfrom C\nfrom a logger\n"
    ss.tune(noisy, 100, progress=True, show_output=True)
    assert "from python" in capfd.readouterr().out


def test_an_error_comes_with_the_end_of_the_output():
    def broken(trial):
        print("loading shard 3")
        raise KeyError("shard")

    with pytest.raises(KeyError, match="loading shard 3"):
        ss.tune(broken, 100, progress=True)
