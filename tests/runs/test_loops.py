"""Faults made in a plain PyTorch loop, and found in its TensorBoard events."""

from itertools import count

import pytest

import stepsize as ss
from tests.runs.training import Model, assert_follows, kinds, regression, torch

schedulers = torch.optim.lr_scheduler
pytestmark = pytest.mark.filterwarnings("ignore")


def run_loop(folder, make_scheduler, steps, rate=0.05, wrap=lambda optimizer, scheduler: scheduler, bad_batch=None):
    from torch.utils.tensorboard import SummaryWriter

    model, (x, y), used = Model(), regression(2048), []
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    scheduler = wrap(optimizer, make_scheduler(optimizer))
    with SummaryWriter(folder) as writer:
        for step in steps:
            rows = slice(step % 32 * 64, step % 32 * 64 + 64)
            loss = model(x[rows], y[rows] * (10 if step == bad_batch else 1))["loss"]
            used.append(optimizer.param_groups[0]["lr"])
            writer.add_scalar("Loss/train", loss.item(), step)
            writer.add_scalar("learning_rate", used[-1], step, new_style=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    return used


def cosine(total, **more):
    return lambda optimizer: schedulers.CosineAnnealingLR(optimizer, total, **more)


@pytest.mark.parametrize(
    ("make", "family"),
    [
        (cosine(200, eta_min=0.005), ss.cosine),
        (lambda optimizer: schedulers.StepLR(optimizer, 60), ss.step),
        (lambda optimizer: schedulers.MultiStepLR(optimizer, [101, 150]), ss.multistep),
        (lambda optimizer: schedulers.ExponentialLR(optimizer, 0.98), ss.exponential),
        (lambda optimizer: schedulers.PolynomialLR(optimizer, 200, power=2), ss.polynomial),
        (lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 29, 2), ss.restarts),
        (lambda optimizer: schedulers.CyclicLR(optimizer, 0.01, 0.05, 25, cycle_momentum=False), ss.cyclical),
    ],
)
def test_the_schedulers_of_torch_are_recovered_and_healthy(tmp_path, make, family):
    used = run_loop(tmp_path, make, range(200))
    audit = ss.runs.audit(tmp_path)
    assert (type(audit.schedule), audit.findings) == (family, ())
    assert_follows(audit, used)


def test_a_cosine_past_its_end_climbs_back(tmp_path):
    used = run_loop(tmp_path, cosine(140), range(200))
    audit = ss.runs.audit(tmp_path)
    assert kinds(audit) == {"climb": 140}
    assert_follows(audit, used)


def test_a_decay_that_ends_early_leaves_a_stretch_at_zero(tmp_path):
    run_loop(tmp_path, lambda optimizer: schedulers.LinearLR(optimizer, 1, 0, 150), range(200))
    assert kinds(ss.runs.audit(tmp_path)) == {"zero": 150}


def test_a_scheduler_that_starts_again_on_resume_jumps(tmp_path):
    used = run_loop(tmp_path, cosine(200), range(120))[:100] + run_loop(tmp_path, cosine(200), range(100, 200))
    audit = ss.runs.audit(tmp_path)
    assert kinds(audit)["jump"] == 100
    assert "where the run was resumed" in audit.findings[0].message
    assert_follows(audit, used)


def test_accelerate_steps_a_scheduler_once_for_each_process(tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True)

    def prepare(optimizer, scheduler):
        prepared = accelerator.prepare(optimizer, scheduler)[1]
        monkeypatch.setitem(vars(accelerate.PartialState()), "num_processes", 2)
        return prepared

    run_loop(tmp_path, lambda optimizer: schedulers.LinearLR(optimizer, 1, 0, 200), range(200), wrap=prepare)
    monkeypatch.undo()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert kinds(ss.runs.audit(tmp_path)) == {"wrong-clock": 100, "zero": 100}


def test_a_bad_batch_is_a_spike(tmp_path):
    run_loop(tmp_path, cosine(200), range(200), bad_batch=90)
    assert kinds(ss.runs.audit(tmp_path)) == {"spike": 90}


@pytest.mark.parametrize("rate", [1.1, 30])
def test_too_high_a_rate_diverges(tmp_path, rate):
    run_loop(tmp_path, lambda optimizer: schedulers.ConstantLR(optimizer, 1), range(100), rate=rate)
    assert kinds(ss.runs.audit(tmp_path)) == {"divergence": pytest.approx(0, abs=10)}


def test_event_folders_hold_runs_splits_and_half_written_records(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for name, loss in zip("ab", count(1.0), strict=False):
        with SummaryWriter(tmp_path / name) as writer:
            writer.add_image("sample", torch.zeros(3, 4, 4))
            for step in range(5):
                writer.add_scalars("Loss", {"train": loss, "val": 2 * loss}, step)
                writer.add_scalar("lr", 0.5, step)
    (events,) = (tmp_path / "b").glob("events*")
    events.write_bytes(events.read_bytes()[:-7])
    a, b = ss.runs.read_all(tmp_path)
    assert (a.name, a.loss.values.tolist(), a.validation["val/Loss"].values.tolist()) == ("a", [1] * 5, [2] * 5)
    assert (b.steps.tolist(), "half-written" in b.notes[0]) == ([0, 1, 2, 3], True)


def test_the_event_tags_of_keras_count_epochs(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "train") as train, SummaryWriter(tmp_path / "validation") as validation:
        for epoch in range(3):
            train.add_scalar("epoch_learning_rate", 0.5, epoch, new_style=True)
            train.add_scalar("epoch_loss", 1, epoch, new_style=True)
            validation.add_scalar("epoch_loss", 2, epoch, new_style=True)
            validation.add_scalar("evaluation_loss_vs_iterations", 2, 100 * epoch, new_style=True)
    run = ss.runs.read(tmp_path)
    assert (run.unit, run.last_step, run.rates.tolist()) == ("epoch", 2, [0.5] * 3)
    assert (run.loss.name, list(run.validation)) == ("train/epoch_loss", ["validation/epoch_loss"])


def test_a_file_that_is_only_named_like_events_is_refused(tmp_path):
    (path := tmp_path / "events.out.tfevents.1").write_text("step,lr,loss\n0,1,2\n")
    with pytest.raises(ValueError, match="not a TensorBoard event file"):
        ss.runs.read(path)
