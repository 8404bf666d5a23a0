"""Finished trials as the model sees them: arrays, with peaks in octaves (log₂) and lower scores better."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.intp]


EARLY = -4.0
"""The length at which a job's short trials are compared with an earlier search's."""


class Earlier(NamedTuple):
    """What earlier runs say of a job.

    Attributes:
        octave: The best for its full run.
        doubt: About that, as a standard deviation.
        early: The best at the length `EARLY`, if they were a search's trials.
    """

    octave: float
    doubt: float
    early: float | None = None


class Job(NamedTuple):
    """What is known of the full run, apart from the scores of trials.

    Attributes:
        steps: Its length in updates.
        passes: How often it goes through its data.
        guess: The octave of the user's own rate.
        gap: How far the training loss has run ahead of the score, as a share of what the score has gained.
        contrary: Whether the training loss rises or changes sign as the score improves, as a GAN's does.
        maximized: Whether the score is one to maximise, which seldom overfits as a loss does.
        room: The most that the score could gain, as a loss can fall to zero; 0 if that is not known.
        untrained: Whether the gentlest trial learnt nothing at all.
        past: What earlier runs say of it.
    """

    steps: float
    passes: float | None = None
    guess: float | None = None
    gap: float | None = None
    contrary: bool = False
    maximized: bool = False
    room: float = 0.0
    untrained: bool = False
    past: Earlier | None = None


@dataclass(frozen=True)
class Observations:
    """Trials and their scores. Those of one length and size make up a *rung*, and share a valley.

    Attributes:
        octaves: log₂ of each peak.
        lengths: log₂ of its updates, as a share of the full run's: 0 for the full run, and −1 for half of it.
        scores: NaN for a trial that diverged. At least one is finite.
        sizes: log₂ of its parameters, likewise as a share.
    """

    octaves: Floats
    lengths: Floats
    scores: Floats
    sizes: Floats | float = 0.0

    @cached_property
    def _rungs(self) -> tuple[Floats, Ints]:
        pairs = np.stack(np.broadcast_arrays(self.lengths, self.sizes), axis=1)
        rungs, index = np.unique(pairs, axis=0, return_inverse=True)
        return rungs.astype(np.float32), index.ravel()

    @property
    def rung(self) -> Ints:
        """Each trial's rung. Rungs are in order of length and then of size, and the last is the *anchor*."""
        return self._rungs[1]

    @property
    def rung_lengths(self) -> Floats:
        """The length of each rung."""
        return self._rungs[0][:, 0]

    @property
    def rung_sizes(self) -> Floats:
        """The size of each rung."""
        return self._rungs[0][:, 1]

    def rung_at(self, length: float, size: float) -> int | None:
        """Return the rung of this length and size, if it has had a trial."""
        found = np.flatnonzero(np.abs(self._rungs[0] - (length, size)).max(1) < 1e-4)
        return int(found[0]) if len(found) else None

    @cached_property
    def gentlest(self) -> int:
        """The trial that trained least. Gains are measured from its score."""
        return int(np.argmin(np.where(np.isnan(self.scores), np.inf, self.octaves + self.lengths)))

    @cached_property
    def unit(self) -> float:
        """The largest gain or, where there is none, a little of the usual loss."""
        gains = self.scores[self.gentlest] - self.scores
        losses = -gains[gains < 0]
        return float(np.nanmax(gains) or (np.median(losses) / 100 if len(losses) else 1))

    @cached_property
    def gains(self) -> Floats:
        """How much better than the gentlest trial each one scored, in units. Nothing else of the scores is used."""
        gains: Floats = ((self.scores[self.gentlest] - self.scores) / self.unit).clip(min=-1e9).astype(np.float32)
        return gains

    @cached_property
    def leaders(self) -> Ints:
        """The best trial of each rung."""
        order = np.lexsort((-np.nan_to_num(self.gains, nan=-np.inf), self.rung))
        leaders: Ints = order[np.searchsorted(self.rung[order], np.arange(len(self.rung_lengths)))]
        return leaders
