"""Hypothesis strategies for schedules of every family and composition."""

from hypothesis import reject
from hypothesis import strategies as st

import stepsize as ss

peaks = st.floats(1e-8, 10)
lengths = st.integers(1, 12) | st.integers(1, 300).map(lambda n: f"{n / 10}%") | st.sampled_from(["1ep", "0.5ep"])
factors = st.floats(0.05, 1)
levels = st.sampled_from([0, "1%", "30%", "100%"])
shapes = st.sampled_from(["linear", "cosine", "sqrt"])


def family(constructor, **own):
    common = {"peak": peaks, "warmup": st.just(0) | lengths, "warmup_from": levels, "floor": levels}
    return st.builds(constructor, **common | own)


families = st.one_of(
    *map(family, (ss.constant, ss.linear)),
    family(ss.cosine, warmup_shape=shapes),
    family(ss.polynomial, power=st.floats(0.3, 4)),
    family(ss.step, every=lengths, gamma=factors),
    family(ss.multistep, milestones=st.just(["50%", "90%"]), gamma=factors),
    family(ss.exponential, k=st.floats(0, 1)),
    family(ss.exponential, final=st.just("1%")),
    family(ss.inverse_time, k=st.floats(0, 10), power=st.floats(0.1, 3)),
    family(ss.inverse_sqrt, warmup=lengths),
    family(ss.restarts, period=lengths, period_mult=st.sampled_from([1, 1.5, 2]), peak_mult=factors),
    family(ss.cyclical, half_cycle=lengths, mode=st.sampled_from(["triangular", "triangular2", "exp_range"])),
    family(ss.one_cycle, annihilate=st.just(0) | lengths, up=shapes, down=shapes),
    family(ss.wsd, cooldown=lengths, shape=shapes),
    st.builds(ss.noam, st.integers(1, 4096), lengths),
    st.builds(lambda a, b, shape: ss.piecewise({0: a, "40%": b, "100%": 0}, shape), peaks, peaks, shapes),
)


@st.composite
def schedules(draw, longest=3000):
    first, second = draw(families), draw(families)
    total = draw(st.integers(1, longest))
    how = draw(st.sampled_from(["plain"] * 4 + ["chain", "product", "repeat", "clamp", "extend", "shrink"]))

    def over(schedule):
        return schedule.over(total, steps_per_epoch=7)

    try:
        return {
            "plain": lambda: over(first),
            "chain": lambda: over(ss.chain([first, second], ["40%"])),
            "product": lambda: over(first * second),
            "repeat": lambda: over(ss.repeat(first, "30%")),
            "clamp": lambda: over(ss.clamp(first, 1e-6, 0.5)),
            "extend": lambda: over(first).extend(2 * total, at=draw(st.integers(0, total))),
            "shrink": lambda: over(first).shrink(total // 4 + 1),
        }[how]()
    except ValueError:
        reject()
