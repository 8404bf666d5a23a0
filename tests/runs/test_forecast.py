import numpy as np
import pytest

import stepsize as ss
from benchmarks import forecast as benchmark
from stepsize.runs import Run, Series, UnsupportedForecastError
from stepsize.runs.forecast.law import History

PEAK, WARMUP = 2e-3, 100
TRUTH = np.array([2.0, 20.0, 0.45, 0.15, 0.05, 0.6, 0.4])
CONSTANT, COSINE = ss.constant(PEAK, warmup=WARMUP), ss.cosine(PEAK, warmup=WARMUP).over(2000)
DROP = ss.multistep(PEAK, [1000], 0.3, warmup=WARMUP)
STEPS = np.arange(200, 2001, 20)


def law(schedule, steps):
    """The published formula, term by term."""
    level, a, alpha, b, c, beta, gamma = TRUTH
    losses = []
    for step in steps:
        rates = (schedule(range(step)) / PEAK) ** 0.75
        since = np.cumsum(rates[::-1])[::-1]
        x = c * since * np.maximum(rates, 1e-300) ** -gamma
        losses.append(level + a * since[0] ** -alpha + b * np.diff(rates, prepend=0) @ (1 - (1 + x) ** -beta))
    return np.array(losses)


def run(schedule, noise=0.002, seed=0, steps=STEPS):
    return schedule, steps, law(schedule, steps) + np.random.default_rng(seed).normal(0, noise, len(steps))


@pytest.fixture(scope="module")
def fitted():
    return ss.runs.fit([run(schedule, seed=seed) for seed, schedule in enumerate([CONSTANT, COSINE, DROP])])


OTHERS = [
    ss.wsd(PEAK, WARMUP).over(2000),
    ss.linear(PEAK, warmup=WARMUP).over(6000),
    ss.restarts(PEAK, period=600, warmup=WARMUP).over(3000),
    ss.piecewise({0: PEAK, 1500: 0}, "step").over(2000),
]


@pytest.mark.parametrize("schedule", [COSINE, *OTHERS], ids=str)
def test_the_short_sum_equals_the_full_one(schedule):
    steps = np.linspace(150, schedule.total, 60).astype(int)
    short = History.of(schedule(range(schedule.total)) / PEAK, steps).losses(TRUTH)[0]
    assert short == pytest.approx(law(schedule, steps), abs=0.002 * TRUTH[3])


def test_derivatives_match_differences():
    history = History.of(COSINE(range(2000)) / PEAK, STEPS)
    differences = [(history.losses(TRUTH + h)[0] - history.losses(TRUTH - h)[0]) / 2e-6 for h in 1e-6 * np.eye(7)]
    assert history.losses(TRUTH)[1] == pytest.approx(np.transpose(differences), abs=1e-6)


@pytest.mark.parametrize("schedule", OTHERS, ids=str)
def test_other_schedules_are_predicted_inside_the_band(fitted, schedule):
    steps = np.linspace(200, schedule.total, 50).astype(int)
    truth, (low, high) = law(schedule, steps), fitted.band(schedule, steps)
    assert fitted.predict(schedule, steps) == pytest.approx(truth, abs=0.008)
    assert np.all((low < truth) & (truth < high) & (high - low < 0.15))


def test_every_step_of_a_schedule_that_ends_at_zero_is_finite(fitted):
    losses = fitted.predict(ss.linear(PEAK, warmup=WARMUP).over(2000), np.arange(25_000))
    assert np.isfinite(losses).all()
    assert losses[2001:] == pytest.approx(losses[2000], abs=1e-3)


def test_the_band_widens_beyond_the_runs(fitted):
    low, high = fitted.band(CONSTANT, [2000, 4000, 20_000])
    assert np.all(np.diff(high - low) > 0)


def test_the_band_of_a_lone_run_is_wide_enough_for_another_schedule():
    low, high = ss.runs.fit([run(COSINE, noise=0.01)]).band(CONSTANT, 2000)
    assert low < law(CONSTANT, [2000])[0] < high


def test_one_number_of_steps_fills_in_the_total_and_the_runs_the_peak(fitted):
    assert fitted.predict("cosine(warmup=100)", 3000) == fitted.predict(COSINE.over(3000))
    assert isinstance(fitted.predict(COSINE), float)


def test_ranking_follows_the_truth_and_admits_ties(fitted):
    candidates = [CONSTANT, ss.wsd(PEAK, WARMUP), COSINE, ss.wsd(PEAK, WARMUP, cooldown=401)]
    ranking = fitted.rank(candidates)
    truth = [law(place.schedule, [2000])[0] for place in ranking]
    assert truth[1:] == sorted(truth[1:])
    assert [place.close_to_best for place in ranking] == [True, True, False, False]


@pytest.mark.parametrize(("rate_unit", "loss_unit"), [(1e3, 1), (1, 1e-4)])
def test_units_do_not_matter(rate_unit, loss_unit):
    runs = [run(CONSTANT), run(COSINE)]
    scaled = [(schedule.with_peak(PEAK * rate_unit), steps, losses * loss_unit) for schedule, steps, losses in runs]
    expected = ss.runs.fit(runs).predict("wsd(warmup=100)") * loss_unit
    assert ss.runs.fit(scaled).predict("wsd(warmup=100)") == pytest.approx(expected, rel=1e-4)


def test_noisy_training_losses_with_spikes_and_nan():
    runs = [run(schedule, noise=0.05, steps=np.arange(2, 2001)) for schedule in (CONSTANT, COSINE)]
    runs[0][2][[700, 1300]] = 9, np.nan
    assert ss.runs.fit(runs).predict(OTHERS[0]) == pytest.approx(law(OTHERS[0], [2000])[0], abs=0.02)


def logged(schedule, first=0, **more):
    rows = np.arange(first, 2000, 20)
    return Run(rate=Series("lr", rows, schedule(rows)), loss=Series("loss", *run(schedule)[1:]), **more)


def test_logs_give_what_their_schedules_give():
    expected = ss.runs.fit([run(CONSTANT), run(COSINE)]).predict(OTHERS[0])
    late = [logged(CONSTANT, first=200), logged(COSINE, first=200)]
    assert ss.runs.fit([logged(CONSTANT), logged(COSINE)]).predict(OTHERS[0]) == pytest.approx(expected)
    assert ss.runs.fit(late, warmup=WARMUP).predict(OTHERS[0]) == pytest.approx(expected)
    with pytest.raises(ValueError, match="warm-up is unknown"):
        ss.runs.fit(late)


OVERFIT = law(COSINE, STEPS) + np.maximum(STEPS - 1000, 0) * 5e-4


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([run(CONSTANT), run(COSINE.with_peak(2 * PEAK))], "different peaks"),
        ([run(CONSTANT), (COSINE, STEPS, OVERFIT)], "run 2 rises.*overfits"),
        ([logged(COSINE, validation={"val": Series("val", STEPS[::15], OVERFIT[::15])})], "overfits"),
        ([(COSINE, STEPS, np.where(STEPS < 1500, 2, np.nan))], "diverged"),
        ([run(COSINE, steps=STEPS[::20])], "only 5 of the 8"),
        ([(COSINE, STEPS, law(COSINE, STEPS) - 3)], "above zero"),
        ([(COSINE, STEPS, np.random.default_rng(0).normal(2, 0.1, len(STEPS)))], "does not describe"),
    ],
)
def test_runs_that_cannot_be_fitted(runs, message):
    with pytest.raises(UnsupportedForecastError, match=message):
        ss.runs.fit(runs)


def test_questions_that_the_runs_cannot_answer(fitted):
    flat = ss.runs.fit([run(CONSTANT)])
    assert flat.predict(CONSTANT, 6000) == pytest.approx(law(CONSTANT, [6000])[0], abs=0.01)
    with pytest.raises(UnsupportedForecastError, match="no decay"):
        flat.predict(COSINE)
    for peak in (PEAK / 2, PEAK * 2):
        with pytest.raises(UnsupportedForecastError, match="another peak"):
            fitted.predict(COSINE.with_peak(peak), STEPS)
    with pytest.raises(UnsupportedForecastError, match="over 20 times"):
        fitted.predict(CONSTANT, 50_000)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([], "No runs"),
        ([(COSINE, STEPS, [1, 2])], "one length"),
        ([(COSINE, STEPS + 0.5, OVERFIT)], "whole numbers"),
        ([(COSINE, STEPS * 10**6, OVERFIT)], "limit"),
        ([(ss.cosine(PEAK), STEPS, OVERFIT)], r"\.over"),
        ([logged(COSINE, unit="epoch")], "steps_per_epoch"),
    ],
)
def test_bad_input_names_its_cause(runs, message):
    with pytest.raises(ValueError, match=message):
        ss.runs.fit(runs)


@pytest.mark.parametrize("size", benchmark.AUTHORS)
def test_the_published_split_is_predicted_as_well_as_by_the_authors(public, size):
    _, error, _, cover = benchmark.score(benchmark.published(public / "curves" / size), benchmark.SPLIT)
    assert error <= benchmark.AUTHORS[size]
    assert cover > 0.85
