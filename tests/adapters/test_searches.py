"""Whole searches through the adapters: the examples at a small size, and training functions that disobey."""

import math
import re
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch

import stepsize as ss
from stepsize.trials.trial import TrialNotObeyedError
from tests.adapters import test_accelerate, test_lightning, test_transformers
from tests.adapters.support import ROOT, run_python


def run_example(name, *arguments):
    path = str(ROOT / "examples" / f"with_{name}.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(path, run_name="__main__")


def scores(output):
    return [float(score) for score in re.findall(r"Validation \w+: (\d\.\d{3})", output)]


@pytest.mark.parametrize("name", ["pytorch", "accelerate", "optax", "keras"])
@pytest.mark.slow
def test_an_example_learns_the_digits(name, capsys):
    run_example(name, 100)
    [loss] = scores(capsys.readouterr().out)
    assert loss < math.log(10) / 3  # A third of the loss of guessing.


@pytest.mark.slow
def test_the_lightning_example_searches_in_step_in_the_processes_that_lightning_launches():
    two_processes = {"PL_TRAINER_ACCELERATOR": "cpu", "PL_TRAINER_STRATEGY": "ddp", "PL_TRAINER_DEVICES": "2"}
    first, second = scores(run_python(ROOT / "examples/with_lightning.py", 100, cwd=".", **two_processes))
    assert first == second < math.log(10) / 3
    assert [path.name for path in Path().rglob("*.ckpt")] == ["epoch=4-step=100.ckpt"]  # The full run's alone.


@pytest.mark.slow
def test_the_transformers_example_tunes_a_pretrained_model_for_accuracy(capsys):
    run_example("transformers", "--steps=50", "--batch-size=8", "--held-out=64")
    [accuracy] = scores(capsys.readouterr().out)
    assert accuracy > 0.6  # There are three topics.
    assert [path.name for path in Path("fine-tuned").iterdir()] == ["checkpoint-50"]


def test_a_range_test_through_lightning_keeps_no_earlier_model():
    example, models = runpy.run_path(str(ROOT / "examples/with_lightning.py")), []

    def train(trial):
        trainer = test_lightning.trainer_for(trial)
        assert not any(model() for model in models)
        trainer.fit(model := example["Classifier"](), example["train_loader"])
        models.append(weakref.ref(model))
        return 1.0

    torch.manual_seed(0)
    suggestions = ss.range_test(train).suggestion, ss.range_test(train).suggestion
    assert all(1e-3 < suggestion < 0.3 for suggestion in suggestions)  # Adam's usual range on a small network.


def callback_left_out(trial):
    ss.lightning.Callback(trial)
    test_lightning.trainer_for(None, max_steps=trial.steps).fit(test_lightning.Module(), test_lightning.loader(4))


def trainer_never_trained(trial):
    test_transformers.attached(trial)


def scheduler_never_stepped(trial):
    for _ in test_accelerate.Job().schedule(trial).scheduler.batches():
        pass


def one_epoch_only(trial):
    job = test_accelerate.Job(range(1)).schedule(trial)
    job.train(job.loader)


def schedule_not_compiled_in(trial):
    ss.keras.Schedule(trial)


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        (callback_left_out, "never stepped"),
        (trainer_never_trained, "never stepped"),
        (scheduler_never_stepped, "never stepped"),
        (one_epoch_only, "stepped 1 time"),
        (schedule_not_compiled_in, "never reached an optimizer"),
    ],
)
def test_a_search_stops_with_the_cause(train, cause):
    with pytest.raises(TrialNotObeyedError, match=cause):
        ss.tune(lambda trial: train(trial) or 1.0, steps=100)
