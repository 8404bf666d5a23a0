import math
import signal
import sys

import pytest

import stepsize as ss
from tests.jobs import octaves_off, tried, valley


def test_ctrl_c_gives_the_best_so_far():
    def train(trial):
        if trial.steps > 500:
            raise KeyboardInterrupt
        return valley()(trial)

    with pytest.warns(UserWarning, match="ended early"):
        result = ss.tune(train, 2000)
    assert result.interrupted
    assert result.interval[0] < 3e-3 < result.interval[1]


@pytest.mark.filterwarnings("ignore:The search")
def test_a_trial_that_catches_ctrl_c_is_not_recorded():
    def train(trial):
        try:
            if trial.number == 5:
                signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            return -1.0
        return valley()(trial)

    handler, result = signal.getsignal(signal.SIGINT), ss.tune(train, 2000)
    assert (result.interrupted, len(result.trials)) == (True, 5)
    assert signal.getsignal(signal.SIGINT) is handler


def test_running_out_of_memory_is_retried_and_never_evidence():
    attempts = []

    def flaky(trial):
        attempts.append(trial.number)
        assert not list(trial.dir.iterdir())
        (trial.dir / "checkpoint").touch()
        if trial.number == 4 and attempts.count(4) < 3:
            raise RuntimeError("CUDA out of memory")
        return valley()(trial)

    assert tried(ss.tune(flaky, 2000)) == tried(ss.tune(valley(), 2000))
    attempts.clear()
    with pytest.raises(ss.TrialFailedError, match=r"2 attempts.*out of memory"):
        ss.tune(flaky, 2000, retries=1)


@pytest.mark.parametrize("message", ["Input contains NaN", "all elements of input should be between 0 and 1"])
def test_an_error_that_the_peak_causes_is_divergence(message):
    def train(trial):
        if trial.peak > 0.05:
            raise RuntimeError(message)
        return valley()(trial)

    result = ss.tune(train, 2000)
    assert {trial.diverged for trial in result.trials if trial.peak > 0.05} == {True}
    assert octaves_off(result, 3e-3) < 1.5


def test_the_attempts_and_the_control_behind_such_an_error_are_paid_for():
    started = []

    def train(trial):
        started.append(trial.steps)
        if trial.peak * trial.steps > 2:
            raise RuntimeError("probability tensor is invalid")
        return valley()(trial)

    result = ss.tune(train, 2000)
    assert result.updates == sum(started)


def test_an_error_that_goes_away_is_not():
    errors = [ValueError("the server hiccupped")]

    def train(trial):
        if trial.number == 3 and errors:
            raise errors.pop()
        return valley()(trial)

    assert tried(ss.tune(train, 2000)) == tried(ss.tune(valley(), 2000))


@pytest.mark.parametrize(
    ("error", "when"),
    [
        (ValueError, lambda trial: True),
        (IndexError, lambda trial: trial.steps > 250),
        (RuntimeError, lambda trial: trial.number >= 3),
        (KeyError, lambda trial: trial.peak > 0.05),
        (OverflowError, lambda trial: trial.peak > 0),
    ],
)
def test_a_bug_is_raised(error, when):
    def train(trial):
        if when(trial):
            raise error("mine")
        return valley()(trial)

    with pytest.raises(error, match="mine"):
        ss.tune(train, 2000)


def reporting(count):
    def train(trial):
        for _ in range(count(trial.steps)):
            trial.report(1.0)
        return math.log(trial.peak)

    return train


@pytest.mark.parametrize(
    ("train", "error", "message"),
    [
        (lambda trial: 1.0, ss.TrialNotObeyedError, "never read"),
        (reporting(lambda steps: steps // 2), ss.TrialNotObeyedError, r"\d+ losses were reported in a trial of"),
        (reporting(lambda steps: 10**9), ss.TrialNotObeyedError, r"More than \d+ losses"),
        (lambda trial: sys.exit(), ss.TrialNotObeyedError, "sys.exit"),
        (lambda trial: None, TypeError, "returned nothing"),
        (lambda trial: (1, 2), TypeError, "one number"),
    ],
)
def test_a_trial_that_was_not_obeyed_stops_the_search(train, error, message):
    with pytest.raises(error, match=message):
        ss.tune(train, 2000)
