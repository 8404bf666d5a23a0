import math
import subprocess
import sys
import time

import psutil
import pytest

import stepsize as ss
from stepsize.search.commands.scores import read_metric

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
    return ss.Command([sys.executable, "-c", code, *arguments, "{peak}", "{steps}"], "loss", **options)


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
    result = ss.tune(ss.Command(["awk", "-v", "lr={peak}", "-v", "n={steps}", program], "val_loss"), 2000)
    assert 0.01 < result.peak < 0.04


def test_a_non_zero_exit_is_retried_and_reported_with_its_log(tmp_path):
    command = python("open('attempts', 'a').write('x'); print('loss=nan'); raise SystemExit('disk on fire')")
    with pytest.raises(ss.TrialFailedError, match=r"(?s)3 attempts.*code 1.*disk on fire"):
        ss.tune(command, 2000)
    assert (tmp_path / "attempts").read_text() == "xxx"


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
        (["no-such-program", "{schedule}"], "Cannot find"),
    ],
)
def test_a_command_that_cannot_be_tuned_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ss.Command(arguments)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.txt", "val_loss=9\nval_loss: 0.25\ntrain/val_loss=7 best_val_loss 8 val_loss_ema=6\n"),
        ("log.txt", "10%| val_loss=1\r100%| \x1b[32mVal_Loss\x1b[0m = 2.5e-1, lr=1\r\n"),
        ("log.txt", "{'val_loss': '0.25', 'epoch': 3}"),
        ("log.txt", "│   val_loss   │   0.25   │"),
        ("log.txt", "val_loss: 0.25 (best val_loss: 0.2)"),
        ("log.txt", "train loss 3 | val loss 0.25 | lr 0.1"),
        ("log.txt", "val_loss tensor(0.2500)"),
        ("r.json", '\ufeff{\n "val_loss":\t0.25,"step":5}'),
        ("r.csv", "My run\n\nepoch,Val_Loss\n1,0.5\n2,0.25\n3,\n\n"),
        ("r.csv", 'epoch;"val_loss"\r\n1;0,25\r\n'),
    ],
)
def test_the_last_value_of_the_metric_is_read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_metric(tmp_path / name, "val_loss") == 0.25


def test_unclear_output_is_explained(tmp_path):
    log = tmp_path / "log.txt"
    log.write_text('val_loss=1\n{"val_loss": null}\n0.5\n')
    assert math.isnan(read_metric(log, "val_loss"))
    assert read_metric(log, None) == 0.5
    for content, message in [("valid_loss 1", "did you mean 'valid_loss'"), ("val_loss 0,25", "ambiguous")]:
        log.write_text(content)
        with pytest.raises(ValueError, match=message):
            read_metric(log, "val_loss")
