import numpy as np
import pytest

import stepsize as ss


def test_a_nested_share_refers_to_its_phase():
    schedule = ss.chain([ss.constant(0.1), ss.linear(1, warmup="50%")], ["60%"]).over(10)
    assert schedule(range(5, 11)).tolist() == [0.1, 0, 0.5, 1, 0.5, 0]


def test_a_chain_takes_its_parts_totals_and_skips_empty_phases():
    assert ss.chain([ss.linear(1).over(2), ss.constant(3).over(3)]).total == 5
    assert ss.chain([ss.cosine(9), ss.constant(1)], [0])(0) == 1


def test_scaling_keeps_the_run_and_its_landmarks():
    half = 0.5 * ss.restarts(1, "50%").over(10)
    assert (half.total, half.peak, half.cycle_ends, half.over(20).cycle_ends) == (10, 0.5, [5, 10], [10, 20])
    assert (2 * ss.one_cycle(1).over(10)).momentum(3) == 0.85


def test_a_scaled_schedule_without_a_peak_scales_the_base_rate():
    assert (0.5 * ss.linear()).over(10).with_default_peak(4)(0) == 2


def test_repeat_holds_what_it_was_approaching():
    assert ss.repeat(ss.linear(1), "50%").over(4)(range(6)).tolist() == [1, 0.5, 1, 0.5, 0, 0]


@pytest.mark.parametrize("at", [0, 3, 50, 85, 99, 100])
@pytest.mark.parametrize(
    "text",
    ["cosine(1, warmup=10%, floor=0.1)", "wsd(1, 10%)", "one_cycle(1)", "chain([constant(1), linear(1)], [20%])"],
)
def test_extending_keeps_the_past_never_jumps_and_ends_at_the_end_value(text, at):
    old = ss.parse(text).over(100)
    new = old.extend(300, at=at)
    rates = new(range(301))
    assert new.total == 300
    assert rates[: at + 1].tolist() == old(range(at + 1)).tolist()
    assert np.abs(np.diff(rates)).max() <= 0.11
    assert rates[at:].max() > 0.1
    assert rates[-1] == pytest.approx(old(100))
    assert ss.parse(str(new)) == new
    assert repr(new) == f'ss.parse("{new}")'


def test_extending_wsd_before_its_cooldown_moves_the_cooldown():
    longer = ss.wsd(1, "10%").over(100).extend(200, at=80)
    assert longer.cooldown_start == 160
    assert longer(range(201)).tolist() == ss.wsd(1, 10).over(200)(range(201)).tolist()
    assert longer.extend(400, at=160)(range(401)).tolist() == ss.wsd(1, 10).over(400)(range(401)).tolist()


@pytest.mark.parametrize("text", ["step(1, 50)", "step(1, 100)", "restarts(1, 50)", "inverse_sqrt(1, 10)"])
def test_extending_an_endless_form_just_goes_on(text):
    assert ss.parse(text).over(100).extend(300, at=100)(range(300)).tolist() == ss.parse(text)(range(300)).tolist()


def test_extend_refuses_what_is_no_extension():
    with pytest.raises(ValueError, match="shorten"):
        ss.cosine(1).over(100).extend(50, at=10)
    with pytest.raises(ValueError, match="after the run's end"):
        ss.cosine(1).over(100).extend(200, at=150)


def test_shrinking_plays_absolute_lengths_in_proportion():
    full = ss.step(1, 300, warmup=100).over(1000)
    assert full.shrink(100)(range(100)) == pytest.approx(full(range(0, 1000, 10)))
    assert full.shrink(100).warmup_steps == 10
    assert ss.cosine(1, warmup="10%").over(1000).shrink(50) == ss.cosine(1, warmup="10%").over(50)
