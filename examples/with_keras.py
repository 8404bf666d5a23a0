"""Tune a Keras model, then train in full with the result. KERAS_BACKEND chooses the back end: jax or torch."""

import sys

import keras
from sklearn.datasets import load_digits

import stepsize as ss

pixels, y = load_digits(return_X_y=True)
x = (pixels / 16).astype("float32")


def train(trial: ss.Trial) -> float:
    keras.utils.set_random_seed(trial.seed)
    model = keras.Sequential([keras.layers.Dense(48, activation="relu"), keras.layers.Dense(10)])
    model.compile(keras.optimizers.AdamW(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ss.keras.fit(model, trial, x[:1408], y[:1408], batch_size=32, verbose=0)
    return model.evaluate(x[1408:], y[1408:], batch_size=400, verbose=0)


if __name__ == "__main__":
    result = ss.tune(train, steps=int(sys.argv[1]) if sys.argv[1:] else 300)
    print(result)
    print(f"Validation loss: {train(ss.Trial(result.schedule)):.3f}")
