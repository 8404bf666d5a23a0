from decimal import Decimal

import numpy as np
import pytest
import torch

import stepsize as ss


@pytest.mark.parametrize(("beta2", "steps"), [(0.9, 20), (0.95, 40), (0.997, 667), (0.999, 2000)])
def test_the_warmup_lasts_two_over_one_minus_beta2(beta2, steps):
    schedule = ss.adam_warmup(ss.constant(0.1), beta2)
    t = np.arange(2 * steps)
    assert schedule.warmup_steps == steps
    np.testing.assert_allclose(schedule(t), 0.1 * np.minimum(1, t / steps))


def test_a_decay_still_reaches_its_peak():
    t = np.arange(1001)
    assert (ss.adam_warmup(ss.cosine(0.1).over(1000), 0.99)(t) == ss.cosine(0.1, warmup=200).over(1000)(t)).all()


def test_cuts_stay_where_they_were():
    assert ss.adam_warmup(ss.step(1, every=100, gamma=0.5), 0.9)([10, 99, 100]).tolist() == [0.5, 1, 0.5]


def rectification(beta2, t):
    beta, n = Decimal(repr(beta2)), t + 1
    limit = 2 / (1 - beta) - 1
    rho = limit - 2 * n * beta**n / (1 - beta**n)
    return float(((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)).sqrt()) if rho > 5 else 0


@pytest.mark.parametrize("beta2", [0.7, 0.9, 0.999, 0.99999])
def test_rectification_follows_the_formula_in_either_precision(beta2):
    jnp = pytest.importorskip("jax.numpy")
    t = [*range(30), 98, 99, 100, 1000, 9999, 10**6]
    schedule, expected = ss.radam_warmup(ss.constant(1), beta2), [rectification(beta2, each) for each in t]
    np.testing.assert_allclose(schedule(t), expected, rtol=1e-9)
    np.testing.assert_allclose(schedule(torch.tensor(t)), expected, rtol=1e-9)
    np.testing.assert_allclose(schedule(jnp.array(t)), expected, rtol=2e-5)


@pytest.mark.parametrize("beta2", [0.9, 0.999])
def test_adam_takes_the_steps_of_torch_radam(beta2):
    schedule, generator = ss.cosine(0.1).over(300), torch.Generator().manual_seed(0)
    ours, theirs = (torch.zeros(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    settings = {"betas": (0.9, beta2), "eps": 1e-30}  # The two add ε at different points.
    schedulers = [
        ss.torch.Scheduler(torch.optim.Adam([ours], **settings), ss.radam_warmup(schedule, beta2)),
        ss.torch.Scheduler(torch.optim.RAdam([theirs], **settings), schedule),
    ]
    for t in range(300):
        ours.grad = theirs.grad = torch.randn(3, dtype=torch.float64, generator=generator)
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
        with torch.no_grad():
            torch.testing.assert_close(ours, theirs if t >= 5 else torch.zeros_like(ours), rtol=1e-8, atol=0)
            ours.zero_(), theirs.zero_()


@pytest.mark.parametrize("warm", [ss.adam_warmup, ss.radam_warmup])
def test_they_are_schedules_like_any_other(warm):
    schedule = warm(ss.linear(floor="10%"), 0.9).over(100)
    assert schedule == warm(ss.linear(floor="10%").over(100), 0.9)
    assert ss.parse(str(schedule)) == ss.loads(ss.dumps(schedule)) == schedule
    assert schedule.with_peak(2)(50) == pytest.approx(2 * schedule.with_peak(1)(50))
    assert schedule.with_peak(1)(100) == schedule.with_peak(1)(10**6) == pytest.approx(0.1, rel=1e-2)
    assert schedule.with_peak(1).extend(200, at=50)(49) == schedule.with_peak(1)(49)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ss.adam_warmup(ss.cosine(1)).over(2000), "2,000 updates of warm-up in a run of 2,000"),
        (lambda: ss.adam_warmup(ss.cosine(1, warmup="5%")), "has a warm-up already"),
        (lambda: ss.radam_warmup(ss.constant(1), beta2=1), "second of Adam's betas"),
        (lambda: ss.radam_warmup(0.999), "where a schedule belongs"),
    ],
)
def test_what_makes_no_sense_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
