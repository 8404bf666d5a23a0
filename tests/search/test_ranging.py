import numpy as np
import pytest

import stepsize as ss
from tests.jobs import least_squares


def curve(loss):
    def train(trial):
        noise = np.random.default_rng(trial.seed)
        for t in range(trial.steps):
            trial.report(loss(trial.schedule(t), noise))

    return train


def test_it_finds_the_stability_limit_of_a_quadratic():
    result = ss.range_test(least_squares, end=1000)
    lower, upper = result.bounds
    assert 2 < result.divergence < 8
    assert result.suggestion <= upper < result.divergence
    assert 3 <= upper / lower <= 10
    assert result.updates < 90
    assert result.cyclical(10)([0, 10]).tolist() == [lower, upper]
    assert result.one_cycle().over(100)([0, 30]).tolist() == [lower, upper]
    assert result.schedule.peak == result.suggestion


@pytest.mark.filterwarnings("ignore:The range test")
def test_the_sweep_is_even():
    assert ss.range_test(least_squares, 5, start=1e-4, end=1).rates == pytest.approx([1e-4, 1e-3, 1e-2, 0.1, 1])
    assert ss.range_test(least_squares, 4, start=0.1, end=1, mode="linear").rates == pytest.approx([0.1, 0.4, 0.7, 1])


@pytest.mark.parametrize(("scale", "shift"), [(1, -100), (1e-5, 0), (50, 7)])
def test_an_offset_or_scale_changes_nothing(scale, shift):
    def loss(rate, noise):
        return 1 / (1 + rate / 1e-3) + (rate / 0.1) ** 2 + 0.02 * noise.normal()

    plain, moved = ss.range_test(curve(loss)), ss.range_test(curve(lambda *given: scale * loss(*given) + shift))
    assert (moved.suggestion, moved.bounds, moved.updates) == (plain.suggestion, plain.bounds, plain.updates)
    assert 1e-3 < plain.suggestion < 1e-2


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda rate, noise: 1.0, "never fell"),
        (lambda rate, noise: noise.normal(), "never fell"),
        (lambda rate, noise: rate + 0.01 * noise.normal(), "never fell"),
        (lambda rate, noise: -rate, "still falling"),
        (lambda rate, noise: np.nan, "not finite"),
    ],
)
def test_it_declines_when_the_curve_shows_nothing(loss, reason, seed):
    with pytest.warns(UserWarning, match=reason):
        result = ss.range_test(curve(loss), seed=seed)
    assert result.suggestion is result.bounds is None
    with pytest.raises(ValueError, match=reason):
        result.one_cycle()


def test_a_long_run_on_little_data_gets_a_lower_peak():
    sweep = curve(lambda rate, noise: 1 / (1 + rate / 1e-3) + (rate / 0.1) ** 2)
    once, often = (ss.range_test(sweep, run_steps=5000, steps_per_epoch=epoch) for epoch in (5000, 40))
    assert often.suggestion < once.suggestion / 3
    assert once.schedule.total == 5000


def test_an_error_that_the_rate_causes_ends_the_sweep_and_a_bug_is_raised():
    def failing(when):
        def train(trial):
            for t in range(trial.steps):
                if when(t, rate := trial.schedule(t)):
                    raise ValueError("Expected parameter scale to satisfy its constraint")
                trial.report(1 / (1 + rate / 1e-3))

        return train

    assert ss.range_test(failing(lambda t, rate: rate > 0.5)).divergence == pytest.approx(0.5, rel=0.2)
    with pytest.raises(ValueError, match="constraint"):
        ss.range_test(failing(lambda t, rate: t == 80))


def test_it_needs_reports():
    with pytest.raises(ss.TrialNotObeyedError, match="reported no loss"):
        ss.range_test(lambda trial: trial.peak)


def test_report_and_plot(tmp_path):
    result = ss.range_test(least_squares)
    result.save(tmp_path / "range.html")
    assert f"peak of {result.suggestion:g}" in (tmp_path / "range.html").read_text()
    assert result.plot().lines[0].get_xdata().tolist() == list(result.rates)
