"""`stepsize tune --run`, and the files of trials that ran at full length."""

import json
import math
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import stepsize as ss
from stepsize.cli import app

SCRIPT = """
import json, math, pathlib, sys
peak, steps, out = float(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3])
(out / "model.json").write_text(json.dumps([peak, steps]))
print(steps**-0.3 + 0.002 * math.log2(peak / 3e-3) ** 2)
"""


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    command = ["--", sys.executable, "-S", "train.py", "{peak}", "{steps}", "{dir}"]
    return lambda *options: CliRunner().invoke(app, ["tune", "--steps", "1000", "--run", *options, *command])


def test_the_full_run_follows_the_search_and_never_overwrites_another(tune):
    done = tune("--out", "mine")
    peak, steps = json.loads(Path("mine/model.json").read_text())
    assert (done.exit_code, steps, f"Use peak {peak:g} " in done.stdout) == (0, 1000, True)
    again = tune("--out", "mine")
    assert (again.exit_code, "no empty folder" in again.stderr, "Trial" in again.stderr) == (2, True, False)


def test_a_trial_that_was_the_full_run_is_not_run_again(tune):
    done = tune("--budget", "8")
    peak, steps = json.loads(Path("run/model.json").read_text())
    assert (steps, 1.5e-3 < peak < 6e-3) == (1000, True)
    assert ("such a run already" in done.stderr, "Starting the full run" in done.stderr) == (True, False)


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_best_full_length_trial_keeps_its_files(sign, tmp_path, monkeypatch):
    def train(trial):
        (trial.dir / "model").write_text(repr(trial.peak))
        return sign * (trial.steps**-0.3 + 0.002 * math.log2(trial.peak / 3e-3) ** 2)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert ss.tune(train, 1000, maximize=sign < 0).kept is None
    assert not list(tmp_path.iterdir())
    result = ss.tune(train, 1000, budget=8, maximize=sign < 0)
    best = min((trial for trial in result.trials if trial.steps == 1000), key=lambda trial: sign * trial.score)
    assert [path.read_text() for path in tmp_path.rglob("model")] == [repr(best.peak)]
    assert (result.kept.trial, str(result.kept.folder) in str(result)) == (best, True)


def test_a_full_run_that_crashed_is_run_again_without_a_new_search_and_one_that_diverged_fails(tune, monkeypatch):
    ending = "if out.name == 'run':\n    print('nan')\n    sys.exit(int(__import__('os').environ['CODE']))\n"
    Path("train.py").write_text(SCRIPT + ending)
    monkeypatch.setenv("CODE", "1")
    assert "exit code 1" in tune().stderr
    monkeypatch.setenv("CODE", "0")
    again = tune("--force")
    assert (again.exit_code, "Reusing" in again.stderr, "full run diverged" in again.stderr) == (1, True, True)
