"""Whole searches with other settings, on jobs whose best values are known."""

import json
import math
import pickle

import pytest

import stepsize as ss
from stepsize.search.journal.file import read
from stepsize.trials import TrialNotObeyedError
from tests.jobs import learning, octaves_off

TODAY = {"width": 1.0, "idle": 0.5}


def base(trial, best=3e-3):
    return 2.3 - 1.8 * learning(best)(trial)


def job(trial):
    """Its width is best at 6, and its other setting does nothing."""
    return base(trial) + 0.02 * math.log2(trial.values["width"] / 6) ** 2 + 0 * trial.values["idle"]


def asked(result):
    return [(trial.peak, trial.steps, trial.values) for trial in result.trials]


@pytest.fixture(scope="module")
def result():
    return ss.tune(job, 2000, also=TODAY)


def test_it_finds_the_value_that_matters_and_keeps_the_other(result):
    assert abs(math.log2(result.values["width"] / 6)) < 1
    assert result.values["idle"] == 0.5
    assert octaves_off(result, 3e-3) < 1
    assert 3 < result.cost <= 3.5
    assert ss.tune(job, 2000, also=TODAY, dry_run=True).cost == pytest.approx(result.cost, abs=0.3)


def test_it_says_what_each_setting_gained_and_how_surely(result):
    width, idle = result.effects.values()
    assert 1 / 4 < width.gain / (0.02 * math.log2(6) ** 2) < 1.5
    assert width.chance > 0.8 > idle.chance
    assert width.interval[0] < 6 < width.interval[1]
    assert f"width: use {width.value:g} in place of 1." in str(result)
    assert "idle: keep 0.5." in str(result)


def test_the_full_run_has_the_values_and_the_result_is_plain_data(result):
    assert result.trial().values == result.values == json.loads(json.dumps(result.to_dict()))["values"]
    assert result.trial().schedule == result.schedule == ss.linear(result.peak, warmup="20%").over(2000)
    assert pickle.loads(pickle.dumps(result.trial())).values == result.values


def test_the_report_plots_each_setting(result, tmp_path):
    result.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("gain in the full run") == 2
    assert "<th>width</th><th>idle</th>" in page


def test_a_score_that_is_maximised_gains_the_same_way():
    found = ss.tune(lambda trial: {"accuracy": 1 - job(trial) / 2.5}, 2000, also=TODAY)
    assert abs(math.log2(found.values["width"] / 6)) < 1
    assert found.effects["width"].gain > 0


def test_a_best_value_that_drifts_with_the_length_is_not_taken_from_short_runs():
    def train(trial):
        best = min((trial.steps / 2000) ** -1.5, 16)
        return base(trial) + 0.01 * math.log2(trial.values["width"] / best) ** 2

    found = ss.tune(train, 2000, also={"width": 1.0})
    assert found.conclusive
    assert found.values["width"] < 5  # The short trials are best at 16, and the longest at 4.


@pytest.mark.parametrize(
    "use", [lambda values: {**values}, dict, lambda values: values.get("width"), json.dumps, lambda v: v.copy()]
)
def test_every_way_of_reading_a_setting_counts(use):
    assert ss.tune(lambda trial: (use(trial.values), base(trial))[1], 200, 0.8, also={"width": 1.0}).conclusive


def test_a_setting_that_is_never_read_stops_the_search_at_its_first_trial():
    with pytest.raises(TrialNotObeyedError, match=r"never read trial.values\['idle'\]"):
        ss.tune(lambda trial: base(trial) * trial.values["width"] * ("idle" in trial.values), 2000, also=TODAY)
    with pytest.raises(TrialNotObeyedError, match=r"never read trial\.schedule, so .* same warmup"):
        ss.tune(base, 2000, also=["warmup"])
    with pytest.raises(KeyError, match="did you mean 'width'"):
        ss.tune(lambda trial: trial.values["widht"], 2000, also=TODAY)


def test_the_warm_up_is_the_schedules_own():
    def train(trial):
        share = trial.schedule.warmup_steps / trial.steps
        assert share == pytest.approx(trial.values["warmup"], abs=1.01 / trial.steps)
        return base(trial) + 0.03 * math.log2((share + 1e-3) / 0.3) ** 2

    found = ss.tune(train, 4000, schedule="cosine(warmup=200)", also=["warmup"])
    assert found.effects["warmup"].today == 0.05
    assert 0.15 <= found.values["warmup"] <= 0.6
    assert found.schedule == ss.cosine(found.peak, warmup=f"{100 * found.values['warmup']:g}%").over(4000)


@pytest.mark.parametrize("whole_epochs", [False, True])
def test_another_batch_size_takes_the_same_samples_and_is_costed_by_them(whole_epochs):
    samples = []

    def train(trial):
        size = trial.values["batch_size"]
        samples.append(size * trial.steps)
        assert trial.steps_per_epoch == math.ceil(3200 / size)
        peak, share = trial.peak / math.sqrt(size / 64), samples[-1] / 128_000
        return 2.3 - 1.8 * share**0.1 / (1 + math.log2(peak / 3e-3) ** 2 / 30) + 0.1 * math.log2(size / 24) ** 2

    found = ss.tune(train, 2000, 3, also={"batch_size": 64}, steps_per_epoch=50, whole_epochs=whole_epochs)
    size = found.values["batch_size"]
    assert 16 <= size < 50
    assert samples == pytest.approx([64 * trial.steps for trial in found.trials], rel=0.05)
    assert found.cost == pytest.approx(sum(samples) / 128_000, rel=0.02)
    assert found.schedule == ss.linear(found.peak, warmup="20%").over(found.schedule.total)
    assert found.schedule.total == pytest.approx(128_000 / size, rel=0.02)


def test_a_warm_up_in_updates_keeps_its_share_at_another_batch_size():
    settings = ss.Search(1000, schedule="cosine(warmup=100)", also={"batch_size": 64}).settings
    schedule = settings.trial(0, 1.0, {"batch_size": 16}).schedule
    assert (schedule.total, schedule(200), schedule(400)) == (4000, pytest.approx(0.5), pytest.approx(1))


@pytest.mark.parametrize("error", [MemoryError("out of memory"), ValueError("too wide")])
def test_values_at_which_the_job_fails_are_avoided_and_cost_no_search(error):
    def train(trial):
        if trial.values["width"] > 3:
            raise error
        return job(trial)

    found = ss.tune(train, 2000, also=TODAY)
    failed = [trial for trial in found.trials if trial.failure]
    assert 0 < len(failed) < 4
    assert all(str(error) in trial.failure and not trial.diverged for trial in failed)
    assert 1 < found.values["width"] <= 3


def test_an_error_that_has_nothing_to_do_with_the_values_is_raised():
    def train(trial):
        if trial.number > 15:
            raise OSError("the disk is full")
        return job(trial)

    with pytest.raises(OSError, match="disk is full"):
        ss.tune(train, 2000, also=TODAY)


def test_no_setting_is_tried_if_the_peaks_search_is_inconclusive():
    with pytest.warns(UserWarning, match="inconclusive"):
        found = ss.tune(lambda trial: 0 * job(trial) + 1 / trial.steps, 2000, also=TODAY)
    assert found.values == TODAY
    assert found.cost < 1.6


def test_a_journal_goes_on_to_the_same_answer_and_refuses_other_settings(result, tmp_path):
    path = tmp_path / "journal"
    for _ in range(60):
        with ss.Search(2000, also=TODAY, journal=path) as search:
            if not (trials := search.ask()):
                break
            search.tell(trials[0], job(trials[0]))
    assert (asked(search.result()), search.result().values) == (asked(result), result.values)
    assert read(path).settings.today == TODAY
    with pytest.raises(ss.JournalError, match=r"also=\{'width'"):
        ss.Search(2000, also={"width": 1.0}, journal=path)


def test_workers_get_the_values():
    found = ss.tune(job, 2000, also=TODAY, workers=2)
    assert abs(math.log2(found.values["width"] / 6)) < 1.3


def test_spare_workers_buy_wider_rounds():
    def wall_time(workers):
        with ss.Search(2000, 12, also={f"x{i}": 1.0 for i in range(8)}, workers=workers) as search:
            rounds = []
            while trials := search.ask():
                rounds.append(math.ceil(len(trials) / workers) * trials[0].steps)
                for trial in trials:
                    search.tell(trial, base(trial))
        return sum(rounds)

    assert wall_time(32) < 0.9 * wall_time(8) < 0.9 * wall_time(2) / 2
