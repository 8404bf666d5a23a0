"""Optimizers of unusual habits, and losses that raise once the run has blown up."""

import functools
import itertools
import math

import prodigyopt
import pytest
import schedulefree
import torch
from torch import nn

import stepsize as ss
from tests.torch.digits import build, data, loss, state

BATCHES = list(zip(*(tensor.split(64) for tensor in data()[0].tensors), strict=True))
VALID = data()[1]
# The first torch.compile in a process turns validation off by default.
Normal = functools.partial(torch.distributions.Normal, validate_args=True)
Categorical = functools.partial(torch.distributions.Categorical, validate_args=True)
OPTIMIZERS = {
    "schedule-free": lambda weights: schedulefree.AdamWScheduleFree(weights, 0.02),
    "schedule-free with a closure": lambda weights: schedulefree.AdamWScheduleFreeClosure(weights, 0.02),
    "LBFGS": lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=3),
    "LBFGS with a line search": lambda weights: torch.optim.LBFGS(weights, max_iter=3, line_search_fn="strong_wolfe"),
    "Prodigy": prodigyopt.Prodigy,
    "ASGD": torch.optim.ASGD,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_is_run_as_its_own_manual_says(name):
    model, _ = build()
    optimizer = OPTIMIZERS[name](model.parameters())
    before = state(model, optimizer)
    result = ss.torch.horizon_sweep(model, optimizer, loss, BATCHES, VALID, lengths=[10, 20], schedule="wsd(warmup=2)")
    assert state(model, optimizer) == before

    def closure():
        optimizer.zero_grad()
        (value := loss(model, batch)).backward()
        return value

    scheduler = ss.torch.Scheduler(optimizer, result.schedules[20])
    getattr(optimizer, "train", int)()
    for batch in BATCHES:  # noqa: B007
        optimizer.step(closure)
        scheduler.step()
    getattr(optimizer, "eval", int)()
    assert result.scores[20] == pytest.approx(loss(model, VALID[0]).item(), rel=1e-4)


def test_a_range_test_follows_the_weights_that_schedule_free_would_score():
    model, _ = build()
    optimizer, modes = schedulefree.AdamWScheduleFree(model.parameters()), set()

    def watched(model, batch):
        modes.add((torch.is_grad_enabled(), optimizer.param_groups[0]["train_mode"]))
        return loss(model, batch)

    assert ss.torch.range_test(model, optimizer, watched, BATCHES).conclusive
    assert modes == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (torch.optim.Rprop, {}, "Rprop ignores changes to its rate"),
        (prodigyopt.Prodigy, {}, "Prodigy finds its own step size"),
        (torch.optim.LBFGS, {"autocast": torch.float16}, "LBFGS needs a closure"),
    ],
)
def test_what_cannot_work_is_refused(kind, options, message):
    model, _ = build()
    with pytest.raises(ValueError, match=message):
        ss.torch.range_test(model, kind(model.parameters()), loss, BATCHES, **options)


@pytest.mark.filterwarnings("ignore:The range test")
def test_no_other_optimizer_of_torch_or_schedule_free_is_refused():
    kinds = [kind for module in (torch.optim, schedulefree) for kind in vars(module).values() if isinstance(kind, type)]
    kinds = {kind for kind in kinds if issubclass(kind, torch.optim.Optimizer) and "Wrapper" not in kind.__name__}
    for kind in kinds - {torch.optim.Optimizer, torch.optim.Rprop, torch.optim.SparseAdam}:
        model = nn.Linear(64, 10, bias=False)
        assert ss.torch.range_test(model, kind(model.parameters()), loss, BATCHES, 20, end=0.01).updates == 20


def vae(model, batch):
    mean, log_variance = model[0](batch[0]).chunk(2, 1)
    code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
    return nn.functional.binary_cross_entropy(model[1](code).sigmoid(), batch[0])


def gaussian(model, batch):
    mean, scale = model[0](batch[0]).chunk(2, 1)
    return -Normal(model[1](mean), scale[:, :1].exp()).log_prob(batch[0]).mean()


def autoencoder(rate=1.0):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(64, 16), nn.Linear(8, 64)])
    return model, torch.optim.SGD(model.parameters(), rate)


@pytest.mark.parametrize("likelihood", [vae, gaussian])
@pytest.mark.filterwarnings("ignore:The search")
def test_an_error_after_a_blow_up_is_divergence(likelihood):
    errors = []

    def watched(model, batch):
        try:
            return likelihood(model, batch)
        except RuntimeError, ValueError:
            errors.append(None)
            raise

    ranged = ss.torch.range_test(*autoencoder(), watched, BATCHES, 40, start=1e-3, end=1e12)
    assert errors
    assert math.isnan(ranged.losses[-1])
    assert ranged.suggestion < ranged.divergence

    def penalised(model, batch):  # Without a penalty on the code, the sigmoid would saturate at a finite loss.
        return watched(model, batch) + model[0](batch[0]).square().mean()

    errors.clear()
    swept = ss.torch.horizon_sweep(*autoencoder(1e4), penalised, BATCHES, VALID, lengths=[10, 20])
    assert errors
    assert all(map(math.isnan, swept.scores.values()))
    tuned = ss.torch.tune(*autoencoder(), lambda *given: 1e3 * penalised(*given), BATCHES, VALID, steps=100)
    assert any(trial.diverged for trial in tuned.trials)


def test_a_scale_that_training_drove_to_zero_is_divergence():
    def collapsing(model, batch):
        Normal(0.0, (1 - model[1].bias.abs().max()).relu())
        return -model[1].bias.sum()

    assert math.isnan(ss.torch.horizon_sweep(*autoencoder(), collapsing, BATCHES, VALID, lengths=[10]).scores[10])


def masked_bug(model, batch, calls):
    scores = model[0](batch[0]).masked_fill(torch.arange(16) > 8, -math.inf)
    return scores.logsumexp(1).mean() * [1, 1, 1, 1, 1, 1][next(calls)]


@pytest.mark.parametrize("measure", ["range_test", "horizon_sweep"])
def test_a_bug_or_a_bad_label_is_raised_with_its_traceback(measure):
    def run(loss, batches):
        extra = {"valid_batches": VALID, "lengths": [20]} if measure == "horizon_sweep" else {}
        getattr(ss.torch, measure)(*autoencoder(0.01), loss, batches, **extra)

    calls = itertools.count()
    with pytest.raises(IndexError) as caught:
        run(lambda model, batch: masked_bug(model, batch, calls), BATCHES)
    assert caught.traceback[-1].name == "masked_bug"
    with pytest.raises(ValueError, match="found invalid values"):
        run(
            lambda model, batch: -Categorical(logits=model[0](batch[0])).log_prob(batch[1]).mean(),
            [*BATCHES[:7], (BATCHES[0][0], BATCHES[0][1] + 99)],
        )
