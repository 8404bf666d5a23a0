"""`sizes=`, on jobs whose best peak is a known power of the size."""

import json
import math
import sys

import pytest

import stepsize as ss
from stepsize.search.journal.file import JournalMismatchError

SIZES = {"tiny": 1e6, "small": 4e6, "base": 1.6e7, "xl": 2.56e8}


def best_peak(parameters, power=-0.5):
    return 0.01 * (parameters / 1e6) ** power


def score(trial, power=-0.5, sizes=SIZES):
    distance = math.log2(trial.peak / best_peak(sizes[trial.size], power))
    height = 0.03 * ((2**-distance - 1) + (2**distance - 1))
    return 4 - (2 - trial.steps**-0.3) * (sizes[trial.size] / 1e6) ** 0.02 / (1 + height)


def octaves_off(peak, power=-0.5):
    return abs(math.log2(peak / best_peak(SIZES["xl"], power)))


def ask_and_tell(seconds, **options):
    with ss.Search(20_000, sizes=SIZES, **options) as search:
        while trials := search.ask():
            for trial in trials:
                search.tell(trial, score(trial), seconds(trial))
        return search.result()


@pytest.mark.parametrize("power", [-0.7, -0.35])
def test_the_peak_is_carried_by_the_power_that_the_sizes_show(power):
    result = ss.tune(lambda trial: score(trial, power), 20_000, sizes=SIZES)
    assert octaves_off(result.peak, power) < 0.6
    assert result.interval[0] < best_peak(SIZES["xl"], power) < result.interval[1]
    assert math.log2(result.size_drift.value) == pytest.approx(power, abs=0.12)
    assert result.trial().size == "xl"
    assert "changes by a factor" in str(result)


def test_no_drift_is_found_where_there_is_none_and_said():
    result = ss.tune(lambda trial: score(trial, power=0), 20_000, sizes=SIZES)
    assert octaves_off(result.peak, power=0) < 0.6
    assert "does not drift with the size" in str(result)


def test_the_default_budget_grows_where_small_models_save_little_time():
    by_parameters = ask_and_tell(lambda trial: trial.steps * SIZES[trial.size] / SIZES["xl"])
    all_alike = ask_and_tell(lambda trial: trial.steps)
    assert by_parameters.cost <= 0.5
    assert 1 < all_alike.cost <= 1.5 + 1e-6


def test_a_size_costs_its_share_of_the_parameters():
    result = ss.tune(score, 20_000, budget=0.1, sizes=SIZES)
    paid = sum(trial.updates * SIZES[trial.size] for trial in result.trials) / (20_000 * SIZES["xl"])
    assert 0.07 < paid <= 0.1
    assert result.cost == pytest.approx(paid)
    assert result.updates > 20_000


def test_or_its_share_of_the_time_if_that_is_more():
    def seconds(trial):  # Small models leave a device idle.
        return 1 + trial.steps * (0.01 + 0.03 * SIZES[trial._size] / SIZES["xl"])

    result = ask_and_tell(seconds, budget=0.5)
    assert 0.35 < result.seconds / (1 + 20_000 * 0.04) < 0.53
    assert result.cost == pytest.approx(result.seconds / (1 + 20_000 * 0.04), rel=0.05)
    assert octaves_off(result.peak) < 1


def test_the_interval_widens_with_the_distance_carried():
    def width(target):
        sizes = SIZES | {"xl": target}
        result = ss.tune(lambda t: score(t, sizes=sizes), 20_000, 8e7 / target, sizes=sizes, max_size="base")
        assert "xl" not in {trial.size for trial in result.trials}
        assert result.interval[0] < best_peak(target) < result.interval[1]
        return math.log2(result.interval[1] / result.interval[0])

    assert width(2e10) > 1.5 * width(6e7)


def test_a_size_that_lacks_memory_is_done_without_and_any_other_error_is_raised():
    def train(trial, error):
        if trial.size == "xl":
            raise error
        return score(trial)

    result = ss.tune(lambda trial: train(trial, MemoryError("no room")), 20_000, sizes=SIZES)
    assert [trial.size for trial in result.trials if trial.failure][:1] == ["xl"]
    assert octaves_off(result.peak) < 1
    assert "Size xl did not run here" in str(result)
    with pytest.raises(KeyError):
        ss.tune(lambda trial: train(trial, KeyError("xl")), 20_000, sizes=SIZES)


def test_other_settings_are_tuned_on_a_smaller_model_and_carried():
    def train(trial):
        return score(trial) + 0.03 * math.log2(trial.values["width_of_noise"] / 8) ** 2

    result = ss.tune(train, 20_000, sizes=SIZES, also={"width_of_noise": 1.0})
    assert 3 < result.values["width_of_noise"] < 20
    assert octaves_off(result.peak) < 1
    assert {trial.size for trial in result.trials if trial.purpose == "settings"} == {"base"}


def test_labels_of_any_kind_reach_the_job_through_workers_and_a_journal(tmp_path):
    sizes = {(8, 1): 1e6, (16, 2): 8e6, (64, 4): 1e8}

    def train(trial):
        return score(trial, sizes=sizes)

    first = ss.tune(train, 2000, sizes=sizes, journal=tmp_path / "j.jsonl", workers=2)
    again = ss.tune(train, 2000, sizes=sizes, journal=tmp_path / "j.jsonl", workers=2)
    assert (again.trials, again.peak, again.trial().size) == (first.trials, first.peak, (64, 4))
    with pytest.raises(JournalMismatchError, match="sizes="):
        ss.tune(train, 2000, sizes=sizes | {(64, 4): 2e8}, journal=tmp_path / "j.jsonl")


def test_a_job_must_read_its_size():
    with pytest.raises(ss.TrialNotObeyedError, match=r"never read trial\.size"):
        ss.tune(lambda trial: trial.peak, 2000, sizes=SIZES)


def test_a_command_takes_the_size(tmp_path):
    command = ss.Command(
        [sys.executable, "-c", "print(len('{size}'))", "{peak}", "{steps}"], writes_nothing=True, folder=tmp_path
    )
    with ss.Search(2000, sizes=SIZES) as search:
        trial = search.ask()[0]
        with command.searched():
            assert command(trial) == len("tiny")
        with pytest.raises(ValueError, match=r"no \{size\}"):
            ss.Command([sys.executable, "{peak}", "{steps}"], writes_nothing=True, folder=tmp_path)(
                search.trial(trial.number)
            )


def test_the_plan_shows_the_sizes_within_the_budget():
    plan = ss.tune(score, 20_000, sizes=SIZES, dry_run=True)
    assert plan.sizes[0] == "tiny"
    assert len(set(plan.sizes)) > 1
    assert 0.3 < plan.cost <= 0.5


def test_the_report_draws_the_way_up(tmp_path):
    result = ss.tune(score, 20_000, sizes=SIZES)
    result.save(tmp_path / "report.html")
    assert "From the smaller models" in (tmp_path / "report.html").read_text()
    assert json.loads(json.dumps(result.to_dict()))["sizes"] == SIZES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": ["small", "large"]}, "by a label"),
        ({"sizes": {"small": None, "large": 1e9}}, "give their count"),
        ({"sizes": {"a": 1e6, "b": 1e6}}, "as many parameters"),
        ({"sizes": {n: 2**n for n in range(1, 14)}}, "at most 12"),
        ({"sizes": SIZES, "max_size": "bas"}, "did you mean 'base'"),
    ],
)
def test_bad_sizes_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ss.Search(1000, **options)


def test_the_drawn_trend_ends_at_the_advice_where_runs_break_down_before_the_bottom():
    def train(trial):
        return math.nan if trial.peak > best_peak(SIZES[trial.size]) / 4 else score(trial)

    result = ss.tune(train, 20_000, sizes=SIZES)
    _, low, _, high = min(result._inferred()["trend"]["band"], key=lambda row: abs(row[0] - SIZES["xl"]))
    assert (low, high) == pytest.approx(result.interval, rel=0.25)
