"""Habits of public training logs that can mislead a reader."""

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


@pytest.fixture
def saved(tmp_path):
    def save(lines, encoding="utf-8"):
        text = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)
        (path := tmp_path / "train.log").write_text(text, encoding=encoding)
        return path

    return save


@pytest.mark.parametrize("own_batches", [True, False])
def test_validation_rows_are_neither_resumes_nor_training_losses(own_batches, saved):
    rows = []
    for t in STEPS:
        rows.append({"mode": "train", "iter": t, "lr": RATE(t), "loss": loss(t)})
        rows += [{"mode": "val", "iter": 25 if own_batches else t, "lr": RATE(t), "loss": 9}] * (t % 250 == 0)
    run = read(saved(rows))
    assert (run.steps.tolist(), run.resumes) == (list(STEPS), ())
    assert run.loss.values == pytest.approx([loss(t) for t in STEPS])
    assert run.validation["val loss"].steps.tolist() == [250, 500, 750, 1000]


def test_summaries_of_epochs_are_no_rivals_and_fractions_are_no_steps(saved):
    lines = []
    for t in STEPS:
        lines.append(f"INFO update={t / 333:.3f} num_updates={t} lr={RATE(t):.4e} train_loss={loss(t):.4f}")
        lines += ["INFO Train Loss: 7.0, train_lr=0.5"] * (t % 250 == 0)
    run = read(saved(lines))
    assert (run.rate.name, run.loss.name, run.steps.tolist()) == ("lr", "train_loss", list(STEPS))


def test_steps_are_known_by_counting_evenly(saved):
    run = read(saved(f"s:{t} trl:{loss(t):.4f} lr:{RATE(t):.4e} secs:{t * t}" for t in STEPS))
    assert run.loss.steps.tolist() == list(STEPS)
    assert "'s'" in run.notes[0]


def test_a_bare_count_and_a_bare_split_that_falls(saved):
    run = read(saved(f"{t} {split} {loss(t):.4f}" for t in STEPS for split in ("train", "val")))
    assert run.loss.steps.tolist() == run.validation["val"].steps.tolist() == list(STEPS)
    with pytest.raises(ValueError, match="--loss"):
        read(saved(f"{t} train {1 / loss(t):.4f}" for t in STEPS))


def test_losses_without_steps_are_averaged_over_their_epoch(saved):
    lines = [f"Epoch {epoch} - loss: {10 - epoch + batch}" for epoch in range(1, 6) for batch in range(5)]
    run = read(saved([*lines, *(f"Epoch 6 - loss: {value}" for value in (1, "nan", 1))]))
    assert run.loss.values == pytest.approx([11, 10, 9, 8, 7, math.nan], nan_ok=True)


def test_validation_is_read_as_its_running_mean(saved):
    lines = []
    for t in STEPS:
        lines += [f"iter {t} Loss {loss(t):.4f} (8.0)", f"Test: [7/7] Loss 9.0 ({loss(t) + 1:.4f})"]
    run = read(saved(lines))
    assert run.loss.values == pytest.approx([loss(t) for t in STEPS], abs=1e-4)
    assert run.validation["test Loss"].values == pytest.approx(run.loss.values + 1)


def test_patience_counts_no_batches(saved):
    lines = []
    for epoch in range(1, 21):
        lines += [f"Epoch {epoch}/20 loss={loss(epoch):.4f}", f"no better ({epoch % 3}/7)"][: 1 + bool(epoch % 3)]
    run = read(saved(lines))
    assert (run.unit, run.planned, run.loss.steps.tolist()) == ("epoch", 20, list(range(1, 21)))


@pytest.mark.parametrize(("counter", "planned"), [("[{}/1000]", 30 * 1000), ("step {}/1000", None)])
def test_the_first_epoch_is_not_taken_for_the_whole_run(counter, planned, saved):
    lines = [f"Epoch 1 {counter.format(t)} Loss: {loss(t):.4f}, Base Lr: 1e-3" for t in STEPS[:30]]
    run = read(saved(["MAX_EPOCHS: 30", *lines]))
    assert (run.planned, run.rate.name) == (planned, "Base Lr")


def test_planned_epochs_are_not_planned_steps(saved):
    lines = [f"epoch: {e}/5, batch_id: {b}, loss: {loss(e)}" for e in range(5) for b in range(0, 40, 10)]
    run = read(saved(lines))
    assert (run.planned, run.loss.steps.tolist()) == (None, list(range(0, 5 * 40, 10)))


def test_a_step_logged_twice_at_even_intervals_is_no_resume(saved):
    steps = sorted([*range(1000), *range(100, 1000, 100)])
    assert read(saved({"step": t, "lr": RATE(t)} for t in steps)).resumes == ()


def test_what_powershell_redirects(saved):
    assert read(saved((f"step {t} loss {loss(t)}" for t in STEPS), "utf-16")).loss.steps.tolist() == list(STEPS)


def test_a_log_of_no_values_is_refused_as_such(saved):
    with pytest.raises(ValueError, match="No lines name a loss"):
        read(saved(["Starting", "Done"]))


def test_stairs_from_rounding_give_the_curve_behind_them(saved):
    schedule, steps = ss.cosine(1e-3).over(100_000), range(0, 10_000, 10)
    found = audit(saved(f"iter: {t}, lr: {schedule(t):.6f}" for t in steps))
    assert isinstance(found.schedule, ss.cosine)
    assert found.schedule.total == pytest.approx(100_000, rel=0.02)
    assert [finding.kind for finding in found.findings] == ["unfinished"]


def test_even_stairs_of_one_digit_are_real(saved):
    rates = [(20 - t // 50) / 1000 for t in range(0, 1000, 10)]
    found = audit(saved(f"iter: {10 * row}, lr: {rate}" for row, rate in enumerate(rates)))
    assert found.run.rates.tolist() == rates


def test_a_cut_to_less_than_the_last_decimal_is_no_zero(saved):
    schedule = ss.multistep(2e-4, warmup=500, milestones=[6000, 8000])
    found = audit(saved({"iter": t, "lr": round(schedule(t), 5)} for t in range(50, 10_000, 50)))
    assert (found.schedule, found.findings) == (schedule, ())


def test_many_stairs_name_the_family_that_they_follow(saved):
    schedule = ss.cosine(0.6, warmup=5).over(300)
    found = audit(saved({"step": t, "lr": schedule(t // 10)} for t in np.arange(0, 3000, 2).tolist()))
    assert f"Schedule: {schedule} (stepped once every 10 updates)" in str(found)
    assert found.schedule(found.run.steps) == pytest.approx(found.run.rates, abs=0.02 * 0.6)


@pytest.mark.parametrize(("warmup", "epochs"), [(5, 300), (20, 300), (5, 100)])
def test_a_cosine_over_epochs_that_runs_during_its_warmup(warmup, epochs, saved):
    def rate(epoch):
        return 0.6 * epoch / warmup if epoch < warmup else 0.3 * (1 + math.cos(math.pi * epoch / epochs))

    found = audit(saved(f"Train: {e} [{b}/125] LR: {rate(e):.3e}" for e in range(epochs) for b in (0, 50, 100, 124)))
    assert (found.stairs.every, found.findings) == (125, ())
    assert found.stairs.schedule == (ss.constant(0.6, warmup=warmup) * ss.cosine(1)).over(epochs)
    assert found.to_dict()["stairs"]["schedule"] in found.verdict


@pytest.mark.parametrize("between", [" | ", "\n"])
@pytest.mark.parametrize("names", [("3D loss", "rgb loss"), ("L1 loss", "L2 loss")])
def test_parts_without_a_total_are_summed(names, between, saved):
    first, second = names
    run = read(saved(f"step {t}\n{first}: {loss(t):.4f}{between}{second}: {1 / t:.4f}" for t in STEPS))
    assert sorted(run.loss.name.split(" + ")) == sorted(names)
    assert run.loss.values == pytest.approx([loss(t) + 1 / t for t in STEPS], abs=2e-4)
    assert "--loss" in run.notes[0]


def test_a_total_is_known_by_its_value(saved):
    run = read(saved(f"step {t} cls loss {loss(t):.4f} joint loss {loss(t) + 1:.4f} box loss 1.0" for t in STEPS))
    assert run.loss.name == "joint loss"


def test_a_running_mean_is_no_part(saved):
    assert read(saved(f"step {t} cur_loss {loss(t):.4f} avg_loss 3.0" for t in STEPS)).loss.name == "cur_loss"


def test_a_generators_loss_may_rise(saved):
    path = saved(f"step {t} Loss_D: {1 / t:.4f} Loss_G: {1 + t / 100:.4f}" for t in STEPS)
    for found in (audit(path), audit(read(path, loss="Loss_G"))):
        assert "No faults found in the loss (only NaN" in str(found)


def test_of_two_counters_the_first_is_the_epoch(saved):
    run = read(saved(f"Train: [{t // 200}/6][{t % 200}/200] loss {loss(t):.4f}" for t in STEPS))
    assert (run.loss.steps.tolist(), run.planned) == ([*STEPS], 6 * 200)


@pytest.mark.parametrize("given_up", [(1,), (1, 2)])
def test_an_attempt_with_longer_epochs_does_not_stretch_the_last(given_up, saved):
    def attempt(batches, epochs):
        return [
            f"epoch: {e}/5, iter: {b}/{batches}, loss: {loss(e)}" for e in epochs for b in range(10, batches + 1, 10)
        ]

    run = read(saved([*attempt(90, given_up), *attempt(40, range(1, 6))]))
    assert (run.loss.steps.tolist(), run.planned) == (list(range(10, 5 * 40 + 1, 10)), 5 * 40)


def test_a_rate_in_an_epochs_heading_is_that_of_its_start(saved):
    lines = []
    for epoch in range(4):
        lines += [f"Epoch {epoch + 1}/4 (lr={0.5**epoch})", *(f"Batch {b}/100, Loss: {loss(b)}" for b in (0, 40, 80))]
    run = read(saved(lines))
    assert (run.steps.tolist(), run.rates.tolist()) == ([0, 100, 200, 300], [0.5**epoch for epoch in range(4)])


@pytest.mark.parametrize(("validation", "found"), [(0.0, []), (math.nan, ["divergence"])])
def test_a_loss_of_zero_hides_no_nan_if_validation_has_none(validation, found, saved):
    rows = [*({"step": t, "loss": loss(t) * (t < 500)} for t in STEPS), {"step": 1000, "eval_loss": validation}]
    assert [finding.kind for finding in audit(saved(rows)).findings] == found


@pytest.mark.parametrize("remark", ["  -> Saved best (loss: 0.01)", "Fold done. Final loss: 0.01"])
def test_a_record_or_a_summary_is_not_the_curve(remark, saved):
    lines = [line for e in range(1, 31) for line in (f"Epoch {e} cost {loss(e)}", *[remark] * (e % 3 == 0))]
    assert read(saved(lines)).loss.values.tolist() == pytest.approx([loss(e) for e in range(1, 31)])
