"""The commands that run the user's code, as a user runs them."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import stepsize as ss

JOB = """
import math, os, sys, time

def score(peak, steps):
    return steps ** -0.3 + 0.002 * math.log2(peak / 0.003) ** 2

def train(trial):
    print("chatter")
    return score(trial.peak, trial.steps)

def reporting(trial):
    for t in range(trial.steps):
        rate = trial.schedule(t)
        trial.report(1 / (1 + rate / 1e-3) + (rate / 0.1) ** 2)

def slow(trial):
    if trial.number == 11 and not os.path.exists("hurry"):
        print("waiting", flush=True)
        for _ in range(600):
            time.sleep(0.1)
    return train(trial)

def broken(trial):
    return score(trial.peak, None)

def silent(trial):
    trial.peak

def flat(trial):
    return 0 * trial.peak

if __name__ == "__main__":
    print(f"done: val_loss={score(float(sys.argv[1]), int(sys.argv[2]))}")
"""
STEPSIZE = [sys.executable, "-m", "stepsize"]
TUNE = ["tune", "--steps", "2000"]


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path / "job.py"


def stepsize(*arguments, code=0):
    done = subprocess.run([*STEPSIZE, *arguments], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def test_tune_prints_json_alone_saves_the_schedule_and_resumes(job):
    first = stepsize(*TUNE, "job.py:train", "--json")
    result = json.loads(first.stdout)
    assert 0.0015 < result["peak"] < 0.006
    assert str(ss.load(result["schedule_file"])) == result["schedule"]
    assert "chatter" in first.stderr

    again = stepsize(*TUNE, "job.py:train")
    assert result["code"] in again.stdout
    assert "chatter" not in again.stderr
    assert "\x1b" not in again.stdout + again.stderr

    [journal] = job.parent.glob(".stepsize/*.jsonl")
    assert stepsize("report", journal, "--report", "r.html").stdout == again.stdout
    assert "--force" in stepsize("report", journal, "--report", "r.html", code=2).stderr

    job.write_text(JOB.replace("0.003", "0.3"))
    assert json.loads(stepsize(*TUNE, "job.py:train", "--json").stdout)["peak"] > 0.1


def test_a_command_is_tuned_in_parallel_and_its_logs_kept(job):
    done = stepsize(
        *TUNE, "--metric", "val_loss", "--workers", "2", "--", sys.executable, "job.py", "{peak}", "{steps}"
    )
    *_, peak, steps = done.stdout.split()
    assert 0.0015 < float(peak) < 0.006
    assert steps == "2000"
    assert len(list(job.parent.glob(".stepsize/*.trials/*/log.txt"))) == done.stderr.count("Trial ")


def test_ray_starts_locally_without_an_address(private_ray):
    assert 0.0015 < json.loads(stepsize(*TUNE, "--json", "--ray", "job.py:train").stdout)["peak"] < 0.006


def test_ctrl_c_prints_the_best_so_far_and_the_same_line_goes_on(job):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (A test runner may ignore it.)
    with subprocess.Popen([*STEPSIZE, *TUNE, "job.py:slow"], preexec_fn=default, **pipes) as search:
        assert "waiting\n" in iter(search.stderr.readline, "")
        search.send_signal(signal.SIGINT)
        assert "Best peak" in search.stdout.read()
    assert search.returncode == 130
    job.with_name("hurry").touch()
    assert "Trial 10:" not in (rest := stepsize(*TUNE, "job.py:slow").stderr)
    assert "Trial 11:" in rest


def test_a_terminal_gets_a_bar_with_the_time_left():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TTY_COMPATIBLE": "1"}
    with subprocess.Popen(
        [*STEPSIZE, *TUNE, "job.py:flat"], stdout=subprocess.DEVNULL, stderr=theirs, env=environment
    ) as p:
        shown = b""
        while b"left" not in shown:
            shown += os.read(ours, 4096)
    assert b"%" in shown
    assert p.returncode == 3
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_an_exception_shows_the_users_traceback(workers):
    error = stepsize(*TUNE, "job.py:broken", "--workers", workers, code=1).stderr
    assert "in broken" in error
    assert error.splitlines()[-1].startswith("TypeError")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*TUNE, "nowhere.py:train"], "no file nowhere.py"),
        ([*TUNE, "job.py:trian"], "did you mean 'train'"),
        ([*TUNE, "job.py"], "FILE.py:FUNCTION"),
        ([*TUNE, "job.py:silent"], "returned nothing"),
        ([*TUNE, "job.py:train", "--schedule", "cosin"], "did you mean"),
        ([*TUNE, "python", "job.py", "--lr={peak}"], "Put -- before"),
        (["tune", "job.py:train"], "--steps"),
        (["tune", "job.py:train", "--steps", "5"], "Too few"),
        (["report", "job.py"], "not a stepsize journal"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    error = stepsize(*arguments, code=2).stderr
    assert message in error
    assert "Traceback" not in error


def test_a_dry_run_writes_nothing(job):
    assert json.loads(stepsize(*TUNE, "job.py:train", "--dry-run", "--json").stdout)["cost"] <= 1.5
    assert not job.with_name(".stepsize").exists()


def test_range_test(job):
    result = json.loads(stepsize("range-test", "job.py:reporting", "--json", "--plot", "range.svg").stdout)
    assert 1e-3 < result["suggestion"] < 1e-2 < result["divergence"] < 0.1
    assert "<svg" in job.with_name("range.svg").read_text()
