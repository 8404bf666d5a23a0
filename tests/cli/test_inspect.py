import json
import math

import pytest
from typer.testing import CliRunner

from stepsize.cli import app


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


@pytest.fixture
def log(tmp_path):
    """A cosine of 700 updates, left running for 1,000."""
    rows = (f"{t},{0.05 * (1 + math.cos(math.pi * t / 700))},{1 + 1 / (t + 1)}\n" for t in range(0, 1000, 10))
    (path := tmp_path / "log.csv").write_text("step,lr,loss\n" + "".join(rows))
    return path


def test_the_report_names_the_step_and_the_fix_in_plain_text(log):
    result = inspect(log)
    assert result.exit_code == 0
    assert "The cosine ended at step 700 and then climbed back" in result.stdout
    assert "Fix: Make its total the length of the run" in result.stdout
    assert result.stdout.isascii()
    assert "\x1b" not in result.stdout


def test_json(log):
    (audit,) = json.loads(inspect(log, "--json").stdout)
    assert [(finding["kind"], finding["step"]) for finding in audit["findings"]] == [("climb", 700)]
    assert audit["columns"] == {"rate": "lr", "loss": "loss", "validation": []}


def test_a_picture_is_not_overwritten_unasked(log):
    (picture := log.with_name("run.svg")).write_text("mine")
    assert (inspect(log, "--plot", picture).exit_code, picture.read_text()) == (2, "mine")
    assert inspect(log, "--plot", picture, "--force").exit_code == 0
    assert "climb" in picture.read_text()


def test_every_run_is_reported_and_names_stay_text(tmp_path):
    (log := tmp_path / "runs.csv").write_text("run,tick,eta\n\x1b[2Jx,0,1\n$\\y{$,0,2\n")
    result = inspect(log, "--step", "tick", "--rate", "eta", "--plot", tmp_path / "runs.png", "--json")
    assert [(audit["run"], audit["schedule"]) for audit in json.loads(result.stdout)] == [
        ("[2Jx", "constant(peak=1)"),
        ("$\\y{$", "constant(peak=2)"),
    ]


def test_bad_input_is_one_line_on_stderr(log):
    for arguments, cause in ([log, "--rate", "eta"], "'step', 'lr', 'loss'"), ([log.with_name("no")], "No such file"):
        result = inspect(*arguments)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert cause in result.stderr


def test_help_has_an_example():
    assert "stepsize inspect output/trainer_state.json" in inspect("--help").stdout
