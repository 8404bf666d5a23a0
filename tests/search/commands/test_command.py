import math
import subprocess
import sys
import time

import psutil
import pytest

import stepsize as ss
from stepsize.trials.running import TrialCrashedError

DAEMON = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True)
open("pid.tmp", "w").write(str(child.pid)); import os; os.replace("pid.tmp", "pid")
print("loss=1")
time.sleep(float(sys.argv[1]))
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(code, *arguments, **options):
    return ss.Command(
        [sys.executable, "-c", code, *arguments, "{peak}", "{steps}"], "loss", writes_nothing=True, **options
    )


def trial(folder):
    return ss.Trial("linear(0.5, warmup=10%).over(100)", seed=7, dir=folder / "trial")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_arguments_are_filled_and_never_pass_through_a_shell(tmp_path):
    odd = '$(touch hacked); `x` * {"a": 1} ${HOME}'
    command = python("import sys; print(*sys.argv[1:], 'loss: 2', sep='\\n')", odd, "--s={seed}/{warmup}", "{schedule}")
    assert command(trial(tmp_path)) == 2
    lines = (tmp_path / "trial" / "log.txt").read_text().splitlines()
    assert lines[:5] == [odd, "--s=7/10", "linear(peak=0.5, warmup=10%).over(100)", "0.5", "100"]


def test_a_script_in_another_language_is_tuned():
    program = 'BEGIN { print "val_loss", n ^ -0.3 + 0.002 * (log(lr / 0.02) / log(2)) ^ 2 }'
    result = ss.tune(
        ss.Command(["awk", "-v", "lr={peak}", "-v", "n={steps}", program], "val_loss", writes_nothing=True),
        2000,
        budget=12,
    )
    assert 0.01 < result.peak < 0.04


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("print('loss=1'); raise SystemExit('disk on fire')", TrialCrashedError, "code 1.*disk on fire"),
        ("print('best_loss=inf, loss=None'); raise SystemExit(3)", TrialCrashedError, "code 3"),
        ("print('loss=nan'); print('loss=2'); raise SystemExit(255)", TrialCrashedError, "code 255"),
        ("raise RuntimeError('CUDA out of memory.')", ss.TrialFailedError, "out of memory"),
        ("import os; print('loss=nan'); os.kill(os.getpid(), 9)", ss.TrialFailedError, "signal 9"),
    ],
)
def test_a_crash_is_told_from_a_failure_that_is_never_evidence(tmp_path, code, kind, message):
    with pytest.raises(ss.TrialFailedError, match=f"(?s){message}") as caught:
        python(code)(trial(tmp_path))
    assert caught.type is kind


@pytest.mark.parametrize(
    ("code", "result_file"),
    [
        ("print('val_loss=nan')", None),
        ("print('Loss is nan, stopping training')", "r.json"),
        ("open('r.json', 'w').write('{\"loss\": NaN}')", "r.json"),
    ],
)
def test_a_script_that_exits_at_nan_has_diverged(tmp_path, code, result_file):
    assert math.isnan(python(f"{code}; raise SystemExit(1)", result_file=result_file)(trial(tmp_path)))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells which process wrote a line.")
def test_processes_must_agree_on_the_score(tmp_path):
    def two(first, second):
        text = f"(echo loss=9; echo loss={first}) & (echo loss=8; echo loss={second}); wait"
        return ss.Command(["sh", "-c", text, "{schedule}", "{dir}"], "loss")(trial(tmp_path))

    assert two(0.5, 0.5) == 0.5
    with pytest.raises(ss.TrialNotObeyedError, match="several values") as caught:
        two(0.5, 0.75)
    assert all(f"{value} in: loss={value}" in str(caught.value) for value in (0.5, 0.75))


def test_a_script_may_open_its_output_by_name(tmp_path):
    assert ss.Command(["sh", "-c", "echo 2 > /dev/stdout", "{schedule}", "{dir}"])(trial(tmp_path)) == 2


def test_a_secret_in_the_output_is_masked_after_the_score_is_read(tmp_path):
    command = python("import sys; print(sys.argv); print('loss=0.1234')", "--password", "1234")
    assert command(trial(tmp_path)) == 0.1234
    assert "1234" not in (tmp_path / "trial" / "log.txt").read_text() + repr(command)


@pytest.mark.parametrize(
    ("arguments", "entry"),
    [
        (["sh", "run.sh"], "run.sh"),
        (["sh", "my run"], "my run"),
        (["sh", "-c", "cd src && Rscript 'fit it.R' --lr={peak}"], "src/fit it.R"),
        (["sh", "-c", "python -m pkg.train;true"], "src/pkg/train.py"),
        ([sys.executable, "-m", "pkg"], "pkg/__main__.py"),
    ],
)
def test_a_command_is_identified_by_its_entry_files_alone(tmp_path, arguments, entry):
    script, data = tmp_path / entry, tmp_path / "data.csv"
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text("#!/bin/sh\nx = 1")
    data.write_text("1")
    command = ss.Command([*arguments, "data.csv", "{schedule}", "{dir}", "x" * 5000])
    before = command.identity()
    data.write_text("2")
    assert command.identity() == before
    script.write_text("#!/bin/sh\nx = 2")
    assert command.identity() != before


def test_a_result_file_must_be_fresh(tmp_path):
    assert python("open('r.json', 'w').write('{\"loss\": 3}')", result_file="r.json")(trial(tmp_path)) == 3
    with pytest.raises(ss.TrialNotObeyedError, match="did not write"):
        python("pass", result_file="r.json")(trial(tmp_path))


def test_no_child_outlives_its_trial_or_its_time_limit(tmp_path):
    assert python(DAEMON, "0")(trial(tmp_path)) == 1
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    with pytest.raises(ss.TrialFailedError, match="past the limit"):
        python(DAEMON, "120", timeout=2)(trial(tmp_path))
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("workers", ["1", "2"])
def test_no_child_outlives_a_killed_search(tmp_path, workers):
    arguments = [
        "tune",
        "--steps",
        "2000",
        "--writes-nothing",
        "--unwatched=.",
        "--workers",
        workers,
        "--",
        sys.executable,
        "-c",
        DAEMON,
        "120",
        "{schedule}",
    ]
    with subprocess.Popen([sys.executable, "-m", "stepsize", *arguments]) as search:
        wait_until((tmp_path / "pid").exists)
        family = psutil.Process(search.pid).children(recursive=True)
        search.kill()

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(family) >= 3
    wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["true", "{peek}", "{steps}"], "did you mean 'peak'"),
        (["true", "{steps}"], "same rate"),
        (["true", "{peak}"], "full length"),
        (["true", "{peak}", "{steps}"], "writes_nothing=True"),
        (["true", "{schedule}", "{dir}", "--push_to_hub"], "would upload"),
        (["no-such-program", "{schedule}"], "Cannot find"),
    ],
)
def test_a_command_that_cannot_be_tuned_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ss.Command(arguments)
