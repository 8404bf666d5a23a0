import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stepsize as ss


def test_the_recipe_of_smith_et_al():
    """Cuts by 5 become batches 5 times as large, until the largest batch hands over to decay."""
    decay = ss.multistep(0.1, [600, 1200, 1600], gamma=0.2).over(2000)
    growth = ss.grow_batch(decay, 128, largest=3200, optimizer="sgd")
    t = np.arange(growth.total)
    assert growth.batch_sizes(t).tolist() == [128] * 600 + [640] * 120 + [3200] * 32
    assert growth(t) == pytest.approx([0.1] * 736 + [0.02] * 16)


def test_adam_needs_the_square_of_the_cut():
    growth = ss.grow_batch(ss.step(1, every=64, gamma=0.5).over(256), 10, largest=160, optimizer="adam")
    assert growth.batch_sizes(range(growth.total)).tolist() == [10] * 64 + [40] * 16 + [160] * 8
    assert growth(range(growth.total)).tolist() == [1] * 84 + [0.5] * 4


@settings(max_examples=60)
@given(
    text=st.sampled_from(["cosine(0.3, warmup=10%)", "linear(2)", "restarts(1, period=30%)", "wsd(1, floor=10%)"]),
    steps=st.integers(1, 500),
    first=st.integers(1, 20),
    room=st.integers(1, 30),
    unit=st.sampled_from([1, 4]),
)
def test_the_ratio_of_rate_to_batch_is_kept_for_every_sample(text, steps, first, room, unit):
    decay, first = ss.parse(text).over(steps), first * unit
    growth = ss.grow_batch(decay, first, largest=first * room, optimizer="sgd", multiple_of=unit)
    t = np.arange(growth.total)
    sizes, rates = growth.batch_sizes(t), growth(t)
    before = np.cumsum(sizes) - sizes
    assert before[-1] < steps * first <= sizes.sum()
    assert set(sizes) <= set(range(first, first * room + 1, unit))
    old_rates = decay(before // first)
    assert (np.abs(rates * first - old_rates * sizes) <= old_rates * unit / 2 + 1e-9).all()  # Sizes are rounded.
    assert (rates[(t >= decay.warmup_steps) & (sizes < first * room)] == decay.peak).all()
    assert growth(growth.total) == growth(10**9) == pytest.approx(min(decay(steps) * room, decay.peak))


def test_cycles_and_momentum_keep_their_samples():
    cycles = ss.grow_batch(ss.repeat(ss.step(1, every=8, gamma=0.5), 16).over(48), 8, largest=16, optimizer="sgd")
    assert cycles.cycle_ends == [12, 24, 36]
    assert cycles.momentum is None
    cycle = ss.one_cycle(1).over(400)
    growth = ss.grow_batch(cycle, 8, largest=64, optimizer="sgd")
    sizes = growth.batch_sizes(range(growth.total))
    assert growth.momentum(range(growth.total)) == pytest.approx(cycle.momentum((np.cumsum(sizes) - sizes) // 8))


def test_it_is_a_schedule_like_any_other():
    jnp = pytest.importorskip("jax.numpy")
    growth = ss.grow_batch(ss.cosine(0.1, warmup=10).over(3000), 2**20, largest=2**24, optimizer="sgd")
    t = np.arange(growth.total + 3)  # Its samples are too many for JAX's 32 bits.
    for schedule in (growth, growth.batch_sizes):
        assert ss.parse(str(schedule)) == ss.loads(ss.dumps(schedule)) == schedule == schedule.over(growth.total)
        np.testing.assert_allclose(schedule(torch.tensor(t)), schedule(t))
        np.testing.assert_allclose(schedule(jnp.array(t)), schedule(t), rtol=1e-4, atol=1e-6)
    doubled = growth.with_peak(0.2)
    assert (doubled.batch_sizes(t) == growth.batch_sizes(t)).all()
    assert doubled(t) == pytest.approx(2 * growth(t))


@pytest.mark.parametrize(
    ("schedule", "options", "message"),
    [
        (ss.cosine(1), {}, r"call \.over"),
        (ss.cosine().over(9), {}, "no peak"),
        (ss.cosine(1).over(9), {"largest": 16}, "below batch_size=32"),
        (ss.cosine(1).over(9), {"multiple_of": 3}, "must divide"),
    ],
)
def test_what_makes_no_sense_is_refused(schedule, options, message):
    with pytest.raises(ValueError, match=message):
        ss.grow_batch(schedule, 32, **{"largest": 64, "optimizer": "sgd", **options})


def test_the_old_total_is_refused():
    with pytest.raises(ValueError, match="lasts 6 updates, not 8"):
        ss.grow_batch(ss.step(1, every=4).over(8), 1, largest=2, optimizer="sgd").over(8)
