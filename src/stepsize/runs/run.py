"""What a log says about one training run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Series:
    """One logged quantity.

    Attributes:
        name: The column that it came from.
        steps: Where it was logged, strictly rising.
        values: What was logged there. A logged NaN is kept; an empty cell is not.
    """

    name: str = ""
    steps: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    values: Floats = field(default_factory=lambda: np.empty(0))

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        return f"<Series {self.name!r}: {len(self):,} values>"


@dataclass(frozen=True)
class Resume:
    """A place where the log shows that training was started again.

    Attributes:
        step: The first step with a rate after it.
        replayed: Whether steps were repeated there, at the same rates as before.
    """

    step: int
    replayed: bool = False


@dataclass(frozen=True, eq=False)
class Run:
    """One training run. Where steps were repeated after a restart, the last attempt counts.

    Attributes:
        name: The run's name in the log, or else the file's.
        rate: The learning rate; with several parameter groups, that of the highest. Empty if none was logged.
        loss: The training loss. Empty if none was logged.
        validation: Every validation loss, by column.
        groups: The rate of every parameter group, by column.
        unit: What a step counts: `"update"`, or `"epoch"` in a log with one row an epoch.
        planned: The length that the run was meant to have, if the log says.
        steps_per_epoch: The updates in an epoch, if given or if the log shows them.
        has_reward: Whether a reward was logged, as in reinforcement learning, whose loss is not meant to fall.
        is_adversarial: Whether the loss is that of a GAN's two rivals, which is not meant to fall either.
        new_terms: The step from which a part of the loss counts, for each that was zero or not logged at first.
        resumes: Where training was started again.
        notes: What was skipped or assumed in reading.
    """

    name: str = "run"
    rate: Series = field(default_factory=Series)
    loss: Series = field(default_factory=Series)
    validation: Mapping[str, Series] = field(default_factory=dict)
    groups: Mapping[str, Series] = field(default_factory=dict)
    unit: Literal["update", "epoch"] = "update"
    planned: int | None = None
    steps_per_epoch: float | None = None
    resumes: tuple[Resume, ...] = ()
    notes: tuple[str, ...] = ()
    has_reward: bool = False
    is_adversarial: bool = False
    new_terms: Mapping[str, int] = field(default_factory=dict)

    @property
    def steps(self) -> Ints:
        """The updates at which a rate was logged."""
        return self.rate.steps

    @property
    def rates(self) -> Floats:
        """The rate at each of `steps`."""
        return self.rate.values

    @property
    def last_step(self) -> int:
        """The last step at which anything was logged."""
        logged = (self.rate, self.loss, *self.validation.values())
        return max((int(series.steps[-1]) for series in logged if series), default=0)

    def at(self, step: float) -> str:
        """Name a step in the log's own unit, such as `step 1,200` or `epoch 17`."""
        return f"{'epoch' if self.unit == 'epoch' else 'step'} {step:,.0f}"
