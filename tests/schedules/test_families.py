"""Each family against its formula, and the rules that all share."""

import math
import pickle

import numpy as np
import pytest

import stepsize as ss

PEAK, FLOOR, WARMUP, TOTAL = 0.3, 0.002, 10, 110


def toward_floor(height):
    return FLOOR + (PEAK - FLOOR) * height


def half_cosine(u):
    return (1 + math.cos(math.pi * u)) / 2


def restart(s):
    start, period, height = 0, 20, 1.0
    while s >= start + period:
        start, period, height = start + period, 2 * period, 0.5 * height
    return toward_floor(height * half_cosine((s - start) / period))


FORMULAS = {
    "constant()": lambda s: PEAK,
    "step(every=25, gamma=0.1)": lambda s: max(FLOOR, PEAK * 0.1 ** (s // 25)),
    "multistep(milestones=[30, 50%], gamma=0.5)": lambda s: PEAK * 0.5 ** ((s >= 20) + (s >= 45)),
    "exponential(k=0.07)": lambda s: max(FLOOR, PEAK * math.exp(-0.07 * s)),
    "exponential(gamma=0.97)": lambda s: PEAK * 0.97**s,
    "exponential(final=0.003)": lambda s: PEAK * 0.01 ** (s / 100),
    "inverse_time(k=0.5, power=2)": lambda s: max(FLOOR, PEAK / (1 + 0.5 * s) ** 2),
    "linear()": lambda s: toward_floor(1 - s / 100),
    "polynomial(power=2.5)": lambda s: toward_floor((1 - s / 100) ** 2.5),
    "cosine()": lambda s: toward_floor(half_cosine(s / 100)),
    "restarts(period=20, period_mult=2, peak_mult=0.5)": restart,
    "inverse_sqrt(warmup=10)": lambda s: PEAK * math.sqrt(WARMUP / (s + WARMUP)),
    "cyclical(half_cycle=8)": lambda s: toward_floor(abs(s % 16 / 8 - 1)),
    "cyclical(half_cycle=8, mode=triangular2)": lambda s: toward_floor(abs(s % 16 / 8 - 1) / 2 ** ((s + 8) // 16)),
    "cyclical(half_cycle=8, mode=exp_range, gamma=0.9)": lambda s: toward_floor(abs(s % 16 / 8 - 1) * 0.9**s),
    "wsd(cooldown=40)": lambda s: toward_floor(min(1, (100 - s) / 40)),
    "wsd(cooldown=40, shape=cosine)": lambda s: toward_floor(half_cosine(max(s - 60, 0) / 40)),
    "wsd(cooldown=40, shape=sqrt)": lambda s: toward_floor(1 - math.sqrt(max(s - 60, 0) / 40)),
}


@pytest.mark.parametrize("text", FORMULAS)
def test_family_follows_its_formula_after_a_linear_warmup(text):
    schedule = ss.parse(text).replace(peak=PEAK, floor=FLOOR, warmup=WARMUP).over(TOTAL)
    expected = [PEAK * t / WARMUP if t < WARMUP else FORMULAS[text](t - WARMUP) for t in range(TOTAL)]
    np.testing.assert_allclose(schedule(np.arange(TOTAL)), expected, rtol=1e-12)
    assert schedule(WARMUP) == PEAK
    assert schedule(TOTAL) == schedule(TOTAL + 45) == schedule(10**30)


def test_noam():
    expected = [0] + [512**-0.5 * min(t**-0.5, t * 40**-1.5) for t in range(1, 200)]
    np.testing.assert_allclose(ss.noam(512, 40)(range(200)), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("shape", "rise"),
    [
        ("linear", lambda u: 0.01 + 0.99 * u),
        ("cosine", lambda u: 1 - 0.99 * half_cosine(u)),
        ("exponential", lambda u: 0.01 ** (1 - u)),
    ],
)
def test_warmup_shapes(shape, rise):
    schedule = ss.step(1, 100, warmup=8, warmup_from="1%", warmup_shape=shape)
    assert schedule(range(9)) == pytest.approx([rise(t / 8) for t in range(9)], rel=1e-12)


def test_one_cycle_with_three_linear_phases():
    cycle = ss.one_cycle(1, warmup=4, warmup_from=0.2, annihilate=2, up="linear", down="linear").over(10)
    assert cycle(range(12)) == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 0.8, 0.6, 0.4, 0.2, 0.1, 0, 0])
    assert cycle.momentum(range(0, 12, 2)) == pytest.approx([0.95, 0.9, 0.85, 0.9, 0.95, 0.95])
    assert ss.one_cycle(1, momentum_range=[]).momentum is None


def test_piecewise_steps_lines_and_jumps():
    schedule = ss.piecewise([(2, 1), (4, 0.5), (4, 0.8), (6, 0.4), (8, 0)], ["linear", "linear", "step", "cosine"])
    assert schedule(range(10)) == pytest.approx([1, 1, 1, 0.75, 0.8, 0.8, 0.4, 0.2, 0, 0])


@pytest.mark.parametrize(
    ("text", "t", "value"),
    [
        ("cosine(1e-3, floor=1e-4).over(100)", 200, 1e-4),
        ("cosine(1e-3, warmup=20).over(100)", 20, 1e-3),
        ("restarts(1, 10, floor=10%).over(30)", 30, 0.1),
        ("restarts(1, 10).over(25)", 99, 0),
        ("step(1, 10).over(20)", 20, 0.1),
        ("one_cycle(1, warmup=1%).over(100)", 1, 1),
        ("one_cycle(1, warmup=1%).over(10)", 0, 1),
        ("wsd(1, cooldown=0).over(10)", 10, 1),
        ("restarts(1, 1%).over(10)", 5, 1),
        ("constant(1, warmup=10).over(10)", 10, 1),
        ("linear(1).over(1e12)", 10**12 - 1, 1e-12),
    ],
)
def test_edges(text, t, value):
    assert ss.parse(text)(t) == pytest.approx(value, rel=1e-12, abs=0)


def test_a_share_is_a_length():
    assert ss.wsd(1, cooldown=0.4).over(10)(range(6, 10)).tolist() == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("length", "updates"),
    [(1e2, 100), ("1e2", 100), ("5%", 50), (0.0505, 51), ("0.25%", 3), ("1.5ep", 60), ("2 Epochs", 80),
     ("5k samples", 156), ("2e6 tokens", 500), (np.int64(7), 7), ("0.2k", 200)],
)  # fmt: skip
def test_lengths(length, updates):
    schedule = ss.linear(1, warmup=length).over(
        epochs=25, steps_per_epoch=40, samples_per_step=32, tokens_per_step=4000
    )
    assert (schedule.total, schedule.warmup_steps) == (1000, updates)


def test_boundaries_are_cumulative_and_rounded_half_up():
    assert ss.restarts(1, "25%").over(10).cycle_ends == [3, 5, 8, 10]
    assert ss.restarts(1, "20%").over(1001).cycle_ends[-1] == 1001
    stairs = ss.step(1, "100 samples", 0.5).over(samples_per_step=40)
    assert np.flatnonzero(np.diff(stairs(range(21)))).tolist() == [2, 4, 7, 9, 12, 14, 17, 19]
    thirds = ss.chain([ss.constant(n) for n in (1, 2, 3)], ["35%", "35%"]).over(10)
    assert thirds(range(10)).tolist() == [1] * 4 + [2] * 3 + [3] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cosine(1, warmup=100).over(100)", "warmup=100 takes"),
        ("cosine(1, warmup=1.0)", "ambiguous"),
        ("cosine(1, warmup=2.5)", "whole number"),
        ("cosine(1, warmup=-1)", "not a length"),
        ("cosine(1, warmup=3epcohs)", "did you mean 'epochs'"),
        ("cosine(1, warmup=1ep).over(100)", "steps_per_epoch"),
        ("cosine(1, floor=2)", "floor=2 is above peak"),
        ("cosine(-1)", "peak=-1"),
        ("cosine(nan)", "peak="),
        ("cosine(True)", "peak="),
        ("cosine(1).over(0)", "steps=0"),
        ("cosine(1, warmup=5, warmup_shape=exponential)", "warmup_from"),
        ("multistep(1, [5], warmup=10)", "inside warmup"),
        ("step(1)", "needs every="),
        ("step(1, 10, gamma=2)", "gamma=2"),
        ("exponential(1, k=1, gamma=0.5)", "exactly one"),
        ("wsd(1, warmup=60%, cooldown=60%).over(10)", "overlap"),
        ("piecewise([[5, 1], [2, 0]])", "out of order"),
        ("chain([constant(1), constant(2)], [20]).over(10)", "add up"),
    ],
)
def test_nonsense_is_refused_by_name(text, message):
    with pytest.raises(ValueError, match=message):
        ss.parse(text)


def test_calling_says_what_is_missing():
    with pytest.raises(ValueError, match="no peak"):
        ss.cosine().over(10)(0)
    with pytest.raises(ValueError, match=r"\.over"):
        ss.cosine(1)(0)
    with pytest.raises(ValueError, match="0 or more"):
        ss.constant(1)(-1)


def test_a_schedule_is_a_value():
    schedule = ss.cosine(3e-4, warmup="5%").over(100)
    assert type(schedule(np.int32(3))) is type(schedule(3.0)) is type(schedule(2.5)) is float
    assert {schedule, ss.cosine("3e-4", warmup=0.05).over(1e2), pickle.loads(pickle.dumps(schedule))} == {schedule}
    assert schedule != schedule.over(200) != ss.linear(3e-4, warmup="5%").over(200)
    with pytest.raises(AttributeError):
        schedule.peak = 1


def test_with_peak_scales_every_rate():
    for text in ("cosine(2, warmup=5, warmup_from=0.5, floor=0.2)", "noam(16, 4)", "clamp(linear(2), 0.5, 1.5)"):
        schedule = ss.parse(text).over(20)
        assert schedule.with_peak(7)(range(21)) == pytest.approx(schedule(range(21)) * 7 / schedule.peak)


def test_a_shape_of_ones_own_serves_decay_warmup_and_files():
    @ss.shape
    def dome(u, xp):
        return 1 - u**2

    schedule = ss.decay(1, dome, warmup=2, warmup_shape="dome").over(6)
    assert schedule(range(7)).tolist() == [0, 0.75, 1, 15 / 16, 0.75, 7 / 16, 0]
    assert ss.loads(ss.dumps(schedule)) == schedule

    def negative(u, xp):
        return -u

    with pytest.raises(ValueError, match="from 0 to 1"):
        ss.shape(negative)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("inverse_time(1, k=0.1)", True),
        ("inverse_time(1, k=0.1, power=0.75).over(100)", True),
        ("inverse_time(1, k=0.1, power=0.5)", False),
        ("inverse_time(1, k=0.1, power=1.001)", False),
        ("inverse_time(1, k=0.1, floor=1%)", False),
        ("inverse_sqrt(1, 10)", False),
        ("constant(1)", False),
        ("cosine(1)", False),
        ("exponential(1, k=1e-12)", False),
        ("inverse_sqrt(1, 10) * inverse_sqrt(1, 5)", True),
        ("cyclical(1, 0, 10) * inverse_time(1, 0.1)", True),
        ("chain([cosine(1), inverse_time(1, 0.1)], [100])", True),
        ("clamp(inverse_time(1, 0.1), high=0.5)", True),
        ("restarts(1, 10, period_mult=2, peak_mult=0.5)", True),  # Σ 2ⁱ·½ⁱ diverges; Σ 2ⁱ·¼ⁱ converges.
        ("restarts(1, 10, period_mult=2, peak_mult=0.8)", False),
        ("cyclical(1, 0, 10) * restarts(1, 20) * inverse_time(1, 0.1)", None),
    ],
)
def test_robbins_monro(text, verdict):
    assert ss.parse(text).robbins_monro is verdict


@pytest.mark.parametrize("warmup", [0, 7, "3.3%"])
@pytest.mark.parametrize("growth", [1, 1.5, 2])
def test_a_number_of_cycles_fills_any_run(warmup, growth):
    recipe = ss.restarts(1, cycles=4, period_mult=growth, warmup=warmup)
    for total in range(30, 130):
        ends = recipe.over(total).cycle_ends
        assert (len(ends), ends[-1]) == (4, total)
    assert ss.loads(ss.dumps(schedule := recipe.over(101))) == schedule
    assert schedule.extend(400, at=101).cycle_ends[:4] == schedule.cycle_ends
    with pytest.raises(ValueError, match="less than one update"):
        recipe.replace(cycles=200).over(100)
