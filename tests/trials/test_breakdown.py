import math

import numpy as np
import pytest

from stepsize.trials.breakdown import is_lost, relapse


@pytest.mark.parametrize(
    ("losses", "lost"),
    [
        ([2, 1, math.nan, math.inf, math.nan], True),
        ([2, 1, math.nan, 1, math.nan], False),
        ([2, 1, 3e3, 1e4, 1e6], True),
        ([2, 1, 1e9, 1, 1e9], False),
        ([5e4, 4e4, 9e4, 9e4, 9e4], False),
        ([0.69, 0.7, 0.74, 0.9, 3], False),
        ([1e-6, 1e-3, 0.5, 8, 40], False),
        ([0, -10, -2e3, -4e3, -9e3], False),
        ([0, -10, -1e7, -1e9, -1e12], True),
    ],
)
def test_a_run_is_lost_only_beyond_repair(losses, lost):
    assert is_lost(losses) is lost


def test_an_explosion_in_warm_up_may_heal_but_nan_does_not():
    assert not is_lost([2, 1e5, 1e5, 1e5], warmup=10)
    assert is_lost([2, math.nan, math.nan, math.nan], warmup=10)


def test_a_relapse_starts_where_the_loss_leaves_its_best_for_good():
    falling = 1 + np.exp(-np.arange(200) / 20) + 0.01 * np.random.default_rng(0).normal(size=200)
    healed, lasting = falling.copy(), falling.copy()
    healed[120:130] += 2
    lasting[120:] += 0.8
    assert (relapse(falling), relapse(healed), relapse(lasting)) == (None, None, 120)
    assert relapse(lasting, least_rise=1) is relapse(lasting + 100, least_share=0.25) is None
