import numpy as np
import pytest

from stepsize.search.model.information import farther, most_telling
from stepsize.search.model.observations import Observations
from stepsize.search.model.posterior import TrialPosterior, after_sweep
from tests.search.model.drawn import ANCHOR, JOB, observe, parameters

BOUNDS = (-33.0, 10.0)
OFFSETS = np.array([-8, -4, -1, 2, 6, -3, 0, 2, -1.5, 0, 1.2])
LENGTHS = ANCHOR - np.repeat([4, 2, 0], [5, 3, 3])


def typical(random, **fixed):
    truth = parameters(**{"place": -7, "onset": 20, "misfit": -4, **fixed})
    return observe(truth, OFFSETS - 7, LENGTHS, random)


def test_it_is_calibrated_and_sharp_on_jobs_drawn_from_its_prior():
    random, ranks, widths = np.random.default_rng(0), [], []
    for _ in range(80):
        truth = parameters(random=random)
        trials = observe(truth, truth["place"].clip(-20, 3) + random.normal() + OFFSETS, LENGTHS, random)
        places = TrialPosterior(JOB, trials, 384).draws["place"]
        ranks.append(np.mean(places < truth["place"]))
        widths.append(np.ptp(np.quantile(places, [0.05, 0.95])))
    assert 0.8 <= np.mean(np.abs(np.array(ranks) - 0.5) < 0.45) <= 0.98
    assert np.median(widths) < 2.5  # The prior spans 20 octaves.


def test_a_run_that_went_astray_is_forgiven():
    trials = typical(np.random.default_rng(0))
    scores = np.append(trials.scores, trials.scores[-2] + 0.5)
    astray = Observations(np.append(trials.octaves, -7.3), np.append(trials.lengths, ANCHOR), scores)
    assert TrialPosterior(JOB, astray, 512).draws["place"].mean() == pytest.approx(-7, abs=0.5)


def test_the_advice_keeps_below_an_edge_and_within_bounds():
    free, cliff = (TrialPosterior(JOB, typical(np.random.default_rng(0), margin=m), 512) for m in (9, 0.5))
    assert cliff.advice().octave < min(free.advice().octave - 0.3, -7.5)
    assert free.advice(highest=-10)[:2] == (-10, (-10, -10))


def test_doubt_grows_with_the_distance_to_the_full_run():
    trials = typical(np.random.default_rng(0))
    near, far = (
        TrialPosterior(
            JOB._replace(steps=1000 * 2**-anchor),
            Observations(trials.octaves, trials.lengths - ANCHOR + anchor, trials.scores),
            512,
        )
        for anchor in (0, -7)
    )
    assert np.ptp(far.advice().interval) > 2 * np.ptp(near.advice().interval)


def test_many_passes_and_a_gap_each_foretell_a_lower_peak():
    drawn = typical(np.random.default_rng(0))
    trials = Observations(drawn.octaves, drawn.lengths - 2, drawn.scores)
    plain, passes, gap, no_gap = (
        TrialPosterior(JOB._replace(**facts), trials, 512).advice().octave
        for facts in ({}, {"passes": 30}, {"passes": 30, "gap": 0.15}, {"passes": 30, "gap": 0.0})
    )
    assert gap + 0.2 < passes < min(plain, no_gap) - 0.2


def test_a_run_that_has_gained_next_to_nothing_is_expected_to_want_more():
    trials = typical(np.random.default_rng(0), margin=12)
    awake, asleep = (TrialPosterior(JOB._replace(steps=400, room=room), trials, 512) for room in (2, 500))
    assert asleep.advice().octave > awake.advice().octave + 1


def test_it_carries_the_drift_with_size_to_the_full_model():
    truth = parameters(sized=True, place=-7, onset=20, misfit=-4, size_drift=-1)
    sizes = np.repeat([-7.0, -5, -3], 6)
    octaves = -7 - (sizes + 3) + np.tile([-6, -3, -1.5, 0, 1, 2], 3)
    trials = observe(truth, octaves, ANCHOR, np.random.default_rng(0), sizes)
    assert np.median(TrialPosterior(JOB, trials, 512).valleys(ANCHOR).place) == pytest.approx(-10, abs=0.7)


def test_a_valley_shows_an_effect_and_noise_does_not():
    random = np.random.default_rng(0)
    valley = typical(random)
    assert TrialPosterior(JOB, valley, 384).odds_of_an_effect > 8
    noises = [Observations(valley.octaves, valley.lengths, random.normal(size=12) - valley.lengths) for _ in range(20)]
    odds = [TrialPosterior(JOB, noise, 384).odds_of_an_effect for noise in noises]
    assert np.median(odds) < 0
    assert np.mean(np.array(odds) > 2) <= 0.05


def test_telling_trials_straddle_the_best_peak_and_keep_apart():
    posterior = TrialPosterior(JOB, typical(np.random.default_rng(0)), 512)
    octaves = sorted(octave for octave, _ in most_telling(posterior, 0, 3, BOUNDS))
    assert -10 < octaves[0] < -7.3 < octaves[2] < -5
    assert min(np.diff(octaves)) > 0.5


def test_a_best_trial_at_an_end_calls_for_one_beyond_it():
    truth, random = parameters(place=-7, onset=20, misfit=-5), np.random.default_rng(0)
    below, around = (observe(truth, np.array(octaves), ANCHOR, random) for octaves in ([-16, -13, -11], [-11, -7, -4]))
    assert farther(TrialPosterior(JOB, below, 384), 0.15, BOUNDS) > -10
    assert farther(TrialPosterior(JOB, around, 384), 0.15, BOUNDS) is None


def test_a_sweep_is_carried_by_the_same_forecast():
    plain, shifted, overfit = (
        after_sweep(JOB._replace(passes=passes), 100, knee, knee + 3, 1024).advice().octave
        for passes, knee in ((1, -7), (1, -12), (100, -7))
    )
    assert shifted == pytest.approx(plain - 5, abs=0.8)
    assert overfit < plain - 1.5
