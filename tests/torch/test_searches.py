import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import stepsize as ss
from tests.torch.digits import build, data, loader, loss, state, train

VALID = data()[1]
MEASUREMENTS = {
    "tune": lambda model, optimizer, loss, batches: ss.torch.tune(model, optimizer, loss, batches, VALID, steps=100),
    "range_test": ss.torch.range_test,
    "horizon_sweep": lambda *given: ss.torch.horizon_sweep(*given, VALID, lengths=[20, 40]),
}


def test_the_tuned_schedule_is_about_as_good_as_a_grids_best():
    def final_loss(peak):
        return train(*build(), loader(), ss.linear(peak, warmup="20%").over(200), 200)

    result = ss.torch.tune(*build(), loss, loader(), VALID, epochs=10)
    assert result.schedule.total == 200
    assert final_loss(result.peak) < 1.3 * min(final_loss(2.0**octave) for octave in range(-8, 0))


def test_a_trial_is_the_plain_loop():
    last = ss.torch.tune(*build(), loss, loader(), VALID, steps=100, seed=3).trials[-1]
    model, optimizer = build()
    torch.manual_seed(3)
    assert last.score == train(
        model, optimizer, loader(), ss.linear(last.peak, warmup="20%").over(last.steps), last.steps
    )


def test_accumulating_two_half_batches_is_one_batch():
    x, y = data()[0].tensors
    scores = [
        ss.torch.tune(
            *build(), loss, list(zip(x.split(size), y.split(size), strict=True)), VALID, epochs=5, accumulate=n
        )
        for size, n in ((64, 1), (32, 2))
    ]
    assert scores[0].schedule.total == scores[1].schedule.total == 100
    assert scores[0].trials[5].score == pytest.approx(scores[1].trials[5].score, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_clipping_autocast_and_a_score_of_ones_own(dtype):
    (model, optimizer), dtypes, norms = build(), set(), []
    model[0].register_forward_hook(lambda module, given, output: dtypes.add((module.training, output.dtype)))
    optimizer.register_step_pre_hook(lambda *_: norms.append(nn.utils.clip_grad_norm_(model.parameters(), math.inf)))

    def accuracy(model):
        return {"accuracy": (model(VALID[0][0]).argmax(1) == VALID[0][1]).float().mean()}

    result = ss.torch.tune(
        model, optimizer, loss, loader(), steps=100, score=accuracy, metric="accuracy", clip=0.1, autocast=dtype
    )
    assert dtypes == {(True, dtype), (False, torch.float32)}
    assert max(norms) < 0.1001
    assert max(trial.score or 0 for trial in result.trials) > 0.85
    assert 3e-3 < result.peak < 0.3


@pytest.mark.parametrize("name", MEASUREMENTS)
@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.filterwarnings("ignore:The search")
def test_no_trace_is_left_in_the_middle_of_training(name, error):
    model, optimizer = build(0, nn.BatchNorm1d(32), nn.Dropout(0.2))
    scheduler = ss.torch.Scheduler(optimizer, ss.one_cycle(0.01).over(100))
    batches = loader(generator=torch.Generator().manual_seed(1))
    train(model, optimizer, batches, lambda t: 1e-3, 5)
    model[1].eval()
    before, shuffling, calls = state(model, optimizer), batches.generator.get_state(), itertools.count()

    def noisy_loss(model, batch):
        if error and next(calls) == 3:
            raise error
        return loss(model, batch) + 1e-9 * (random.random() + np.random.rand())

    with pytest.raises(error) if error else torch.no_grad():
        MEASUREMENTS[name](model, optimizer, noisy_loss, batches)
    assert state(model, optimizer) == before
    assert batches.generator.get_state().equal(shuffling)
    scheduler.step()
    assert scheduler.get_last_lr() == [scheduler.schedule(1)]


def test_an_epoch_is_the_same_with_and_without_a_range_test_first():
    def epoch(test_first):
        model, optimizer = build(0, nn.Dropout(0.2))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        if test_first:
            ss.torch.range_test(model, optimizer, loss, loader())
        for batch in loader():
            loss(model, batch).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return model[0].weight.tolist()

    assert epoch(True) == epoch(False)


def test_a_module_in_the_loss_and_an_epoch_in_progress_are_left_alone():
    (model, optimizer), head = build(), nn.BatchNorm1d(10)
    batches = loader(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    next(epoch := iter(batches))
    ss.torch.range_test(model, optimizer, lambda model, batch: loss(nn.Sequential(model, head), batch), batches)
    assert (head.weight.grad, head.num_batches_tracked) == (None, 0)
    assert len([*epoch]) == 19


def test_several_optimizers_and_a_loss_that_rejects_nan():
    def likelihood(model, batch):
        return (
            -torch.distributions.Categorical(logits=model(batch[0]).exp(), validate_args=True).log_prob(batch[1]).mean()
        )

    model, _ = build()
    optimizers = [torch.optim.SGD(model[0].parameters(), 1), torch.optim.Adam(model[2].parameters(), 0.1)]
    result = ss.torch.tune(model, optimizers, likelihood, loader(), VALID, steps=200)
    assert max(result.trials, key=lambda trial: trial.peak).diverged
    assert min(trial.score or math.inf for trial in result.trials) < 0.9 * likelihood(model, VALID[0])


def test_a_loss_that_pops_keys_leaves_the_batches_whole():
    batches = [{"x": x, "y": y} for x, y in loader()]
    result = ss.torch.range_test(*build(), lambda model, batch: loss(model, (batch["x"], batch.pop("y"))), batches)
    assert result.conclusive
    assert all(batch.keys() == {"x", "y"} for batch in batches)


@pytest.mark.slow
def test_the_suggestion_does_not_follow_noise():
    grid = {2.0**o: train(*build(), loader(), ss.cosine(2.0**o, warmup="5%").over(600), 600) for o in range(-8, -1)}
    suggestions = [ss.torch.range_test(*build(seed), loss, loader(), seed=seed).suggestion for seed in range(5)]
    assert max(suggestions) < 4 * min(suggestions)
    assert all(1 / 4 < suggestion / min(grid, key=grid.get) < 4 for suggestion in suggestions)


def test_range_test_takes_dictionaries_and_an_offset_and_keeps_group_ratios():
    def measure(offset):
        model, _ = build()
        optimizer = torch.optim.SGD(
            [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}], 1
        )
        optimizer.register_step_pre_hook(lambda o, *_: ratios.append(o.param_groups[0]["lr"] / o.param_groups[1]["lr"]))
        batches = [{"x": x.double(), "y": y} for x, y in loader()]
        return ss.torch.range_test(
            model.double(), optimizer, lambda m, b: loss(m, (b["x"], b["y"])) + offset, batches, end=100
        )

    ratios = []
    plain, shifted = measure(0), measure(-100)
    assert (plain.suggestion, plain.updates) == (shifted.suggestion, shifted.updates)
    assert ratios == pytest.approx([0.1] * len(ratios))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_batches": []}, "no training batches"),
        ({"train_batches": iter([*loader()][:5])}, "ran dry"),
        ({"valid_batches": iter(VALID)}, "only once"),
        ({"valid_batches": []}, "no validation batches"),
        ({"valid_batches": None}, "nothing to score"),
        ({"metric": "accuracy"}, "pass score="),
        ({"steps": 5}, "too short to tune"),
        ({"epochs": 3}, "either epochs= or steps="),
        ({"steps": None, "epochs": 3, "train_batches": itertools.cycle(VALID)}, "pass steps="),
        ({"loss": nn.CrossEntropyLoss()}, r"loss\(model, batch\)"),
        ({"loss": lambda model, batch: model(batch[0])}, "one value"),
        ({"optimizer": build()[1]}, "none of this model's"),
    ],
)
def test_bad_input(change, message):
    model, optimizer = build()
    given = {"optimizer": optimizer, "loss": loss, "train_batches": loader(), "valid_batches": VALID, "steps": 100}
    with pytest.raises((ValueError, TypeError), match=message):
        ss.torch.tune(model, **given | change)


@pytest.mark.parametrize(("stepped", "message"), [(0, "never stepped"), (3, r"stepped \d+ times")])
def test_a_scheduler_on_the_wrong_clock_stops_the_search(stepped, message):
    def job(trial):
        scheduler = ss.torch.Scheduler(build()[1], trial.schedule)
        for _ in range(stepped * trial.steps):
            scheduler.step()
        return 1.0

    with pytest.raises(ss.TrialNotObeyedError, match=message):
        ss.tune(job, 2000)


def test_a_journal_resumes_on_rebuilt_objects_but_not_on_other_ones(tmp_path):
    def search(*middle, **options):
        return ss.torch.tune(*build(0, *middle), loss, loader(), VALID, steps=100, journal=tmp_path / "j", **options)

    first = search()
    assert search().trials == first.trials
    for middle, options in [((nn.Tanh(),), {}), ((), {"clip": 1.0})]:
        with pytest.raises(ss.JournalError, match="another job"):
            search(*middle, **options)
    with pytest.raises(ss.JournalError, match="another job"):
        ss.torch.tune(*build(1), loss, loader(), VALID, steps=100, journal=tmp_path / "j")


@pytest.mark.parametrize("source", ["loader", "own generator", "iterator"])
def test_a_horizon_sweep_equals_separate_runs_at_under_half_the_cost(source):
    def batches():
        if source == "iterator":
            return (batch for _ in itertools.count() for batch in loader())
        return loader(generator=torch.Generator().manual_seed(5) if source == "own generator" else None)

    lengths = range(25, 151, 25)
    result = ss.torch.horizon_sweep(
        *build(0, nn.BatchNorm1d(32), nn.Dropout(0.2)),
        loss,
        batches(),
        VALID,
        lengths=lengths,
        schedule=ss.wsd(0.02, 5),
    )
    for length in lengths:
        model, optimizer = build(0, nn.BatchNorm1d(32), nn.Dropout(0.2))
        torch.manual_seed(0)
        assert result.scores[length] == train(model, optimizer, batches(), ss.wsd(0.02, 5).over(length), length)
    assert result.updates == 120 + 105
    assert result.cost < 0.5
    assert result.plot().lines[0].get_xdata().tolist() == list(lengths)


def test_a_function_builds_each_size_from_the_trials_seed_and_leaves_no_trace():
    first_weights = {}

    def of_width(width):
        model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
        first_weights.setdefault(width, set()).add(model[0].weight[0, 0].item())
        return model, torch.optim.Adam(model.parameters())

    sizes, before = {width: 75 * width + 10 for width in (8, 32, 512)}, torch.get_rng_state()
    batches = loader(), data()[1]
    result = ss.torch.tune(of_width, loss, *batches, epochs=20, sizes=sizes, also=["groups"])
    assert torch.equal(before, torch.get_rng_state())
    assert len(first_weights) > 1
    assert all(len(seen) == 1 for seen in first_weights.values())
    model, optimizer = of_width(512)
    result.apply(optimizer, model)
    assert optimizer.param_groups[0]["lr"] == result.peak
    with pytest.raises(ValueError, match="give a function"):
        ss.torch.tune(model, optimizer, loss, *batches, epochs=20, sizes=sizes)


def test_ratios_that_differ_between_sizes_are_not_forced_to_one_value():
    def scaled(width):
        model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
        groups = [{"params": model[0].parameters(), "lr": 1}, {"params": model[2].parameters(), "lr": 4 / width}]
        return model, torch.optim.Adam(groups)

    sizes = {width: 75 * width + 10 for width in (8, 32, 512)}
    with pytest.raises(ss.TrialNotObeyedError, match="leave 'groups' out of also="):
        ss.torch.tune(scaled, loss, loader(), data()[1], epochs=20, sizes=sizes, also=["groups"])
