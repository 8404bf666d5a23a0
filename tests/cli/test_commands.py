"""The commands that run the user's code, as a user runs them."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

import stepsize as ss
from stepsize.search.journal.file import read

JOB = """
import math, os, sys, time

def score(peak, steps):
    return steps ** -0.3 + 0.002 * math.log2(peak / float(os.environ.get("BEST", 0.003))) ** 2

def train(trial):
    print("chatter")
    return score(trial.peak, trial.steps)

def with_settings(trial):
    return train(trial) + 0.01 * (trial.values["shift"] - 2) ** 2 + 0 * trial.values["weight_decay"]

def reporting(trial):
    for t in range(trial.steps):
        rate = trial.schedule(t)
        trial.report(1 / (1 + rate / 1e-3) + (rate / 0.1) ** 2)

def slow(trial):
    if trial.number == 3 and not os.path.exists("hurry"):
        print("waiting", flush=True)
        for _ in range(600):
            time.sleep(0.1)
    return train(trial)

def slower(trial):
    time.sleep(0.3)
    return train(trial)

def interrupted(trial):
    if trial.number == 5 and "INTERRUPT" in os.environ:
        raise KeyboardInterrupt
    return train(trial)

def resuming(trial):
    head_start = float(open("last.json").read()) if os.path.exists("last.json") else 0
    with open("last.json", "w") as file:
        file.write(str(trial.number + 1))
    return train(trial) - head_start

def edited(trial):
    if trial.number == 2:
        with open(__file__, "a") as file:
            file.write("WIDTH = 2")
    return train(trial)

def broken(trial):
    return score(trial.peak, None)

def silent(trial):
    trial.peak

def flat(trial):
    return 0 * trial.peak

if __name__ == "__main__":
    print(sys.argv)
    print(f"done: val_loss={score(float(sys.argv[1]), int(sys.argv[2]))}")
"""
PARABOLA = "print(2 ** (-0.3 * x[1]) + 0.002 * (x[0] + 8) ** 2 + 0.01 * (x[2] - math.log2(1.6e-7)) ** 2)"
STEPSIZE = [sys.executable, "-m", "stepsize"]
# These jobs take no time beyond their start, so a trial costs as much as a full run.
TUNE = ["tune", "--steps", "2000", "--budget", "12"]


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path / "job.py"


def stepsize(*arguments, code=0):
    done = subprocess.run([*STEPSIZE, *arguments], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def test_tune_prints_json_alone_and_saves_the_schedule(job):
    first = stepsize(*TUNE, "job.py:train", "--json")
    result = json.loads(first.stdout)
    assert 0.0015 < result["peak"] < 0.006
    assert str(ss.load(result["schedule_file"])) == result["schedule"]
    assert "chatter" not in first.stderr
    assert "\x1b" not in first.stderr

    [journal] = job.parent.glob(".stepsize/*.jsonl")
    assert f"--journal .stepsize/{journal.name} and a larger --budget" in first.stderr
    assert result["code"] in stepsize("report", journal, "--report", "r.html").stdout
    assert "--force" in stepsize("report", journal, "--report", "r.html", code=2).stderr


def test_other_settings_are_tuned_for_a_function_and_shown_again_from_its_journal(job):
    done = stepsize(*TUNE, "job.py:with_settings", "--also", "weight-decay=0.01", "--also", "shift=0:-4:4", "--json")
    values = json.loads(done.stdout)["values"]
    assert values.keys() == {"weight_decay", "shift"}
    assert values["shift"] in (1, 2, 3)
    shown = stepsize("report", *job.parent.glob(".stepsize/*.jsonl")).stdout
    assert f"shift: use {values['shift']} in place of 0" in shown


def test_a_command_gets_each_setting_by_its_placeholder(job):
    job.write_text("import math, sys\nx = [math.log2(float(a)) for a in sys.argv[1:]]\n" + PARABOLA)
    command = [sys.executable, "-S", "job.py", "{peak}", "{steps}", "{eps*2}"]
    options = [*TUNE, "--minimize", "--writes-nothing", "--also"]
    assert "has no {rank}" in stepsize(*options, "eps=1e-8", "--also", "rank=8", "--", *command, code=2).stderr
    assert "as in --also eps=0.01" in stepsize(*options, "eps", "--", *command, code=2).stderr
    assert "give it as 0:0:1" in stepsize(*options, "eps=0", "--", *command, code=2).stderr
    assert "NAME=VALUE" in stepsize(*options, "eps=tiny", "--", *command, code=2).stderr
    assert 5e-8 < float(stepsize(*options, "eps=1e-8", "--", *command).stdout.split()[-1]) < 5e-7


def test_a_finished_search_is_never_reused_unasked(job):
    stepsize(*TUNE, "job.py:train")
    assert "Reusing" not in stepsize(*TUNE, "job.py:train").stderr
    assert len(list(job.parent.glob(".stepsize/*.jsonl"))) == 2


def test_an_unfinished_search_of_a_job_that_now_behaves_otherwise_starts_afresh(job, monkeypatch):
    monkeypatch.setenv("INTERRUPT", "1")
    stepsize(*TUNE, "job.py:interrupted", code=130)
    monkeypatch.delenv("INTERRUPT")
    monkeypatch.setenv("BEST", "0.3")
    done = stepsize(*TUNE, "job.py:interrupted", "--json")
    assert "starts afresh" in done.stderr
    assert 0.15 < json.loads(done.stdout)["peak"] < 0.6


def test_a_command_is_tuned_in_parallel_and_its_secret_is_stored_nowhere(job):
    command = [sys.executable, "job.py", "{peak}", "{steps}", "--db", "postgres://u:hunter2@host/runs.db"]
    options = ["--metric", "val_loss", "--workers", "2", "--writes-nothing", "--report", "r.html"]
    done = stepsize(*TUNE, *options, "--", *command)
    *_, peak, steps, _, database = done.stdout.split()
    assert 0.0015 < float(peak) < 0.006
    assert (steps, database) == ("2000", "'postgres://u:***@host/runs.db'")
    assert "job.py" in job.with_name("r.html").read_text()
    assert "--db" in next(job.parent.glob(".stepsize/*.trials/*/log.txt")).read_text()
    for path in job.parent.rglob("*"):
        assert "hunter2" not in path.name + (path.read_text(errors="replace") if path.is_file() else "")


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_function_that_resumes_from_its_own_file_is_tuned_under_tee(job, workers):
    line = shlex.join([*STEPSIZE, *TUNE, "job.py:resuming", "--workers", workers, "--journal", "search.log", "--json"])
    subprocess.run(f"{line} 2>&1 > result.txt | tee log.txt", shell=True, capture_output=True, check=True)
    assert 0.0015 < json.loads(job.with_name("result.txt").read_text())["peak"] < 0.006
    assert not job.with_name("last.json").exists()


@pytest.mark.parametrize(
    "target", [["job.py:resuming"], ["--workers=2", "--", "sh", "-c", "echo 1 | tee last.json", "{schedule}", "{dir}"]]
)
def test_the_users_checkpoint_outlives_a_search_that_overwrites_it(job, target):
    job.with_name("last.json").write_text("0.5")
    assert "last.json was changed" in stepsize(*TUNE, *target, code=1).stderr
    assert job.with_name("last.json").read_text() == "0.5"
    assert not list(job.parent.glob(".stepsize/watch-*"))


def test_no_trial_that_ran_during_an_edit_is_recorded(job):
    assert "job.py was edited" in stepsize(*TUNE, "job.py:edited", "--journal", "j.jsonl", code=1).stderr
    assert list(read("j.jsonl").trials) == [0, 1]


def test_no_trial_exceeds_the_highest_peak():
    done = subprocess.run([*STEPSIZE, *TUNE, "job.py:train", "--max-peak", "1e-3", "--json"], capture_output=True)
    assert max(trial["peak"] for trial in json.loads(done.stdout)["trials"]) <= 1e-3


@pytest.mark.slow
def test_ray_starts_locally_without_an_address(private_ray):
    assert 0.0015 < json.loads(stepsize(*TUNE, "--json", "--ray", "job.py:train").stdout)["peak"] < 0.006


def test_ctrl_c_prints_the_best_so_far_and_the_same_line_goes_on(job):
    line = [*TUNE, "job.py:slow", "--time-limit", "1000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (A test runner may ignore it.)
    with subprocess.Popen([*STEPSIZE, *line, "--show-output"], preexec_fn=default, **pipes) as search:
        assert "waiting\n" in iter(search.stderr.readline, "")
        search.send_signal(signal.SIGINT)
        assert "3 trials" in search.stdout.read()
    assert search.returncode == 130
    job.with_name("hurry").touch()
    assert "Reusing 3" in stepsize(*line).stderr
    assert len(list(job.parent.glob(".stepsize/*.jsonl"))) == 1


def test_reaching_the_time_limit_is_no_interrupt():
    done = subprocess.run([*STEPSIZE, *TUNE, "job.py:slower", "--time-limit", "0.5"], capture_output=True)
    assert done.returncode in (0, 3)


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
        (["tune", "job.py:train", "--steps", "5"], "too short"),
        ([*TUNE, "--", "true", "{peak}", "{steps}"], "--writes-nothing"),
        ([*TUNE, "--", "true", "{peak}", "{epochs}", "{dir}"], "--epochs N"),
        (["tune", "--epochs", "9", "--", "true", "{peak}", "{steps}", "{dir}"], "--steps-per-epoch"),
        (["tune", "--epochs", "5", "--", "true", "{peak}", "{epochs}", "{dir}"], "--budget"),
        ([*TUNE, "--result-file", "m.json", "--workers", "2", "--", "true", "{schedule}", "{dir}"], "{dir}/m.json"),
        (["report", "job.py"], "not a stepsize journal"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    error = stepsize(*arguments, code=2).stderr
    assert message in error
    assert "Traceback" not in error


def test_a_dry_run_writes_nothing(job):
    assert json.loads(stepsize(*TUNE, "job.py:train", "--dry-run", "--json").stdout)["cost"] <= 12
    assert not job.with_name(".stepsize").exists()


def test_range_test(job):
    result = json.loads(stepsize("range-test", "job.py:reporting", "--json", "--plot", "range.svg").stdout)
    assert 1e-3 < result["suggestion"] < 1e-2 < result["divergence"] < 0.1
    assert "<svg" in job.with_name("range.svg").read_text()
