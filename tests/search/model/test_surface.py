import math

import numpy as np
import pytest

from stepsize.search.model.surface.decisions import choose, most_telling
from stepsize.search.model.surface.prior import Axis, priors
from stepsize.search.model.surface.process import Ground, Surface

BOUNDS = (-33.0, 10.0)
UNIT = priors().unit


def ground(octave=-8.0, overfitting=0):
    return Ground(1000, np.array([-1.0, 0]), np.full(2, octave), np.array([0, overfitting]), 1.0)


def surface(height, axes, count=30, base=None, length=-1.0, noise=0.05):
    """Trials scattered around the best peak, whose heights are `height(distance from that, *positions)`."""
    random, base = np.random.default_rng(0), base or ground()
    moves = random.uniform(-1, 1, (count, 1 + len(axes))) * [2, *[3] * len(axes)]
    scores = UNIT * (height(*moves.T) + noise * random.normal(size=count))
    moves[:, 0] += base.octave_at(length)
    return Surface(axes, base, np.full(count, length), moves, scores)


def test_it_agrees_with_a_textbook_process_on_what_repeats_show():
    """Of n repeats at each of two points, the difference is known to about 2·noise/n."""
    points, scores = np.repeat([[-8.0, 0], [-8, 2]], 40, axis=0), np.tile([-0.2, 0.2], 40) - np.repeat([0, 0.3], 40)
    found = Surface([Axis()], ground(), np.zeros(80), points, UNIT * np.sinh(scores))
    means, covariance = found.predict(0, points[[0, -1]])
    assert means[0] - means[1] == pytest.approx(0.3, abs=0.03)
    assert np.array([1, -1]) @ covariance @ [1, -1] == pytest.approx(2 * 0.2**2 / 40, rel=0.3)


def test_it_moves_the_setting_that_matters_and_leaves_the_idle_one():
    found = surface(lambda u, x, _: 0.3 * u**2 + 0.3 * (x - 2) ** 2, [Axis(), Axis()])
    octave, moved, idle = choose(found, BOUNDS).point
    assert (octave, moved, idle) == (pytest.approx(-8, abs=0.5), pytest.approx(2, abs=0.7), 0)


def test_noise_seldom_moves_a_setting():
    def moved(seed):
        random = np.random.default_rng(seed)
        points = random.uniform(-2, 2, (14, 4)) * [0.5, 1, 1, 1] + [-8, 0, 0, 0]
        scores = UNIT * (0.3 * (points[:, 0] + 8) ** 2 + 0.2 * random.normal(size=14))
        return choose(Surface([Axis()] * 3, ground(), np.full(14, -1.0), points, scores), BOUNDS).point[1:] != 0

    assert np.mean([moved(seed) for seed in range(15)]) < 0.15


@pytest.mark.parametrize("coupling", [0, 1])
def test_it_learns_whether_the_best_peak_goes_with_one_minus_the_momentum(coupling):
    found = surface(lambda u, x: 0.4 * (u - coupling * x) ** 2, [Axis("momentum", today=-3.3)], base=ground(-4.5))
    assert found.couplings.item() == pytest.approx(coupling, abs=0.15)


def test_weight_decay_is_carried_by_its_product_with_the_peak_and_the_updates(monkeypatch):
    """Peak × decay × updates is best at 16, two octaves above today's in a run of a quarter of the length."""
    for power in ("decay_by_peak", "decay_by_length"):
        monkeypatch.setattr(priors(), power, 1.0)
    axis = Axis("decay", today=math.log2(4 * 2**8 / 250))
    found = surface(lambda u, x: 0.3 * u**2 + 0.8 * (u + x - 2) ** 2, [axis], count=50, length=-2.0)
    assert found.predict(-2, np.array([[-8, 2], [-9, 3], [-8, 0]]))[0].argmax() == 2
    assert abs(sum(choose(found, BOUNDS).point) + 8) < 0.6


def test_what_short_runs_show_counts_for_less_where_the_full_run_overfits():
    steady, overfitting = (
        choose(surface(lambda u, x: 0.3 * u**2 + 0.15 * (x - 2) ** 2, [Axis()], base=base), BOUNDS).profiles[0]
        for base in (ground(), ground(overfitting=2))
    )
    assert overfitting.gains.max() < 0.8 * steady.gains.max()


def test_a_round_spreads_out_within_bounds_and_away_from_runs_that_diverged():
    found = surface(lambda u, x: np.where(x > 1, np.nan, 0.3 * u**2), [Axis(low=-4)])
    points = most_telling(found, -1.0, 6, (-33.0, -7.5))
    assert len(np.unique(points.round(1), axis=0)) >= 5
    assert points[:, 0].max() <= -7.5
    assert -4 <= points[:, 1].min() <= points[:, 1].max() < 1
