import numpy as np
import pytest

from stepsize.search.model.valley import valleys
from tests.search.model.drawn import parameters

PLAIN = {"place": -7, "drift": 0, "bend": 0, "onset": 50}


def at(longer=0.0, waking=0.0, larger=None, **fixed):
    truth = parameters(sized=True, **PLAIN | fixed)
    return valleys(truth, np.array([[longer]]), np.array([[waking]]), larger and np.array([[larger]]))


def test_the_gain_is_whole_at_the_best_peak_and_half_a_width_below():
    valley, octaves = at(width=2, bowl=-14), np.linspace(-30, 5, 141)[:, None]
    gains = valley.gain(octaves)[:, 0]
    assert (octaves[gains.argmax(), 0], gains.max()) == (-7, 1)
    assert valley.gain(np.array([[-11.0]])).item() == pytest.approx(0.5, abs=1e-3)
    assert max(gains[0], gains[-1]) < 0.01


def test_half_the_runs_break_down_at_the_edge():
    chances = at(margin=3).breakdown(np.array([[-8.0], [-4.0], [0.0]]))[:, 0]
    assert chances == pytest.approx([0, 0.5, 1], abs=0.03)


def test_after_overfitting_sets_in_the_best_peak_falls_but_the_edge_stays():
    early, late = (at(longer, onset=1, fall=1, edge_drift=0) for longer in (6, 9))
    assert (late.place - early.place).item() == pytest.approx(-3, abs=0.02)
    assert late.edge == early.edge


def test_length_size_and_waking_each_move_the_best_peak():
    assert at(longer=4, drift=-0.25).place.item() == pytest.approx(-8, abs=1e-3)
    assert at(larger=3, size_drift=-0.5).place.item() == pytest.approx(-8.5, abs=1e-3)
    assert at(waking=0.5, jump=4).place.item() == pytest.approx(-5)
