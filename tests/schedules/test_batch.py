import numpy as np
import pytest

import stepsize as ss

SCHEDULES = [
    "constant(0.1, warmup=40, warmup_from=0.01)",
    "step(0.1, every=100, floor=1e-3)",
    "step(0.1, every=30, gamma=0.9)",
    "multistep(0.1, [200, 50%, 7ep])",
    "exponential(0.1, k=0.01)",
    "exponential(0.1, gamma=0.99)",
    "exponential(0.1, final=1e-3)",
    "inverse_time(0.1, k=0.01, warmup=640 samples)",
    "cosine(0.1, warmup=12800 tokens, floor=0.01)",
    "restarts(0.1, period=1ep, period_mult=2)",
    "inverse_sqrt(0.1, warmup=80)",
    "noam(512, warmup=80)",
    "cyclical(0.1, half_cycle=40, mode=exp_range, gamma=0.999)",
    "one_cycle(0.1, warmup=200, annihilate=80)",
    "wsd(0.1, warmup=5%, cooldown=120)",
    "piecewise({0: 0, 40: 0.1, 2ep: 0.05, 100%: 0})",
    "chain([constant(0.1, warmup=8), linear(0.1).over(600)], lengths=[200])",
    "repeat(linear(0.1, warmup=20), period=200)",
    "clamp(linear(0.1, warmup=40), low=0.02)",
    "linear(0.1) * step(1, every=200, gamma=0.5)",
    "extended(cosine(0.1, warmup=40).over(600), at=200)",
    "shrunk(cosine(0.1, warmup=40).over(1600))",
]


@pytest.mark.parametrize("text", SCHEDULES)
@pytest.mark.parametrize("to", [8, 64])
def test_each_sample_meets_the_scaled_rate(text, to):
    before = ss.parse(text).over(800, steps_per_epoch=100, samples_per_step=32, tokens_per_step=320)
    after = ss.rescale(before, to=to, optimizer="sgd", warmup=0)
    samples = np.arange(0, 820 * 32, 64)
    assert after.total * to == 800 * 32
    np.testing.assert_allclose(after(samples // to), before(samples // 32) * to / 32, rtol=1e-9, atol=1e-15)
    assert ss.parse(str(after)) == after


def test_adam_scales_by_the_square_root():
    after = ss.rescale(ss.cosine(1e-3, warmup=400, floor=1e-4).over(8000), 64, to=1024, optimizer="AdamW")
    assert after == ss.cosine(4e-3, warmup=25, floor=4e-4).over(500, samples_per_step=1024)


def test_a_period_that_does_not_divide_does_not_drift():
    after = ss.rescale(ss.restarts(1, period=10).over(1000), 32, to=128, optimizer="sgd", warmup=0)
    assert after.cycle_ends == [int(2.5 * n + 0.5) for n in range(1, 101)]


def test_epochs_keep_their_samples_when_the_batch_does_not_divide_them():
    before = ss.multistep(1, ["30ep", "60ep"]).over(epochs=90, steps_per_epoch=10)
    after = ss.rescale(before, 32, to=128, optimizer="sgd", warmup=0)
    assert after.total == 225
    assert after([74, 75, 150]) == pytest.approx([4, 0.4, 0.04])


def test_lengths_that_are_still_open_stay_open():
    after = ss.rescale("cosine(0.1, warmup=2ep)", 32, to=64, optimizer="sgd")
    assert after.over(epochs=10, steps_per_epoch=50)([50, 100, 300]) == pytest.approx([0.1, 0.2, 0.1])


def test_a_higher_rate_is_reached_by_a_warmup_from_the_old_one():
    after = ss.rescale(ss.cosine(0.1).over(8000), 32, to=256, optimizer="sgd")
    assert after([0, 25, 50, 525]) == pytest.approx([0.1, 0.45, 0.8, 0.4])


def test_an_added_warmup_moves_no_cut_and_needs_no_total():
    after = ss.rescale(ss.step(0.1, every=4000), 32, to=128, optimizer="sgd")
    assert after([0, 200, 999, 1000]) == pytest.approx([0.1, 0.4, 0.4, 0.04])


def test_no_warmup_is_added_where_none_is_needed():
    assert ss.rescale(ss.cosine(0.1).over(100), 64, to=32, optimizer="sgd")(0) == 0.05
    assert ss.rescale(ss.cosine(0.1, warmup=8).over(1000), 32, to=64, optimizer="sgd").warmup_steps == 4
    assert ss.rescale(ss.cyclical(0.1, half_cycle=20).over(1000), 32, to=64, optimizer="sgd")(10) == 0.2


def test_the_warmup_of_adam_counts_gradients_not_samples():
    assert ss.rescale(ss.adam_warmup(ss.cosine(1), 0.99).over(4000), 32, to=128, optimizer="adam")(200) == 2


@pytest.mark.parametrize(("optimizer", "power"), [("sgd", 1), ("adam", 0.5)])
@pytest.mark.parametrize("to", [8, 500, 10**6])
def test_the_noise_scale_limits_the_rule(optimizer, power, to):
    def best_rate(batch):  # Equation 2.6 of McCandlish et al., up to a factor.
        return 1 / (1 + 500 / batch)

    after = ss.rescale(ss.constant(0.1), 32, to=to, optimizer=optimizer, noise_scale=500)
    assert after.peak == pytest.approx(0.1 * (best_rate(to) / best_rate(32)) ** power)


@pytest.mark.parametrize(
    ("schedule", "options", "message"),
    [
        ("cosine()", {}, "no peak to rescale"),
        ("cosine(1)", {"batch_size": None}, "Give batch_size="),
        ("cosine(1).over(samples_per_step=8)", {}, "samples_per_step=8"),
        ("cosine(1)", {"to": 0}, "to=0"),
        ("cosine(1)", {"optimizer": "adma"}, "did you mean 'adam'"),
        ("cosine(1)", {"noise_scale": float("nan")}, "noise_scale=nan"),
        ("grow_batch(cosine(1).over(9), 32, largest=64, optimizer=sgd)", {}, "before grow_batch"),
    ],
)
def test_what_makes_no_sense_is_refused(schedule, options, message):
    with pytest.raises(ValueError, match=message):
        ss.rescale(schedule, **{"batch_size": 32, "to": 64, "optimizer": "sgd", **options})
