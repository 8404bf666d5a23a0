"""The judge of a run under way, on curves whose fault is known."""

import math

import numpy as np
import pytest

import stepsize as ss
from stepsize.trials.monitor import Monitor

T = np.arange(1, 2001)
FALL = 0.4 + 2 * np.exp(-T / 80)
DECAY = ss.linear(1, warmup=200).over(2000)


def troubles(curve, schedule=DECAY, noise=0.05, **options):
    """The first trouble and its update, if there is one."""
    monitor = Monitor.for_a_run(schedule.total, schedule.warmup_steps, **options)
    losses = curve * (1 + noise * np.random.default_rng(0).standard_normal(len(curve)))
    for update, loss in enumerate(losses.tolist(), 1):
        if monitor.add(loss) and (trouble := monitor.judge(update, schedule(update - 1))):
            return update, trouble
    return None


@pytest.mark.parametrize(
    ("curve", "cause"),
    [
        (np.where(T > 1000, math.nan, FALL), "not finite"),
        (np.where(T > 1000, 1e9, FALL), "explosion"),
        (np.where(T > 1000, 1.2, FALL), "lasting rise"),
        (np.where(T > 1000, 2.4, FALL), "dead network"),
        (np.where(T > 1000, 7.0, 2.5), "lasting rise"),  # A resumed run, which is seen to fall no more.
    ],
)
def test_trouble_is_named_soon_and_dated_to_before_it_began(curve, cause):
    update, trouble = troubles(curve)
    assert trouble.cause == cause
    assert 940 <= trouble.sound_until <= 1000 < update <= 1080


def test_a_network_that_dies_before_it_has_learnt_anything():
    assert troubles(np.where((T > 5) & (T < 10), 80, 2.3), noise=0.005)[1].cause == "dead network"


@pytest.mark.parametrize(
    "curve",
    [
        FALL,
        np.where(T == 1000, math.nan, FALL),
        FALL + 3 * (T > 1000) * np.exp(-np.abs(T - 1000) / 40),  # A spike that heals.
        np.where(T < 500, 0.7 + T / 400, 1.2),  # A generator's loss.
        np.sin(T / 100) * 0.3 - 0.1,  # A policy's.
        1e-4 * (1 + (T > 1500) * 30) + 2 * np.exp(-T / 50),  # A rise that is nothing beside the fall.
    ],
)
def test_a_healthy_run_is_left_alone(curve):
    assert troubles(curve) is None


def test_a_restart_is_judged_by_the_loss_at_its_own_rate():
    schedule = ss.restarts(1, period=500).over(2000)
    curve = FALL + 0.6 * schedule(T - 1)
    assert troubles(curve, schedule) is None
    assert troubles(curve, ss.constant(1).over(2000))[1].cause == "lasting rise"


def test_what_is_known_of_the_loss_settles_a_doubtful_rise():
    rising, relapsing = np.minimum(0.5 + T / 200, 2.0), np.where(T > 1000, 1.2, FALL)
    assert troubles(rising, may_rise=False)
    assert troubles(relapsing, may_rise=True) is None


@pytest.mark.parametrize(
    ("level_then", "first_loss", "is_accepted"),
    [(0.4, 1.5, True), (0.4, 0.4, False), (None, 2.4, False)],
    ids=["harder data", "one update spoils the weights again", "untrained weights"],
)
def test_a_rise_is_put_down_to_the_data_only_if_good_weights_show_it_too(level_then, first_loss, is_accepted):
    monitor = Monitor.for_a_run(2000, 0)
    rising = enumerate(np.where(T > 1000, 1.5, FALL).tolist(), 1)
    update = next(update for update, loss in rising if monitor.add(loss) and monitor.judge(update, 1))
    monitor.go_on(update, level_then)
    for later, loss in enumerate([first_loss] + [1.5] * 200, update + 1):
        if trouble := monitor.add(loss) and monitor.judge(later, 1):
            break
    assert bool(trouble) != is_accepted


def test_a_network_that_dies_at_once_after_a_small_spike():
    assert troubles(np.where(T == 30, 6.3, np.full(2000, 2.3)), noise=0.02)[1].cause == "dead network"
