import contextlib

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stepsize as ss
from tests.strategies import schedules


@settings(max_examples=400)
@given(schedules())
def test_values_are_finite_within_bounds_and_held_from_the_end(schedule):
    rates = schedule(np.arange(schedule.total + 20))
    assert np.all((rates >= 0) & (rates <= schedule.peak * (1 + 1e-15)))
    assert set(rates[schedule.total :]) == {schedule(10**17)}
    assert [schedule(t) for t in range(len(rates))] == rates.tolist()


@settings(max_examples=200)
@given(schedules(longest=10**12))
def test_every_form_round_trips(tmp_path_factory, schedule):
    assert ss.parse(str(schedule)) == ss.parse(repr(schedule)) == ss.loads(ss.dumps(schedule)) == schedule
    for name in ("s.toml", "s.yaml"):
        ss.save(schedule, path := tmp_path_factory.getbasetemp() / name)
        assert ss.load(path) == schedule


@settings(max_examples=40)
@given(schedules(longest=200))
def test_torch_and_jitted_jax_agree_with_numpy(schedule):
    steps = np.arange(schedule.total + 3)
    expected = schedule(steps)
    in_torch, in_jax = schedule(torch.tensor(steps)), jax.jit(schedule)(steps)
    assert isinstance(in_torch, torch.Tensor)
    assert isinstance(in_jax, jax.Array)
    np.testing.assert_allclose(in_torch, expected, rtol=1e-12, atol=1e-15 * schedule.peak)
    if "shrunk" not in str(schedule):  # In float32 its fractional times can fall on the other side of a jump.
        np.testing.assert_allclose(in_jax, expected, rtol=1e-4, atol=1e-6 * schedule.peak)


def test_jax_finds_boundaries_beyond_what_float32_can_count():
    edge = 2**24 + 1
    schedule = ss.multistep(1, [edge], 0.5).over(10**12) * ss.step(1, edge + 2, 0.5)
    assert jax.jit(schedule)(np.arange(edge - 1, edge + 3)).tolist() == [1, 0.5, 0.5, 0.25]
    assert jax.jit(ss.linear(1).over(10**12))(2**31 - 1) == pytest.approx(1 - 2**31 / 1e12)


WORDS = (
    "cosine chain step wsd piecewise repeat extended shrunk antiphase noam one_cycle .over ( ) ( ) [ ] { } , , = * : - "
    "' peak warmup parts shape span 0 1 0.5 1e999 1e-999 5% 3ep 2k tokens None True 1j b'x' ... \0 é \n"
)


@settings(max_examples=700)
@given(st.lists(st.sampled_from(WORDS.split(" ")), max_size=14).map("".join) | st.text(max_size=30))
def test_any_text_gives_a_schedule_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert ss.parse(str(schedule := ss.parse(text))) == schedule


VALUES = "0 1 7 0.5 1e30 1e999 1e-320 5% 100% 3ep None True x [] [1,2] [[0,1],[5,0]] {1:2} cosine(1) [linear(),wsd(2)]"


@settings(max_examples=700)
@given(st.data())
def test_any_call_gives_a_sound_schedule_or_a_value_error(data):
    name, family = data.draw(st.sampled_from(sorted(ss.schedules.base.FAMILIES.items())))
    names = st.sampled_from(list(family.__dataclass_fields__))
    given = data.draw(st.dictionaries(names, st.sampled_from(VALUES.split()), max_size=4))
    text = f"{name}({', '.join(f'{key}={value}' for key, value in given.items())}).over(20, steps_per_epoch=2)"
    try:
        rates = ss.parse(text).with_default_peak(1)(range(25))
    except ValueError:
        return
    assert np.all(np.isfinite(rates) & (rates >= 0))
