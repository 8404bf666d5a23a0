"""`suggest` and `past=`, on runs that follow a known law."""

import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import stepsize as ss
from stepsize.cli import app
from tests.search.also.test_sizes import SIZES, best_peak, score

SIZE, TOKENS = 1.6e9, 6.4e10


def best(size, tokens):
    """The best batch size, and the best peak at it."""
    batch = 2**18 * (tokens / 2e9) ** 0.6
    return batch, peak_at(size, batch)


def peak_at(size, batch):
    return 4e-3 * (size / 5e7) ** -0.7 * (batch / 2**18) ** 0.4


def loss(size, tokens, batch, peak):
    off, batch_off = math.log2(peak / peak_at(size, batch)), math.log2(batch / best(size, tokens)[0])
    height = 0.004 * off**2 * (1 + 0.2 * off * (off > 0)) + 0.003 * batch_off**2
    return math.nan if off > 2.5 else (1.8 + 300 * size**-0.33 + 400 * tokens**-0.28) * (1 + height)


def table(count=None, seed=0):
    grid = itertools.product((5e7, 1e8, 2e8), (2e9, 8e9), 2 ** np.arange(16, 22), 2.0 ** np.arange(-11, -4))
    runs = pd.DataFrame(grid, columns=["size", "tokens", "batch_size", "peak"])
    noise = 1 + 0.001 * np.random.default_rng(seed).standard_normal(len(runs))
    runs["loss"] = (np.array([loss(*row) for row in runs.to_numpy()]) * noise).round(5)
    return runs.sample(count, random_state=seed) if count else runs


def regret(found):
    return loss(SIZE, TOKENS, found.values["batch_size"], found.peak) / loss(SIZE, TOKENS, *best(SIZE, TOKENS)) - 1


def answer(runs, **options):
    found = ss.suggest(runs, size=SIZE, tokens=TOKENS, **options)
    return found.peak, found.values


def test_the_law_and_its_exponents_are_recovered():
    found = ss.suggest(table(), size=SIZE, tokens=TOKENS)
    assert regret(found) < 0.001
    assert found.intervals["batch_size"][0] < best(SIZE, TOKENS)[0] < found.intervals["batch_size"][1]
    assert found.exponents["peak"]["size"].value == pytest.approx(-0.7, abs=0.12)
    assert found.exponents["peak"]["tokens"].value == pytest.approx(0.6 * 0.4, abs=0.08)
    assert found.exponents["batch_size"]["tokens"].value == pytest.approx(0.6, abs=0.08)


def test_intervals_hold_from_few_runs():
    found = [ss.suggest(table(25, seed), size=8e8, tokens=1.6e10) for seed in range(12)]
    assert sum(each.interval[0] < peak_at(8e8, each.values["batch_size"]) < each.interval[1] for each in found) >= 9


def test_a_given_batch_size_is_held_and_steps_count_at_it():
    found = ss.suggest(table(), size=2e8, steps=8e9 / 2**16, given={"batch_size": 2**16})
    assert found.values == {"batch_size": 2**16}
    assert math.log2(found.peak / peak_at(2e8, 2**16)) == pytest.approx(0, abs=0.4)
    free = ss.suggest(table(), size=2e8, steps=8e9 / best(2e8, 8e9)[0])
    assert free.values["batch_size"] == pytest.approx(best(2e8, 8e9)[0], rel=0.35)


def five(**changes):
    rows = [{"size": 5e7, "tokens": 2e9, "lr": 4e-3 * 3**n} for n in range(-2, 3)]
    return [row | {"loss": loss(5e7, 2e9, 2**18, row["lr"])} | changes for row in rows]


def test_five_runs_with_one_diverged_are_enough_and_an_axis_without_runs_is_named():
    assert 2e-3 < ss.suggest(five()).peak < 6e-3
    found = ss.suggest(five(), size=2e8)
    assert found.peak < ss.suggest(five()).peak
    assert any("size rests on the prior" in note for note in found.notes)
    assert found.next_run["size"] > 5e7


def test_it_refuses_to_carry_farther_than_the_runs_support():
    with pytest.warns(UserWarning, match="anywhere from"):
        found = ss.suggest(five(), size=1e11, tokens=1e13)
    assert (found.conclusive, found.peak) == (False, None)
    with pytest.warns(UserWarning, match="all have one peak"):
        ss.suggest(five(lr=1e-3))


def test_diverged_runs_hold_the_peak_down_and_unfinished_ones_say_nothing():
    falling = [{"lr": 1e-4 * 2**n, "loss": 3 - 0.03 * n, "state": "finished"} for n in range(4)]

    def with_next(state):
        return ss.suggest([*falling, *({"lr": lr, "loss": None, "state": state} for lr in (1.6e-3, 1.7e-3, 3.2e-3))])

    assert with_next("finished").peak < 1.3e-3
    assert with_next("crashed").peak == ss.suggest(falling).peak > 1.5 * with_next("finished").peak
    assert "did not finish were left out: 3" in str(with_next("crashed"))


def test_the_next_run_is_no_far_costlier_one_and_would_narrow_the_interval():
    runs = table().query("size == 5e7 or peak == 2**-10")
    found = ss.suggest(runs, size=SIZE, tokens=TOKENS)
    assert 1e8 <= found.next_run["size"] <= 4e8
    assert found.next_run["size"] * found.next_run["tokens"] <= 2.01 * 2e8 * 8e9


def test_another_setting_is_advised():
    runs = table().query("batch_size == 2**18").drop(columns="batch_size")
    runs = pd.concat(
        runs.assign(weight_decay=wd, loss=runs.loss * (1 + 0.002 * math.log2((wd or 0.003) / 0.1) ** 2))
        for wd in (0, 0.01, 0.1, 1)
    )
    assert 0.05 < ss.suggest(runs).values["weight_decay"] < 0.2


EXPORTS = {
    "W&B": lambda runs: (
        runs.rename(columns={"peak": "learning_rate", "loss": "eval/loss", "size": "model/num_parameters"})
        .assign(Name="a, b", State="finished", Runtime=np.arange(len(runs)), seed=np.arange(len(runs)), max_steps=-1)
        .assign(**{"train/learning_rate": 0.0, "train/loss": 1.0, "train/grad_norm": np.arange(len(runs))})
        .to_csv(index=False, quoting=1)
    ),
    "MLflow": lambda runs: (
        runs.add_prefix("params.")
        .rename(columns={"params.peak": "params.lr", "params.loss": "metrics.val_loss"})
        .assign(status="FINISHED", **{"metrics.lr": 0.0})
        .to_csv()
    ),
    "Optuna": lambda runs: (
        runs.add_prefix("params_")
        .rename(columns={"params_peak": "params_lr", "params_loss": "value"})
        .assign(state="COMPLETE")
        .to_csv(index_label="number")
    ),
    "spreadsheet": lambda runs: (
        "Our sweep;;\n\n"
        + runs.assign(size=[f"{n / 1e6:g}M" for n in runs["size"]])
        .rename(columns={"peak": "Learning Rate", "loss": "Final Loss", "batch_size": "Batch Size", "size": "Params"})
        .to_csv(index=False, sep=";", decimal=",", na_rep="diverged")
    ),
    "JSON Lines": lambda runs: runs.to_json(orient="records", lines=True, double_precision=15),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_a_trackers_export_gives_the_answer_of_the_plain_table(export, tmp_path):
    (path := tmp_path / "runs.csv").write_text(EXPORTS[export](table(80)))
    assert answer(path) == answer(table(80))


def test_points_between_thousands_are_no_decimal_points(tmp_path):
    runs = table(80).assign(batch_size=lambda t: [f"{n:,}".replace(",", ".") for n in t.batch_size])
    runs.to_csv(path := tmp_path / "runs.csv", sep=";", decimal=",")
    assert answer(path) == answer(table(80))


def test_the_order_of_the_rows_and_the_direction_of_the_score_do_not_matter():
    runs = table(80)
    assert answer(runs[::-1]) == answer(runs)
    upside_down = runs.assign(loss=1 / runs.loss)
    assert answer(upside_down.rename(columns={"loss": "val_acc"})) == answer(runs)
    assert answer(upside_down.rename(columns={"loss": "value"})) == answer(runs)


def test_runs_of_several_optimizers_are_not_mixed():
    runs = pd.concat(
        [table(80).assign(optimizer="AdamW"), table(80).assign(optimizer="Muon", peak=lambda t: 10 * t.peak)]
    )
    with pytest.raises(ValueError, match="differ in optimizer"):
        answer(runs)
    assert answer(runs, given={"optimizer": "adamw"}) == answer(table(80))


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([{"alpha": 1, "loss": 2}], {}, "columns={'peak': NAME}"),
        ([{"lr": 1, "cost": 2}], {}, "metric="),
        ([{"gen_lr": 1, "disc_lr": 1, "loss": 2}], {}, "any of 'gen_lr', 'disc_lr'"),
        ([{"lr": 1, "loss": 2}], {"size": 1e9}, "how large their models are"),
        (five(), {"steps": 1000}, "pass tokens="),
        (five(), {"steps": 1, "tokens": 1}, "length once"),
        (five(loss=None, state="running"), {"metric": "loss"}, "is empty"),
        (five(loss="crashed"), {}, "No run has finished"),
        (five(), {"given": {"dropout": 0.1}}, "Unknown setting"),
        ([], {}, "no past runs"),
    ],
)
def test_what_cannot_be_read_says_how_to_mend_it(runs, options, message):
    with pytest.raises(ValueError, match=message.replace("{", r"\{")):
        ss.suggest(runs, **options)


def test_a_folder_of_training_logs(tmp_path):
    for number, row in enumerate(five()):
        schedule, steps = ss.cosine(row["lr"], warmup=20).over(200), np.arange(200)
        log = pd.DataFrame({"step": steps, "lr": schedule(steps), "loss": row["loss"] + 3 * np.exp(-steps / 15)})
        log.to_csv(tmp_path / f"run{number}.csv", index=False, na_rep="nan")
    (tmp_path / "notes.txt").write_text("Tuesday's sweep")
    found = ss.suggest(tmp_path)
    assert (found.runs, found.peak) == (5, pytest.approx(ss.suggest(five()).peak, rel=0.1))


def one_size(trial, best=0.003):
    distance = math.log2(trial.peak / best)
    return 4 - (2 - trial.steps**-0.3) / (1 + 0.03 * (2**-distance + 2**distance - 2))


def test_a_finished_search_answers_for_a_longer_run(tmp_path):
    result = ss.tune(one_size, 4000, journal=tmp_path / "search.jsonl")
    same, longer = ss.suggest(result), ss.suggest(tmp_path / "search.jsonl", steps=40_000)
    assert (same.peak, same.interval) == (result.peak, result.interval)
    assert longer.interval[0] < same.interval[0] < 0.003 < longer.interval[1]
    with pytest.raises(ValueError, match="how large its model is"):
        ss.suggest(result, size=1e9)


def test_searches_of_single_sizes_make_a_ladder():
    results = [ss.tune(score, 4000, sizes={name: SIZES[name]}) for name in ("tiny", "small", "base")]
    found = ss.suggest(results, size=SIZES["xl"])
    assert math.log2(found.peak / best_peak(SIZES["xl"])) == pytest.approx(0, abs=0.8)
    assert math.log2(ss.suggest(results, size=2e6).peak / best_peak(2e6)) == pytest.approx(0, abs=0.5)


def test_past_runs_save_most_of_a_search_and_wrong_ones_are_overruled():
    def late(trial):  # Short runs of this job want a far higher peak than the full one.
        return one_size(trial, best=0.003 / max(trial.steps / 600, 1))

    past = ss.tune(late, 4000, budget=5)
    again, cold = ss.tune(late, 4000, past=past), ss.tune(late, 4000, budget=0.5)
    assert again.cost <= 0.5
    assert abs(math.log2(again.peak / 4.5e-4)) < 0.8 < abs(math.log2(cold.peak / 4.5e-4))
    for misleading in (past, five()):
        other = ss.tune(lambda trial: one_size(trial, best=0.5), 4000, past=ss.suggest(misleading))
        assert other.interval[1] > 0.4
        assert other.peak > 0.1


def test_a_search_starts_from_a_table():
    runs = table().query("batch_size == 2**18")
    with pytest.raises(ValueError, match="several sizes"):
        ss.Search(8000, past=runs)
    with ss.Search(8000, past=runs, sizes={"mine": 1e8}) as search:
        assert search.settings.past.octave == pytest.approx(math.log2(peak_at(1e8, 2**18)), abs=0.4)


def test_the_command_line(tmp_path):
    table().assign(optimizer="adamw").to_csv(path := tmp_path / "runs.csv")
    line = ["suggest", str(path), "--size", "1.6B", "--tokens", "64e9", "--given", "optimizer=adamw"]
    done = CliRunner().invoke(app, [*line, "--json", "--plot", str(tmp_path / "plot.png")])
    assert json.loads(done.stdout)["peak"] == answer(table())[0]
    assert (tmp_path / "plot.png").stat().st_size > 10_000
    assert CliRunner().invoke(app, ["suggest", str(path), "--size", "1e30"]).exit_code == 3
    assert "--column peak=NAME" in CliRunner().invoke(app, [*line, "--column", "x=peak"]).stderr


def sweep(**columns):
    peaks = 2.0 ** np.arange(-12, -5)
    return pd.DataFrame({"lr": peaks, "steps": 1000, "loss": 3 + np.log2(peaks / 2**-9) ** 2 / 50, **columns})


def test_amounts_may_be_written_with_a_suffix():
    assert ss.suggest(table(60), size="1.6B", tokens="64B").target == {"size": SIZE, "tokens": TOKENS}


def test_steps_turn_into_tokens_only_by_a_sequence_length():
    with pytest.raises(ValueError, match="pass steps="):
        ss.suggest(sweep(batch_size=32, train_samples=50_000), tokens=1e9)
    runs = sweep(batch_size=32, max_seq_length=512)
    assert ss.suggest(runs, tokens=3000 * 32 * 512).peak == ss.suggest(runs, steps=3000).peak


@pytest.mark.parametrize("column", ["model_name_or_path", "dataset_name", "opt", "sched"])
def test_runs_of_different_jobs_are_not_pooled(column):
    tables = [sweep(**{column: kind}) for kind in ("this", "that")]
    with pytest.raises(ValueError, match=f"differ in {column}"):
        ss.suggest(pd.concat(tables))
    if "model" not in column:
        with pytest.raises(ValueError, match=f"differ in {column}"):
            ss.suggest(tables)


def test_a_gentle_run_without_a_score_did_not_diverge():
    runs = sweep()
    runs.loc[[0, 6], "loss"] = None
    found = ss.suggest(runs)
    assert (found.runs, "taken to have diverged: 1." in str(found), 2**-10 < found.peak < 2**-8) == (6, True, True)


def test_a_table_keeps_its_own_direction_when_it_starts_a_search():
    runs = sweep().rename(columns={"loss": "accuracy"})
    runs["accuracy"] = [f"{100 - 10 * loss:.2f}%" for loss in runs["accuracy"]]
    assert ss.Search(1000, past=runs, maximize=False).settings.past.octave == pytest.approx(-9, abs=0.7)


@pytest.mark.parametrize(("metric", "sign"), [("loss", 1), ("reward", -1)])
def test_a_sweep_of_one_size_and_length_is_drawn_as_its_valley(tmp_path, metric, sign):
    scores = {1e-4: 3.3, 3e-4: 3.1, 1e-3: 3.0, 3e-3: 3.08, 1e-2: 3.6, 3e-2: math.nan}
    found = ss.suggest([{"lr": lr, metric: sign * (x + luck)} for lr, x in scores.items() for luck in (0.01, 0)])
    lines = {line.get_label(): line.get_xydata() for line in found.plot().lines}
    np.testing.assert_allclose(lines["best run at each peak"], [(lr, sign * x) for lr, x in scores.items()])
    assert (lines["diverged"][0, 0], lines[f"use {found.peak:g}"][0, 0]) == (3e-2, found.peak)
    found.save(tmp_path / "sweep.svg")
    json.dumps(found.to_dict(), allow_nan=False)


def test_an_inconclusive_journal_in_a_folder_is_named(tmp_path):
    ss.tune(lambda trial: 1 / trial.steps + math.log2(trial.peak / 1e-3) ** 2, 200, journal=tmp_path / "good.jsonl")
    with pytest.warns(UserWarning, match="inconclusive"):
        ss.tune(lambda trial: trial.peak * math.nan, 200, journal=tmp_path / "bad.jsonl")
    assert "inconclusive, and were skipped: 'bad.jsonl'" in str(ss.suggest(tmp_path))


@pytest.mark.parametrize("noise", [0, 0.0003, 0.01])
def test_runs_that_show_no_effect_of_the_peak_get_no_suggestion(noise):
    tables = 2.3 + noise * np.random.default_rng(0).standard_normal((10, 18))
    with pytest.warns(UserWarning, match="no effect of the peak"):
        found = [ss.suggest([{"lr": 3.0 ** -(n % 6), "loss": x} for n, x in enumerate(own)]) for own in tables]
    assert sum(each.conclusive for each in found) <= 2


def test_a_shallow_sweep_gets_its_peak():
    found = ss.suggest([{"lr": 3.0**-n, "steps": 1000, "loss": 3 + 0.008 * (n - 2) ** 2} for n in range(5)])
    assert 1 / 27 < found.peak < 1 / 3


def valley(trial):
    return (trial.steps / 2000) ** -0.3 * (1 + 0.02 * math.log2(trial.peak / 3e-3) ** 2)


def test_a_search_takes_its_direction_from_the_past_one():
    def accuracy(trial):
        return 1 - 0.1 * valley(trial)

    again = ss.tune(accuracy, 2000, past=ss.tune(accuracy, 2000, maximize=True))
    assert again.maximize
    assert 1e-3 < again.peak < 9e-3


def test_a_setting_that_a_search_tuned_can_be_held():
    def train(trial):  # The best peak goes as the root of the batch size.
        off = math.log2(trial.peak / 3e-3) - 0.5 * (batch := math.log2(trial.values["batch_size"] / 64))
        return 3 - 2 / (1 + 0.02 * off**2 + 0.01 * batch**2)

    result = ss.tune(train, 2000, also={"batch_size": 64}, maximize=False)
    small, large = (ss.suggest(result, given={"batch_size": size}) for size in (32, 128))
    assert (small.values, large.values) == ({"batch_size": 32}, {"batch_size": 128})
    assert large.peak / small.peak == pytest.approx(2, rel=0.3)
    with pytest.raises(ValueError, match="batch_size"):
        ss.suggest(result, given={"dropout": 0.1})
