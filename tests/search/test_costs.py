import math
import time

import pytest

import stepsize as ss
from tests.jobs import learning, octaves_off, tried

STEPS = 2000


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])
    return now


def timed(clock, run, start_up, first=0.0):
    """A job whose full run takes `run` seconds, `start_up` of them before its first update."""

    def train(trial):
        clock[0] += start_up + (run - start_up) * trial.steps / STEPS + first * (trial.number == 0)
        return 2.3 - 2 * learning()(trial)

    return train


@pytest.mark.parametrize("start_up", [3, 10, 15])
def test_the_budget_holds_in_time(clock, start_up):
    result = ss.tune(timed(clock, 100, start_up), STEPS)
    assert 120 < clock[0] <= 155
    assert (result.cost, result.seconds) == pytest.approx((clock[0] / 100, clock[0]))
    assert result.updates < (1.5 - len(result.trials) * start_up / 200) * STEPS
    assert octaves_off(result, 3e-3) < 2.5


def test_a_start_up_that_hides_the_updates_still_leaves_three_long_trials(clock):
    lengths = [trial.steps for trial in ss.tune(timed(clock, 100, 10), STEPS).trials]
    assert lengths.count(max(lengths)) >= 3


def test_a_job_that_starts_at_once_is_planned_by_updates_alone(clock):
    untimed = tried(ss.tune(timed(clock, 0, 0), STEPS))
    assert tried(ss.tune(timed(clock, 100, 0.5, first=20), STEPS)) == untimed
    assert tried(ss.tune(timed(clock, 0.1, 0.02), STEPS)) == untimed


def test_processes_that_search_in_step_ignore_their_own_clocks(clock, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert tried(ss.tune(timed(clock, 100, 10), STEPS)) == tried(ss.tune(timed(clock, 100, 3), STEPS))


@pytest.mark.filterwarnings("ignore:The search is inconclusive")
def test_a_start_too_slow_for_the_budget_is_named(clock):
    result = ss.tune(timed(clock, 1000, 400), STEPS)
    assert len(result.trials) <= 5
    assert "Starting and scoring take about" in str(result)
    assert "budget=" in str(result)


def test_a_job_of_seconds_that_is_all_start_up_still_gets_its_answer_and_its_true_cost(clock):
    result = ss.tune(timed(clock, 1, 0.9), STEPS)
    assert octaves_off(result, 3e-3) < 1.5
    assert result.cost == pytest.approx(clock[0], rel=0.2)


def test_a_search_that_the_time_limit_cuts_off_says_so(clock):
    def train(trial):
        clock[0] += 100 * (trial.number == 5)
        return 2.3 - 2 * learning()(trial)

    with pytest.warns(UserWarning, match="The search"):
        result = ss.tune(train, STEPS, time_limit=50)
    assert (result.interrupted, result.cancelled) == (True, False)


def test_a_time_limit_shortens_the_trials_and_is_no_interruption(clock):
    result = ss.tune(timed(clock, STEPS, 0), STEPS, budget=30, time_limit=1200)
    assert 900 < clock[0] <= 1200
    assert not result.interrupted
    assert math.isclose(math.log2(result.peak), math.log2(3e-3), abs_tol=1.5)


def test_the_time_left_is_told_although_start_up_hides_the_updates(clock, capsys):
    ss.tune(timed(clock, 100, 13), STEPS, progress=True)
    first, _, third, *_ = capsys.readouterr().err.splitlines()
    assert "estimating" in first
    assert "about" in third


@pytest.mark.parametrize(("run", "start_up"), [(100, 0), (100, 10), (2, 1)])
def test_the_time_left_is_about_right_from_the_third_trial_on(clock, run, start_up):
    train, forecasts = timed(clock, run, start_up, first=20), []
    with ss.Search(STEPS) as search:
        while trials := search.ask():
            for trial in trials:
                started = clock[0]
                search.tell(trial, train(trial), clock[0] - started)
                spent, total, pace, is_known, _, unplanned = search.outlook()
                forecasts.append((clock[0], (total - spent + unplanned) * pace) if is_known else None)
        assert ("updates alone" in str(search.result())) == (run == 2)
    assert forecasts[:2] == [None, None]
    for then, left in forecasts[2:5]:
        assert 0.7 < left / (clock[0] - then) < 1.7  # Updates that start-up hides are taken to be slow.
