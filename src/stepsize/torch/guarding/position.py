"""Where a run stands in its data and its random numbers, as plain values."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from stepsize.torch.training.batches import Stream


class PlacedStream(Stream):
    """A stream that can tell where it is, and go there again in another process."""

    def __init__(self, source: Iterable[Any], device: torch.device) -> None:
        super().__init__(source)
        holders = (source, getattr(source, "sampler", None))
        generators = (getattr(holder, "generator", None) for holder in holders)
        self._generators = [
            torch.default_generator,
            *(each for each in generators if isinstance(each, torch.Generator)),
        ]
        self._device = None if device.type == "cpu" else device
        self._at_pass_start = self._random_state()

    def position(self) -> dict[str, Any]:
        """Return the position."""
        states = {"at_pass_start": self._at_pass_start, "now": self._random_state()}
        return {"passes": self._passes, "taken": self._taken} | {name: _plain(each) for name, each in states.items()}

    def go_to(self, position: dict[str, Any]) -> None:
        """Read the present pass again up to a position."""
        self._passes = max(position["passes"] - 1, 0)
        self._set_random_state(position["at_pass_start"])
        for _ in range(position["taken"]):
            next(self)
        self._set_random_state(position["now"])

    def _start_pass(self) -> None:
        self._at_pass_start = self._random_state()
        super()._start_pass()

    def _random_state(self) -> list[Any]:
        states = [each.get_state() for each in self._generators]
        states += [torch.get_device_module(self._device).get_rng_state(self._device)] if self._device else []
        return [random.getstate(), np.random.get_state(), states]

    def _set_random_state(self, state: list[Any]) -> None:
        (version, words, gauss), numpys, texts = state
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(numpys))
        states = [torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8) for text in texts]
        for generator, own in zip(self._generators, states, strict=False):
            generator.set_state(own)
        if self._device:
            torch.get_device_module(self._device).set_rng_state(states[-1], self._device)


def _plain(state: list[Any]) -> list[Any]:
    pythons, (kind, words, *rest), states = state
    return [pythons, [kind, words.tolist(), *rest], [each.numpy().tobytes().hex() for each in states]]
