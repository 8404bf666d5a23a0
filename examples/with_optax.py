"""Tune a JAX loop that uses optax, then train in full with the result."""

import sys

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import stepsize as ss

pixels, y = load_digits(return_X_y=True)
x = (pixels / 16).astype("float32")


def loss_of(params, inputs, targets):
    logits = jax.nn.relu(inputs @ params[0]) @ params[1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def train(trial: ss.Trial) -> float:
    random = np.random.default_rng(trial.seed)
    params = [random.normal(0, 0.1, shape).astype("float32") for shape in ((64, 48), (48, 10))]
    optimizer = optax.adamw(ss.optax.schedule(trial))

    @jax.jit
    def step(params, state, inputs, targets):
        loss, gradients = jax.value_and_grad(loss_of)(params, inputs, targets)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = optimizer.init(params)
    for rows in random.integers(1400, size=(trial.steps, 32)):
        params, state, loss = step(params, state, x[rows], y[rows])
        trial.report(loss)
    return float(loss_of(params, x[1400:], y[1400:]))


if __name__ == "__main__":
    result = ss.tune(train, steps=int(sys.argv[1]) if sys.argv[1:] else 300)
    print(result)
    print(f"Validation loss: {train(ss.Trial(result.schedule)):.3f}")
