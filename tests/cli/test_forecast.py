import json

import numpy as np
import pytest
from typer.testing import CliRunner

import stepsize as ss
from stepsize.cli import app

FOLLOWED = ("constant(0.01, warmup=50)", "linear(0.01, warmup=50).over(1000)")


def forecast(*arguments):
    return CliRunner().invoke(app, ["forecast", *map(str, arguments)])


def losses(schedule, total):
    """A loss that falls with the sum of the rates, and at once with the rate itself."""
    shares = (schedule(range(total)) / 0.01) ** 0.75
    return 2 + 10 / np.sqrt(1 + np.cumsum(shares)) + 0.1 * shares


@pytest.fixture
def logs(tmp_path):
    paths = [tmp_path / "constant.csv", tmp_path / "linear.csv"]
    for path, schedule in zip(paths, map(ss.parse, FOLLOWED), strict=True):
        rows = np.column_stack([range(1000), schedule(range(1000)), losses(schedule, 1000)])[::10]
        np.savetxt(path, rows, delimiter=",", header="step,lr,val_loss", comments="")
    return paths


def test_the_usual_schedules_are_ranked_at_the_runs_peak_and_warmup(logs):
    lines = forecast(*logs, "--steps", "2k").stdout.splitlines()
    assert lines[0].startswith("Fitted val_loss of 2 runs at peak 0.01")
    assert "wsd(peak=0.01, warmup=50" in lines[3]
    assert lines[8].endswith("constant(peak=0.01, warmup=50).over(2000)")


def test_json_and_picture(logs, tmp_path):
    result = forecast(*logs, "-s", "cosine(warmup=50).over(3000)", "--json", "--plot", tmp_path / "loss.svg")
    (place,) = json.loads(result.stdout)["ranking"]
    truth = losses(ss.parse(place["schedule"]), 3000)[-1]
    assert place["low"] < truth < place["high"]
    assert place["loss"] == place["curve"]["loss"][-1] == pytest.approx(truth, abs=0.01)
    assert "runs fitted" in (tmp_path / "loss.svg").read_text()
    assert forecast(*logs, "--plot", tmp_path / "loss.svg").exit_code == 2


def test_logs_without_a_rate_need_their_schedules(logs):
    expected = forecast(*logs).stdout
    for log in logs:
        log.write_text(log.read_text().replace("lr", "other"))
    assert "--followed" in forecast(*logs).stderr
    assert "once for each run" in forecast(*logs, "--followed", FOLLOWED[0]).stderr
    assert forecast(*logs, "--followed", FOLLOWED[0], "--followed", FOLLOWED[1]).stdout == expected


def test_no_answer_is_told_apart_from_bad_input(logs):
    for arguments, code, cause in (
        ([logs[0]], 3, "no decay"),
        ([*logs, "-s", "cosine(0.1)"], 3, "another peak"),
        ([*logs, "-s", "cosin()"], 2, "did you mean 'cosine'"),
    ):
        result = forecast(*arguments)
        assert (result.exit_code, result.stdout) == (code, "")
        assert cause in result.stderr


def test_help_has_an_example():
    assert "stepsize forecast constant.csv" in forecast("--help").stdout
