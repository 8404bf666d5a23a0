import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepsize as ss
from tests.jobs import learning, least_squares, octaves_off, tried, valley


@pytest.mark.parametrize("drift", [0, -0.5, -1])
def test_any_best_peak_is_found_and_carried_to_the_full_length(drift):
    """A parabola is no valley of the model's own form, so one search of the nine may stray."""
    results = {best: ss.tune(valley(best, drift), 2000) for best in np.geomspace(1e-7, 0.1, 9)}
    assert sum(octaves_off(result, best) < 1 for best, result in results.items()) >= 8
    assert sum(result.interval[0] <= best <= result.interval[1] for best, result in results.items()) >= 8
    assert np.median([math.log2(result.drift) for result in results.values()]) == pytest.approx(drift, abs=0.3)
    assert all(result.schedule == ss.linear(result.peak, warmup="20%").over(2000) for result in results.values())


@settings(max_examples=25)
@given(st.integers(200, 10**7), st.floats(0.3, 30), st.sampled_from([1, 2, 3, 8, 64]), st.floats(-23, 3))
def test_the_budget_is_never_exceeded(steps, budget, workers, octave):
    train, asked = valley(2**octave, steps=steps), []
    with ss.Search(steps, budget, workers=workers) as search:
        while trials := search.ask():
            asked += trials
            for trial in trials:
                search.tell(trial, train(trial))
    assert sum(trial.steps for trial in asked) <= budget * steps + 1e-6
    assert all(trial.steps <= steps and trial.schedule(trial.steps) == 0 for trial in asked)
    assert search.result().cost == sum(trial.steps for trial in asked) / steps


def test_it_comes_within_reach_of_a_grid_of_full_runs():
    def full_run(peak):
        return least_squares(ss.Trial(ss.linear(peak, warmup="20%").over(2000)))

    result = ss.tune(least_squares, 2000)
    assert full_run(result.peak) < 1.25 * min(full_run(2.0**octave) for octave in range(-5, 2))


def test_a_hopeless_trial_is_stopped_and_counts_as_divergence():
    result = ss.tune(least_squares, 4000, start=8)
    diverged = [trial for trial in result.trials if trial.diverged]
    assert diverged
    assert all(trial.peak > 2 and trial.updates < trial.steps for trial in diverged)


def test_it_stays_clear_of_the_edge():
    result = ss.tune(valley(1, edge=0.01), 2000)
    assert 0.01 / 8 < result.peak < 0.008


def test_a_wrecked_model_with_a_lucky_score_is_not_followed():
    def fine_tune(trial):
        noise = np.random.default_rng(trial.number)
        learnt = max(1 - 60 / trial.steps, 0) * math.exp(-(math.log2(trial.peak / 6e-4) ** 2) / 8)
        for t in range(trial.steps):
            trial.report(1.6 + 0.01 * (-1) ** t + (min(200 * trial.peak**1.5, 1) - learnt) * t / trial.steps)
        return 0.18 + learnt + (noise.uniform(0, 0.05) if trial.peak > 0.01 else 0)

    assert octaves_off(ss.tune(fine_tune, 300, maximize=True), 6e-4) < 2.5


def test_a_loss_that_rises_as_the_job_learns_does_no_harm():
    def adversarial(trial):
        for t in range(trial.steps):
            trial.report(0.7 + 0.01 * (-1) ** t + min(trial.peak * t * 100, 0.5))
        return valley()(trial)

    assert octaves_off(ss.tune(adversarial, 2000), 3e-3) < 1.5


def test_a_network_that_dies_marks_the_edge_like_one_that_diverges():
    def train(trial):
        return 2.3 if trial.peak > 0.6 else 2.3 / (1 + (trial.peak * trial.steps) ** 0.5)

    assert 0.1 < ss.tune(train, 2000).peak < 0.5


@pytest.mark.parametrize("start", [None, 1e-6])
def test_noise_in_the_scouting_runs_seldom_strands_the_search(start):
    def search(seed):
        def accuracy(trial):
            learnt = max(1 - 60 / trial.steps, 0) * math.exp(-(math.log2(trial.peak / 3e-3) ** 2) / 20)
            return 0.5 + 0.4 * learnt + 0.01 * np.random.default_rng([seed, trial.number]).normal()

        return ss.tune(accuracy, 2000, maximize=True, start=start)

    assert sum(octaves_off(search(seed), 3e-3) < 1.5 for seed in range(5)) >= 4


@pytest.mark.parametrize(("scale", "shift"), [(1, -100), (1e-6, 0), (1e4, 3e5), (-1, 0)])
def test_shifting_or_scaling_the_scores_changes_nothing_where_losses_are_reported(scale, shift):
    def train(trial):
        for t in range(trial.steps):
            trial.report(2.3 - 2 * learning()(trial) * (t / trial.steps) ** 0.1)
        return 5 - 2 * learning()(trial)

    plain = ss.tune(train, 1000, maximize=False)
    moved = ss.tune(lambda trial: scale * train(trial) + shift, 1000, maximize=scale < 0)
    assert (moved.peak, moved.interval) == (plain.peak, plain.interval)


def test_a_seed_decides_the_search():
    assert tried(ss.tune(least_squares, 500, seed=1)) == tried(ss.tune(least_squares, 500, seed=1))
    assert tried(ss.tune(least_squares, 500, seed=1)) != tried(ss.tune(least_squares, 500, seed=2))


def test_a_score_in_a_dict_is_chosen_by_name():
    def train(trial):
        return {"loss": 0.0, "eval_accuracy": -valley()(trial)}

    assert octaves_off(ss.tune(train, 2000, metric="eval_accuracy"), 3e-3) < 1
    with pytest.raises(ValueError, match="did you mean 'eval_accuracy'"):
        ss.tune(train, 2000, metric="eval_acuracy")
    with pytest.raises(ValueError, match="metric="):
        ss.tune(train, 2000)


def test_a_metric_that_short_runs_cannot_move_is_still_tuned():
    def accuracy(trial):
        learnt = max(1 - 60 / trial.steps, 0) * math.exp(-(math.log2(trial.peak / 3e-5) ** 2) / 20)
        return round(0.5 + 0.4 * learnt, 2)

    assert octaves_off(ss.tune(accuracy, 2000, maximize=True), 3e-5) < 1.5


@pytest.mark.parametrize(
    ("score", "reason"),
    [
        (lambda trial: trial.peak * math.inf, "every trial diverged"),
        (lambda trial: 0 * trial.peak + 1 / trial.steps, "the same at every peak"),
        (lambda trial: trial.peak, "maximize=True"),
        (
            lambda trial: valley()(trial) if trial.steps < 100 else trial.peak * math.nan,
            "although shorter ones did not",
        ),
    ],
)
def test_a_search_that_shows_nothing_says_so(score, reason):
    with pytest.warns(UserWarning, match=reason):
        result = ss.tune(score, 2000)
    assert not result.conclusive
    assert result.peak is result.schedule is result.interval is None
    assert str(result).startswith("Inconclusive")


def test_a_peak_is_hardly_ever_named_where_the_rate_has_no_effect(recwarn):
    noise = np.random.default_rng(0)
    results = [ss.tune(lambda t: 0 * t.peak + t.steps**-0.3 + 0.02 * noise.normal(), 2000) for _ in range(25)]
    assert sum(result.conclusive for result in results) <= 1
    assert sum("at random" in str(result) for result in results) > 15


def test_a_script_that_scores_only_now_and_then_is_stopped_early():
    def train(trial):
        scored_at = trial.steps // 250 * 250
        return valley()(trial) if scored_at else 4.1832 + 0 * trial.peak

    with pytest.warns(UserWarning, match="Score the model at the end"):
        result = ss.tune(train, 2000)
    assert result.cost < 0.2


def test_a_slow_start_is_tried_at_high_peaks_although_short_runs_prefer_low_ones():
    def train(trial):
        bias = 0.004 * math.exp(-(math.log2(trial.peak / 2e-4) ** 2) / 8)
        return 2.3 - bias - 1.8 * learning(0.02, start=300)(trial) + (trial.peak / 0.5) ** 2

    assert octaves_off(ss.tune(train, 2000), 0.02) < 2


def overfitting(passes):
    """The best peak holds until the tenth pass through the data, and then halves with each doubling of the length."""

    def train(trial):
        excess = max(passes * trial.steps / 4000 / 10, 1)
        return 2.3 - 2 * learning(0.01 / excess)(trial)

    return train


def test_the_passes_through_the_data_foretell_overfitting_that_no_trial_reaches():
    told, untold = (ss.tune(overfitting(120), 4000, 0.3, steps_per_epoch=epoch) for epoch in (33, None))
    assert octaves_off(told, 0.01 / 12) < 1.25 < octaves_off(untold, 0.01 / 12)
    assert octaves_off(ss.tune(overfitting(1), 4000, 0.3, steps_per_epoch=4000), 0.01) < 1.25


def test_a_job_can_tell_its_trial_what_the_search_was_not_told():
    def train(trial):
        trial.steps_per_epoch, trial.present_peak = 33, 1e-6
        return overfitting(120)(trial)

    result = ss.tune(train, 4000, 0.3)
    assert octaves_off(result, 0.01 / 12) < 1.5
    assert 1e-7 < result.trials[2].peak < 1e-5


def test_the_users_own_rate_saves_scouts():
    def scouts(result):
        return sum(trial.steps <= result.trials[0].steps for trial in result.trials)

    def train(trial):
        return 2.3 - 2 * learning(1e-5)(trial)

    assert scouts(ss.tune(train, 2000, start=5e-6)) < scouts(ss.tune(train, 2000))


@pytest.mark.parametrize(("epochs", "budget", "epoch"), [(30, 1.5, None), (5, 2, None), (12, 1.5, 250)])
def test_trials_can_be_whole_epochs(epochs, budget, epoch):
    seen = []

    def train(trial):
        seen.append(trial.epochs)
        assert trial.steps == trial.epochs * (epoch or 1)
        return 2.3 - 2 * learning()(ss.Trial(ss.constant(trial.peak).over(250 * trial.epochs)))

    result = ss.tune(train, epochs * (epoch or 1), budget, whole_epochs=True, steps_per_epoch=epoch)
    assert sum(seen) <= budget * epochs
    assert max(seen) > 1
    assert octaves_off(result, 3e-3) < 2
    assert result.trial().epochs == epochs


def test_too_few_epochs_name_the_budget_that_would_do():
    with pytest.raises(ValueError, match=r"needs 10 epochs.*budget=2\."):
        ss.tune(valley(), 5, whole_epochs=True)


def test_the_highest_peak_is_never_exceeded():
    result = ss.tune(lambda trial: 2.3 - 2 * learning(0.1)(trial), 2000, max_peak=0.00237)
    assert max(result.interval[1], *(trial.peak for trial in result.trials)) <= 0.00237
    assert result.peak > 0.0015
    assert "max_peak=0.00237 may be holding it down" in str(result)


def test_the_users_recipe_is_kept_and_its_absolute_lengths_shrink():
    seen = []

    def train(trial):
        seen.append((trial.steps, trial.schedule.warmup_steps, trial.schedule(trial.steps) / trial.peak))
        return valley()(trial)

    result = ss.tune(train, 2000, schedule=ss.cosine(1, warmup=200, floor=0.1))
    assert result.schedule == ss.cosine(result.peak, warmup=200, floor=result.peak * 0.1).over(2000)
    assert all(warmup == math.ceil(steps / 10) and end == pytest.approx(0.1) for steps, warmup, end in seen)


def test_a_fixed_floor_bounds_the_peaks_tried():
    assert min(trial.peak for trial in ss.tune(valley(), 2000, schedule="cosine(floor=1e-5)").trials) >= 1e-5


def test_recipes_are_compared_each_at_its_own_best_peak():
    def train(trial):
        return valley(0.1)(trial) - 0.3 if isinstance(trial.schedule, ss.wsd) else valley(1e-4)(trial)

    result = ss.tune(train, 2000, budget=3, schedule=["cosine", "wsd"])
    (first, _), (second, _) = result.candidates
    assert (type(first), type(second), result.schedule) == (ss.wsd, ss.cosine, first)
    assert [math.log2(first.peak / 0.1), math.log2(second.peak / 1e-4)] == pytest.approx([0, 0], abs=1)
    assert result.cost <= 3


@pytest.mark.parametrize("start", [3e-3, 1e-8, 30])
def test_a_guess_need_not_be_close(start):
    assert octaves_off(ss.tune(valley(), 2000, start=start), 3e-3) < 1


def test_a_dry_run_runs_nothing_and_foretells_the_search(tmp_path):
    plan = ss.tune(pytest.fail, 2000, dry_run=True, journal=tmp_path / "journal")
    assert 1.4 < plan.cost <= 1.5
    assert not list(tmp_path.iterdir())
    assert plan.rows[-1][1] == pytest.approx(ss.tune(valley(), 2000).trials[-1].steps, rel=0.2)


@pytest.mark.parametrize("options", [{"steps": 10}, {"steps": 100, "budget": 0.3}, {"steps": 0}, {"steps": 99.5}])
def test_too_few_steps(options):
    with pytest.raises(ValueError, match=r"steps|budget="):
        ss.tune(valley(), **options)


def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    name = "<script>$\\x$</script>"
    result = ss.tune(lambda trial: {name: least_squares(trial)}, 500, metric=name)
    result.save(tmp_path / "report.html")
    result.save(tmp_path / "schedule.yaml")
    page = (tmp_path / "report.html").read_text()
    assert f"peak of {result.peak:g}" in page
    assert "nine times in ten" in page
    assert page.count("<svg") == 3 + len({trial.steps for trial in result.trials if trial.peak > 1e-9})
    assert "<script" not in page
    assert "src=" not in page
    assert ss.load(tmp_path / "schedule.yaml") == result.schedule
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["peak"] == result.peak


def test_the_plot_shows_the_untrained_score_as_a_level():
    result = ss.tune(least_squares, 500)
    ax = result.plot()
    (level,) = (line for line in ax.lines if line.get_label() == "untrained")
    assert level.get_ydata()[0] == min(result.trials, key=lambda trial: trial.peak).score
    assert ax.get_xscale() == "log"
    assert ax.get_xlim()[0] > 1e-7


def test_a_callable_objects_other_methods_are_left_alone(tmp_path):
    class Experiment:
        def __call__(self, trial):
            return math.log(trial.peak / 0.01) ** 2

        def close(self):
            raise AssertionError("Only its owner may close it.")

        identity = unwatch = close

    assert ss.tune(Experiment(), 1000, journal=tmp_path / "journal.jsonl").conclusive
