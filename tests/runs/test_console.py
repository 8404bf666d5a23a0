"""Console logs in the habits of common trainers, and verdicts that suit the kind of run."""

import json
import math

import numpy as np
import pytest

import stepsize as ss
from stepsize.runs import audit, read

STEPS = range(10, 1001, 10)
RATE = ss.cosine(4e-4, warmup=100).over(1000)


def loss(t):
    return 2 + 3 * math.exp(-t / 200)


SETTINGS = "learning_rate = 0.0004\nmin_lr = 0\nmax_iters = 1000\nloss = dict(type='CrossEntropy', loss_weight=1.0)\n"
LINES = {
    "bare": lambda t: f"iter {t}: loss {loss(t):.4f}, lr {RATE(t):.4e}, time 41.00ms",
    "logger": lambda t: (
        f"12:00:{t % 60:02} - INFO - Iter(train) [{t:4}/1000]  lr: {RATE(t):.4e}  eta: 0:01:00  loss: {loss(t):.4f}"
    ),
    "table rules": lambda t: (
        f" iteration {t:8}/    1000 | learning rate: {RATE(t):.4E} | lm loss: {loss(t):.5E} | loss scale: 8.0 |"
    ),
    "coloured": lambda t: f"\x1b[31mstep: {t:,}  \x1b[32mloss: {loss(t):8.4f}\x1b[0m  lr={RATE(t):.4e}",
    "in epochs": lambda t: (
        f"Epoch: [{(t - 1) // 200}][{(t - 1) % 200 + 1}/200]\tLoss {loss(t):.4f} (3.1)\tLR: {RATE(t):.4e}"
    ),
    "dicts": lambda t: (
        f" {t // 10}%|{'█' * (t // 100):10}| {t}/1000 [00:05<00:45, 9.9it/s]\r"
        + str({"loss": round(loss(t), 4), "learning_rate": RATE(t), "epoch": round(t / 300, 2)})
    ),
}


def saved(folder, lines, name="train.log"):
    (path := folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


@pytest.mark.parametrize("style", LINES)
@pytest.mark.parametrize("count", [12, 100])
def test_each_habit_gives_the_same_run(style, count, tmp_path):
    run = read(saved(tmp_path, [SETTINGS, *map(LINES[style], STEPS[:count]), "Saving a checkpoint to out/1000"]))
    assert run.loss.steps.tolist() == run.steps.tolist() == list(STEPS[:count])
    assert run.loss.values == pytest.approx([loss(t) for t in STEPS[:count]], rel=1e-4)
    assert run.rates == pytest.approx(RATE(run.steps), rel=1e-4)


def test_validation_lines_go_on_the_same_clock_and_nan_is_kept(tmp_path):
    lines = []
    for t in STEPS:
        lines.append(f"iter {t}: loss {loss(t) if t < 900 else math.nan:.4f}, time 41.00ms")
        lines += [f"step {t}: train loss 5.0, val loss {loss(t) + 1:.4f}", "Test: [3/7]\tLoss 9.5"] * (t % 250 == 0)
    run = read(saved(tmp_path, lines))
    assert run.validation["val loss"].steps.tolist() == [250, 500, 750, 1000]
    assert run.loss.values[:89] == pytest.approx([loss(t) for t in STEPS[:89]], rel=1e-4)
    assert [(finding.kind, finding.step) for finding in audit(run).findings] == [("divergence", 900)]


def test_what_keras_prints(tmp_path, capsys):
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(64, 2))
    history = model.fit(x, x[:, :1], epochs=8, batch_size=8, validation_data=(x, x[:, :1]), verbose=1).history
    run = read(saved(tmp_path, [capsys.readouterr().out]))
    assert run.validation["val_loss"].values == pytest.approx(history["val_loss"], abs=1e-4)
    assert run.loss.values[-1] == pytest.approx(history["loss"][-1], abs=1e-4)
    assert run.planned == run.last_step


def test_names_that_tell_nothing_are_listed_and_can_be_given(tmp_path):
    path = saved(tmp_path, [f"tick {t} | eta {RATE(t):.4e} | J {loss(t):.4f}" for t in STEPS])
    with pytest.raises(ValueError, match=r"--rate, --loss.*'tick'"):
        read(path)
    assert read(path, step="tick", rate="eta", loss="J").loss.steps.tolist() == list(STEPS)


def test_a_table_whose_rows_read_like_printed_lines_is_a_table(tmp_path):
    lines = ["note,step,lr,loss", *(f"lr=0.5 loss: 7,{t},{RATE(t)},{loss(t)}" for t in STEPS)]
    assert read(saved(tmp_path, lines)).loss.values.tolist() == pytest.approx([loss(t) for t in STEPS])


def test_a_download_from_tensorboard_is_named_by_its_file(tmp_path):
    lines = ["Wall time,Step,Value", *(f"{1.7e9 + t},{t},{loss(t)}" for t in STEPS)]
    assert read(saved(tmp_path, lines, "run-a-tag-train_loss.csv")).loss.name == "train_loss"


def verdict(folder, rows):
    return audit(saved(folder, map(json.dumps, rows), "log.jsonl"))


def kinds(found):
    return [finding.kind for finding in found.findings]


def test_several_clocks_and_a_total_in_every_row(tmp_path):
    rate = ss.linear(4e-4).over(1000)
    rows = [{"step": t, "train_step": t, "steps": t % 300, "total_steps": 1000, "lr": rate(t)} for t in STEPS[:80]]
    assert kinds(found := verdict(tmp_path, rows)) == ["unfinished"]
    assert (found.run.last_step, "No column looks like a loss" in str(found)) == (800, True)


def test_a_leap_that_never_comes_back_is_divergence(tmp_path):
    losses = [3.2 + 8 * math.exp(-t / 50) if t < 700 else 5.7 + 0.7 * math.exp((700 - t) / 80) for t in STEPS]
    assert kinds(verdict(tmp_path, [{"step": t, "loss": x} for t, x in zip(STEPS, losses, strict=True)])) == [
        "divergence"
    ]


def test_a_policys_loss_may_grow_from_zero_but_not_go_to_nan(tmp_path):
    rows = [{"step": t, "loss": 1e-5 * (t - 9), "reward": t / 1000} for t in STEPS]
    assert "No faults found in the loss (only NaN" in str(verdict(tmp_path, rows))
    assert kinds(verdict(tmp_path, [*rows, *({"step": t, "loss": math.nan} for t in (1010, 1020))])) == ["divergence"]


def test_a_cost_is_a_loss(tmp_path):
    assert kinds(
        verdict(tmp_path, [{"step": t, "training_cost": loss(t) if t < 500 else math.nan} for t in STEPS])
    ) == ["divergence"]


@pytest.mark.parametrize("habit", ["the mean of each epoch", "an epoch late"])
def test_rows_that_do_not_give_the_rate_at_their_epochs_start(habit, tmp_path):
    schedule = ss.cosine(1e-3, warmup=5).over(100)
    fine = ss.cosine(1e-3, warmup=500).over(10_000)(np.arange(10_000)).reshape(100, 100).mean(1)
    rates = fine.tolist() if "mean" in habit else [schedule(max(epoch - 1, 0)) for epoch in range(100)]
    found = verdict(
        tmp_path, [{"train_lr": rate, "train_loss": loss(10 * e), "epoch": e} for e, rate in enumerate(rates)]
    )
    assert (found.schedule, found.findings) == (schedule, ())
