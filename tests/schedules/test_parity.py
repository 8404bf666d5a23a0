"""The lines of the migration page, as written there, against the schedulers that they replace."""

# ruff: noqa: B023
import re
from pathlib import Path

import jax
import keras
import numpy as np
import optax
import pytest
import torch
import transformers
from torch.optim import lr_scheduler as pt

import stepsize as ss

PAGE = (Path(__file__).parents[2] / "docs" / "migration.md").read_text().split("## timm")[0]
ROWS = re.findall(r"^\| (?:the same with )?`(.+?)`.*? \| `(\w+\(.+?)`", PAGE, re.MULTILINE)
LINES = {peer: line for peer, line in ROWS if not line.startswith(("Scheduler", "chain"))}
LENGTHS = [(100, 10, 3), (1500, 150, 4), (101, 7, 7), (333, 50, 6), (47, 3, 1)]  # T, W and n.
VALUES = {"lr": 0.1, "hi": 0.1, "lo": 0.01, "m": 0.01, "a": 0.02, "b": 0.01, "g": 0.98, "f": 0.25, "p": 2, "k": 2}
VALUES |= {"r": 0.5, "ms": [5, 40], "D": 19, "points": {0: 0.1, 20: 0.2, 40: 0.02}, "shape": "linear"}
ks = keras.optimizers.schedules


def hugging_face(name, **extra):
    return {name: lambda o, T, W, n: transformers.get_scheduler(name, o, W, T, extra)}


TORCH = {
    "StepLR(n, g)": lambda o, T, W, n: pt.StepLR(o, n, 0.98),
    "MultiStepLR(ms, g)": lambda o, T, W, n: pt.MultiStepLR(o, [5, 40], 0.98),
    "ExponentialLR(g)": lambda o, T, W, n: pt.ExponentialLR(o, 0.98),
    "LinearLR(f, 1, n)": lambda o, T, W, n: pt.LinearLR(o, 0.25, 1, n),
    "ConstantLR(f, n)": lambda o, T, W, n: pt.ConstantLR(o, 0.25, n),
    "PolynomialLR(T, p)": lambda o, T, W, n: pt.PolynomialLR(o, T, 2),
    "CosineAnnealingLR(T, m)": lambda o, T, W, n: pt.CosineAnnealingLR(o, T, 0.01),
    "CosineAnnealingWarmRestarts(n, k, m)": lambda o, T, W, n: pt.CosineAnnealingWarmRestarts(o, n, 2, 0.01),
    "OneCycleLR(hi, T)": lambda o, T, W, n: pt.OneCycleLR(o, 0.1, T),
    "OneCycleLR(hi, T, three_phase=True)": lambda o, T, W, n: pt.OneCycleLR(
        o, 0.1, T, three_phase=True, final_div_factor=1e30
    ),
    "constant": hugging_face("constant_with_warmup")["constant_with_warmup"],
    **hugging_face("linear"),
    **hugging_face("cosine"),
    **hugging_face("cosine_with_min_lr", min_lr=0.01),
    **hugging_face("cosine_warmup_with_min_lr", min_lr=0.01),
    **hugging_face("polynomial", power=2),
    **hugging_face("inverse_sqrt"),
    **hugging_face("warmup_stable_decay", num_decay_steps=19),
}
ARRAYS = {
    "constant_schedule": lambda T, W, n: optax.warmup_constant_schedule(0.02, 0.1, W),
    "linear_schedule(lr, m, T)": lambda T, W, n: optax.polynomial_schedule(0.1, 0.01, 2, T),
    "cosine_decay_schedule(lr, T, a)": lambda T, W, n: optax.cosine_decay_schedule(0.1, T, 0.02),
    "warmup_cosine_decay_schedule(0, lr, W, T, m)": lambda T, W, n: optax.warmup_cosine_decay_schedule(
        0, 0.1, W, T, 0.01
    ),
    "exponential_decay(lr, n, g)": lambda T, W, n: optax.exponential_decay(0.1, n, 0.98),
    "staircase=True": lambda T, W, n: optax.exponential_decay(0.1, n, 0.98, staircase=True),
    "piecewise_constant_schedule(lr, {5: g})": lambda T, W, n: optax.piecewise_constant_schedule(0.1, {5: 0.98}),
    "piecewise_interpolate_schedule": lambda T, W, n: optax.piecewise_interpolate_schedule(
        "linear", 0.1, {20: 2, 40: 0.1}
    ),
    "cosine_onecycle_schedule(T, hi)": lambda T, W, n: optax.cosine_onecycle_schedule(T, 0.1),
    "linear_onecycle_schedule(T, hi)": lambda T, W, n: optax.linear_onecycle_schedule(T, 0.1, final_div_factor=1e30),
    "CosineDecay(0, D, warmup_target=lr, warmup_steps=W)": lambda T, W, n: ks.CosineDecay(
        0.0, 19, warmup_target=0.1, warmup_steps=W
    ),
    "ExponentialDecay(lr, n, g)": lambda T, W, n: ks.ExponentialDecay(0.1, n, 0.98),
    "InverseTimeDecay(lr, n, r)": lambda T, W, n: ks.InverseTimeDecay(0.1, n, 0.5),
    "PolynomialDecay(lr, T, m, p)": lambda T, W, n: ks.PolynomialDecay(0.1, T, 0.01, 2),
    "PiecewiseConstantDecay([5], [a, b])": lambda T, W, n: ks.PiecewiseConstantDecay([5], [0.02, 0.01]),
}
CYCLIC, RESTARTS = "CyclicLR(lo, hi, n, mode=m, gamma=g)", "cosine_with_restarts"
SGDR, KERAS_RESTARTS = "sgdr_schedule", "CosineDecayRestarts(lr, n, k, m)"


def line(peer, T, W, n, **values):
    names = {name: getattr(ss, name) for name in ss.schedules.__all__}
    return eval(LINES[peer], names | VALUES | {"T": T, "W": W, "n": n} | values)


def settings_at_each_update(make_scheduler, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1, momentum=0.9)
    scheduler, seen = make_scheduler(optimizer), []
    optimizer.step()
    for _ in range(steps):
        seen.append([optimizer.param_groups[0][key] for key in ("lr", "momentum")])
        scheduler.step()
    return np.array(seen)


def test_every_line_is_tested():
    assert LINES.keys() == {*TORCH, *ARRAYS, CYCLIC, RESTARTS, SGDR, KERAS_RESTARTS}


@pytest.mark.parametrize("peer", TORCH)
def test_torch_and_transformers(peer):
    for T, W, n in LENGTHS:
        ours = settings_at_each_update(lambda optimizer: ss.torch.Scheduler(optimizer, line(peer, T, W, n)), T)
        theirs = settings_at_each_update(lambda optimizer: TORCH[peer](optimizer, T, W, n), T)
        turns_between_updates = peer.startswith("OneCycle") and T % 10
        largest_change = np.abs(np.diff(theirs, axis=0)).max()
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=largest_change if turns_between_updates else 1e-16)


@pytest.mark.parametrize(("mode", "gamma"), [("triangular", 1), ("triangular2", 1), ("exp_range", 0.98)])
def test_cyclic(mode, gamma):
    for T, W, n in LENGTHS:
        theirs = settings_at_each_update(lambda o: pt.CyclicLR(o, 0.01, 0.1, n, mode=mode, gamma=gamma), T)
        np.testing.assert_allclose(line(CYCLIC, T, W, n, m=mode, g=gamma)(range(T)), theirs[:, 0], rtol=1e-11)


@pytest.mark.parametrize(("T", "W", "n"), LENGTHS)
def test_restarts_of_transformers_end_with_the_run(T, W, n):
    ours = line(RESTARTS, T, W, n)(range(T))
    theirs = settings_at_each_update(lambda o: transformers.get_scheduler(RESTARTS, o, W, T, {"num_cycles": n}), T)
    theirs, slope = theirs[:, 0], 0.1 * np.pi / 2 * n / (T - W)
    restarts = [np.flatnonzero(np.diff(rates[W:]) > 0) for rates in (ours, theirs)]
    assert len(restarts[0]) == n - 1
    np.testing.assert_allclose(*restarts, atol=1)
    assert (np.abs(ours - theirs) > slope / 2).sum() == (restarts[0] != restarts[1]).sum()
    assert ours[-1] < slope


@pytest.mark.parametrize("peer", ARRAYS)
def test_optax_and_keras(peer):
    for T, W, n in LENGTHS[1:4]:
        theirs = jax.jit(jax.vmap(ARRAYS[peer](T, W, n)))(np.arange(T))
        np.testing.assert_allclose(line(peer, T, W, n)(range(T)), theirs, rtol=1e-5, atol=5e-8)


def test_restarts_of_optax_and_keras():
    cycle = {"init_value": 0.1, "peak_value": 0.1, "warmup_steps": 0, "decay_steps": 11}
    peers = {SGDR: optax.sgdr_schedule([cycle] * 10), KERAS_RESTARTS: ks.CosineDecayRestarts(0.1, 11, 2.0, 0.5)}
    for peer, theirs in peers.items():
        ours = line(peer, 101, 0, 11, m=0.5)(range(101))
        np.testing.assert_allclose(ours, jax.jit(jax.vmap(theirs))(np.arange(101)), rtol=1e-5, atol=5e-8)


def test_the_other_cooldown_of_transformers():
    peer = hugging_face("warmup_stable_decay", num_decay_steps=19, decay_type="1-sqrt")["warmup_stable_decay"]
    theirs = settings_at_each_update(lambda optimizer: peer(optimizer, 101, 7, 1), 101)
    np.testing.assert_allclose(ss.wsd(0.1, 7, 19, "sqrt").over(101)(range(101)), theirs[:, 0], rtol=1e-12)


@pytest.mark.parametrize("left", [0.99, np.float32(0.5), -0.02])  # The last rollout may overshoot the total.
def test_the_progress_of_stable_baselines_gets_the_line_to_use(left):
    schedule = ss.linear(1).over(1000)
    assert schedule(1) == schedule(1.0) == 0.999  # Its first call cannot be told from the second update.
    with pytest.raises(ValueError, match="stable-baselines3") as refusal:
        schedule(left)
    learning_rate = eval(str(refusal.value).split("learning_rate=")[1], {"schedule": schedule})
    assert learning_rate(left) == pytest.approx(max(left, 0))
    assert [schedule(2.5), *schedule(np.array([0.5]))] == pytest.approx([0.9975, 0.9995])
