"""What an audit can find."""

from dataclasses import dataclass
from typing import Literal

type Kind = Literal["jump", "wrong-clock", "unfinished", "climb", "zero", "spike", "divergence"]


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong in a run.

    Attributes:
        kind: `"jump"`, `"wrong-clock"`, `"unfinished"`, `"climb"`, `"zero"`, `"spike"` or `"divergence"`.
        step: Where, in the log's own unit.
        message: What happened.
        fix: What to do about it.
    """

    kind: Kind
    step: int
    message: str
    fix: str

    def __str__(self) -> str:
        return f"{self.message} Fix: {self.fix}"
