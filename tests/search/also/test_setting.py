import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsize as ss
from stepsize.search.also.setting import read_also

RECIPE = ss.linear(warmup="10%").over(1000)


def one(name, value, recipe=RECIPE):
    return read_also({name: value}, (recipe,))[0]


@pytest.mark.parametrize(
    ("name", "given", "position", "value"),
    [
        ("temperature", 0.5, 2, 2.0),
        ("rank", 8, 0.6, 12),
        ("rank", 8, 9, 32),
        ("momentum", 0.9, -1, 0.95),
        ("adam_beta2", 0.999, 2, 0.996),
        ("momentum", 0, -2, 0.75),
        ("beta", 0.1, 1, 0.2),
        ("ema_decay", 0.99, 1, 0.98),
        ("gamma", ss.Setting(0.99, scale="complement"), -1, 0.995),
        ("dropout", 0.3, 5, 0.8),
        ("dropout", 0.0, 2, 0.2),
        ("dropout", ss.Setting(0.1, low=0, high=0.4), -2, 0.0),
        ("shift", ss.Setting(0, high=8), 3, 3),
        ("weight_decay", 0, 10, 0.001),
        ("warmup", None, 1, 0.2),
        ("warmup", 50, 1, 100),
        ("warmup", 0.4, 3, 0.6),
    ],
)
def test_each_kind_of_setting_moves_on_its_own_scale(name, given, position, value):
    moved = one(name, given).value_at(position)
    assert (moved, type(moved)) == (value, type(value))


@given(st.sampled_from(["x", "momentum", "weight_decay", "dropout"]), st.floats(1e-9, 0.7), st.floats(-30, 30))
def test_values_keep_within_bounds_and_near_their_position(name, today, position):
    dimension = one(name, today)
    axis, value = dimension.axis(dimension.today), dimension.value_at(position)
    assert dimension.low <= value <= dimension.high
    assert dimension.position(value) == pytest.approx(min(max(position, axis.low), axis.high), abs=0.08)
    assert dimension.value_at(0) == today


@pytest.mark.parametrize(
    ("also", "message"),
    [
        ({f"x{i}": 1.0 for i in range(9)}, "at most 8 settings"),
        (["weight_decay"], r"Give today's value of weight_decay"),
        ({"noise": 0.0}, r"needs bounds: give it as ss.Setting\(0, low=0, high=1\)"),
        ({"shift": -1.0}, "needs bounds"),
        ({"x": ss.Setting(3.0, high=2)}, "no room between its bounds"),
        ({"x": ss.Setting(1.0, low=0, scale="ratio")}, "must stay above 0"),
        ({"nesterov": True}, "Only numbers"),
        ({"activation": "relu"}, "Only numbers"),
        ({"x": float("nan")}, "Only numbers"),
        ({"lr": 1e-3}, "the search sets the rate"),
        ({"weight-decay": 0.1}, "letters, digits and underscores"),
        ({"batch_size": 0.5}, "counts samples"),
        ({"batch_size": 8, "bs": 8}, "keep one"),
        ({"x": ss.Setting(0.9, role="momentun")}, "did you mean 'momentum'"),
    ],
)
def test_a_setting_that_cannot_be_tuned_is_refused_before_any_trial(also, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ss.Search(1000, also=also)


def test_the_schedule_must_leave_the_setting_free():
    with pytest.raises(ValueError, match="sets the momentum itself"):
        ss.Search(1000, schedule="one_cycle()", also={"momentum": 0.9})
    with pytest.raises(ValueError, match="no warmup= of its own"):
        ss.Search(1000, schedule="piecewise([[0, 1], [1000, 0]])", also=["warmup"])
    assert one("warmup", 0.1, ss.wsd(cooldown="50%").over(1000)).high <= 0.5
