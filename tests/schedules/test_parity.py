"""The lines of the migration page, against the schedulers that they replace."""

import jax
import keras
import numpy as np
import optax
import pytest
import torch
import transformers
from torch.optim import lr_scheduler as lr

import stepsize as ss

STEPS = 100
keras_schedules = keras.optimizers.schedules


def hugging_face(name, **extra):
    return lambda o: transformers.get_scheduler(name, o, 10, STEPS, extra)


def cyclic(mode):
    return lambda o: lr.CyclicLR(o, 0.01, 0.1, 15, mode=mode, gamma=0.98, cycle_momentum=False)


TORCH = {
    "step(0.1, 30, 0.5)": lambda o: lr.StepLR(o, 30, 0.5),
    "multistep(0.1, [5, 60])": lambda o: lr.MultiStepLR(o, [5, 60]),
    "exponential(0.1, gamma=0.95)": lambda o: lr.ExponentialLR(o, 0.95),
    "constant(0.1, warmup=20, warmup_from=25%)": lambda o: lr.LinearLR(o, 0.25, 1, 20),
    "piecewise({0: 0.05, 20: 0.1}, step)": lambda o: lr.ConstantLR(o, 0.5, 20),
    "polynomial(0.1, 2).over(80)": lambda o: lr.PolynomialLR(o, 80, 2),
    "cosine(0.1, floor=0.001).over(100)": lambda o: lr.CosineAnnealingLR(o, 100, 0.001),
    "restarts(0.1, 10, 2, floor=0.001)": lambda o: lr.CosineAnnealingWarmRestarts(o, 10, 2, 0.001),
    "cyclical(0.1, 0.01, 15)": cyclic("triangular"),
    "cyclical(0.1, 0.01, 15, triangular2)": cyclic("triangular2"),
    "cyclical(0.1, 0.01, 15, exp_range, 0.98)": cyclic("exp_range"),
    "one_cycle(0.1, warmup=29, floor=4e-7).over(99)": lambda o: lr.OneCycleLR(o, 0.1, 100),
    "one_cycle(0.1, 29, annihilate=41, up=linear, down=linear).over(99)": lambda o: lr.OneCycleLR(
        o, 0.1, 100, anneal_strategy="linear", three_phase=True, final_div_factor=1e30
    ),
    "constant(0.1, warmup=10)": hugging_face("constant_with_warmup"),
    "linear(0.1, warmup=10).over(100)": hugging_face("linear"),
    "cosine(0.1, warmup=10).over(100)": hugging_face("cosine"),
    "cosine(0.1, warmup=10, floor=10%).over(100)": hugging_face("cosine_with_min_lr", min_lr_rate=0.1),
    "restarts(0.1, 30, warmup=10).over(100)": hugging_face("cosine_with_restarts", num_cycles=3),
    "polynomial(0.1, 2, warmup=10, floor=1e-7).over(100)": hugging_face("polynomial", power=2),
    "inverse_sqrt(0.1, 10)": hugging_face("inverse_sqrt"),
    "wsd(0.1, 10, 20, cosine).over(100)": hugging_face("warmup_stable_decay", num_decay_steps=20),
    "wsd(0.1, 10, 20, sqrt).over(100)": hugging_face("warmup_stable_decay", num_decay_steps=20, decay_type="1-sqrt"),
}  # fmt: skip
ARRAYS = {
    "linear(0.1, floor=0.01).over(80)": optax.linear_schedule(0.1, 0.01, 80),
    "polynomial(0.1, 2, floor=0.01).over(80)": optax.polynomial_schedule(0.1, 0.01, 2, 80),
    "cosine(0.1, floor=10%).over(80)": optax.cosine_decay_schedule(0.1, 80, 0.1),
    "cosine(0.1, warmup=10, floor=0.01).over(80)": optax.warmup_cosine_decay_schedule(0, 0.1, 10, 80, 0.01),
    "constant(0.1, warmup=10)": optax.warmup_constant_schedule(0, 0.1, 10),
    "exponential(0.1, gamma=0.95)": optax.exponential_decay(0.1, 1, 0.95),
    "step(0.1, 30, 0.5, floor=0.02)": optax.exponential_decay(0.1, 30, 0.5, staircase=True, end_value=0.02),
    "multistep(0.1, [5, 60])": optax.piecewise_constant_schedule(0.1, {5: 0.1, 60: 0.1}),
    "piecewise({0: 0.1, 20: 0.2, 60: 0.02})": optax.piecewise_interpolate_schedule("linear", 0.1, {20: 2, 60: 0.1}),
    "one_cycle(0.1, floor=4e-7).over(100)": optax.cosine_onecycle_schedule(100, 0.1),
    "restarts(0.1, 50)": optax.sgdr_schedule(
        [{"init_value": 0.1, "peak_value": 0.1, "warmup_steps": 0, "decay_steps": 50}] * 2
    ),
    "cosine(0.1, warmup=10).over(90)": keras_schedules.CosineDecay(0.0, 80, warmup_target=0.1, warmup_steps=10),
    "restarts(0.1, 11, 2, 0.5)": keras_schedules.CosineDecayRestarts(0.1, 11, 2.0, 0.5),
    "step(0.1, 30, 0.5)": keras_schedules.ExponentialDecay(0.1, 30, 0.5, staircase=True),
    "exponential(0.1, gamma=0.9)": keras_schedules.ExponentialDecay(0.1, 1, 0.9),
    "inverse_time(0.1, k=0.05)": keras_schedules.InverseTimeDecay(0.1, 10, 0.5),
    "polynomial(0.1, 3, floor=0.01).over(80)": keras_schedules.PolynomialDecay(0.1, 80, 0.01, 3),
    "piecewise({0: 0.1, 6: 0.01}, step)": keras_schedules.PiecewiseConstantDecay([5], [0.1, 0.01]),
}


def settings_at_each_update(make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1, momentum=0.9)
    scheduler, seen = make_scheduler(optimizer), []
    for _ in range(STEPS):
        seen.append([optimizer.param_groups[0][key] for key in ("lr", "momentum")])
        optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize("text", TORCH)
def test_torch_and_transformers(text):
    ours = settings_at_each_update(lambda optimizer: ss.torch.Scheduler(optimizer, text))
    np.testing.assert_allclose(ours, settings_at_each_update(TORCH[text]), rtol=1e-12, atol=1e-16)


@pytest.mark.parametrize("text", ARRAYS)
def test_optax_and_keras(text):
    theirs = jax.jit(jax.vmap(ARRAYS[text]))(np.arange(STEPS))
    np.testing.assert_allclose(ss.parse(text)(range(STEPS)), theirs, rtol=1e-5, atol=5e-8)
