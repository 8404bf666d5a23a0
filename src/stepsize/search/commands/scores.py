"""Finding the score in a program's output. Where several numbers could be it, none is chosen."""

import math
import re
import shlex
from collections import Counter, deque
from dataclasses import dataclass

from stepsize.schedules.arguments import unknown
from stepsize.trials.pairs import CLOCK, COLOUR, DIGITS, NAMED, NAMES_SPLIT, NUMBER, SPLIT, VALUE, WORD_BEFORE

_LOSS = re.compile(rf"(?<![a-z])loss{VALUE}", re.I)

# What stands before a value tells which quantity it is.
_CONTEXT = 300
_RANK = re.compile(r"(?<![a-z])(?:rank|process|worker|(?<=\[)gpu|(?<=\[)default)[\s:=#]*\d+\b(?![.%])", re.I)
_OTHER_WEIGHTS = re.compile(r"\b(ema|swa|teacher|student)\b", re.I)
_FILLER = re.compile(
    r"final|last|current|initial|starting|untrained|baseline|done|finished|completed?|end|epoch|step|info|debug"
    r"|the|a|with|and|is|of|got|new|best|results?|train\w*|val\w*|eval\w*|dev|test\w*",
    re.I,
)
_BEST_SO_FAR = re.compile(
    r"(?<!new )\bbest(?:(?: [a-z-]+){0,3}[ :(]+$| (?:epoch|step|iter|model|checkpoint|result))"
    r"|\b(?:min|max|minimum|maximum|lowest|highest)(?: (?:val|eval|dev|test|train)\w*)? $",
    re.I,
)
# What follows a value can be a rival to it: `50.0 (76.1)` and `0.3/0.4`.
_RIVAL = re.compile(rf"%? ?(?:\( *(?=[\d.e-]+ *\))|/ ?)(?P<value>{DIGITS})", re.I)
_FRACTION = re.compile(r"(\d{1,18}) ?/ ?([1-9]\d{0,18}) ?\( *(\d+\.?\d*) ?%\)")

_STALE_SHARE = 0.05
_STALE_STEPS = 3  # An interval such as {steps/4} is rounded down.
_LINES_FOR_HINTS = 200


class ScoreError(ValueError):
    """The output has no score that can be trusted."""


@dataclass(frozen=True)
class _Candidate:
    line: str
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.line[self.start : self.end].strip()

    @property
    def before(self) -> str:
        return self.line[max(self.start - _CONTEXT, 0) : self.start]

    def share(self) -> float | None:
        """Read `9900/10000 (99%)` as 0.99, which has more digits than the percentage."""
        if found := _FRACTION.match(self.line, self.start):
            share = int(found[1]) / int(found[2])
            return share if abs(100 * share - float(found[3])) <= 1 else None
        return None

    def rival(self) -> _Candidate | None:
        found = _RIVAL.match(self.line, self.end) if self.share() is None else None
        return _Candidate(self.line, *found.span("value")) if found else None

    def __str__(self) -> str:
        """The value, its line, and a pattern that would choose it."""
        pieces = re.split(rf"((?i:{_RANK.pattern})|\s+|(?<![\w@.-])[-+]?{DIGITS})", self.before[-80:])
        general = (
            r"\s+" if piece.isspace() else r"\S+" if re.fullmatch(NUMBER, piece) else re.escape(piece)
            for piece in pieces
        )
        pattern = "^" * (self.start <= 80) + "".join(general) + r"([-+.\w]+)"
        line = self.line[max(self.start - 120, 0) : self.end + 60].strip()
        return f"  {self.text} in: {line}\n    pattern: {shlex.quote(pattern)}"


class ScoreReader:
    """Takes output a line at a time, and keeps the last value of each quantity that goes by the metric's name.

    Args:
        metric: The score's name. Without it or a pattern, the score is the last line.
        pattern: A regular expression whose one group is the score. Its last match counts.
    """

    def __init__(self, metric: str | None, pattern: str | None = None) -> None:
        self._metric, self._pattern = metric, None if pattern is None else _compile(pattern)
        words = re.split(r"[_\s]+", (metric or "").strip().lower())
        self._first_word = words[0]
        self._named = re.compile(rf"(?<![\w/.-]){'[_ ]'.join(map(re.escape, words))}{VALUE}", re.I)
        self._latest: dict[object, _Candidate] = {}
        self._best_so_far: dict[object, _Candidate] = {}
        self._same_moment: list[_Candidate] = []
        self._recent: deque[str] = deque(maxlen=_LINES_FOR_HINTS)
        self._clock: dict[str, float] = {}
        self._clock_at_score: dict[str, float] = {}
        self._trained_to: dict[str, float] = {}
        self._later_lines: Counter[str] = Counter()
        self._loss_is_lost = self._lost_since_score = False

    def take(self, line: str, process: int = 0) -> None:
        """Read the next line, which `process` wrote."""
        line = COLOUR.sub("", line).rstrip()
        if not line:
            return
        self._recent.append(line[-2000:])
        clock = {"epoch" if unit.lower() == "epoch" else "step": float(at) for unit, at in CLOCK.findall(line)}
        self._clock |= clock
        losses = [loss for loss in _LOSS.finditer(line) if "best" not in line[: loss.start()][-20:].lower()]
        if losses:
            self._loss_is_lost = self._lost_since_score = _is_non_finite(losses[-1]["value"])
        if self._take_scores(line, process):
            self._clock_at_score, self._trained_to, self._lost_since_score = dict(self._clock), {}, False
            self._later_lines = Counter(clock.keys())
        elif losses and {split.lower() for split in SPLIT.findall(line)} <= {"train"}:
            self._trained_to |= clock
            self._later_lines.update(clock.keys())

    def _take_scores(self, line: str, process: int) -> bool:
        """Keep a line's candidates. Return whether it gave the score as of now."""
        if self._pattern:
            matches = [match for match in self._pattern.finditer(line) if match[1] is not None]
            if matches:
                self._latest[None] = _Candidate(line, *matches[-1].span(1))
            return bool(matches)
        if self._metric is None:
            is_number = re.fullmatch(rf"\s*{NUMBER}", line, re.I) is not None
            self._latest = self._latest | {process: _Candidate(line, 0, len(line))} if is_number else {}
            return is_number
        found = False
        for match in self._named.finditer(line) if self._first_word in line.lower() else ():
            before = line[max(match.start() - _CONTEXT, 0) : match.start()]
            candidate, key = _Candidate(line, *match.span("value")), (process, *self._quantity(before))
            if _BEST_SO_FAR.search(before):  # It hides how the run ended, so it counts only if there is no other.
                self._best_so_far[key] = candidate
                found |= not self._latest
                continue
            # Processes whose output a launcher passes on show only as lines that repeat the same step.
            earlier = self._latest.get(key)
            repeats = earlier and earlier.before == candidate.before and CLOCK.search(before) and "%" not in before
            self._same_moment = [*self._same_moment[-8:], earlier] if earlier and repeats else []
            self._latest[key], found = candidate, True
        return found

    def _quantity(self, before: str) -> list[str]:
        """Return the words that set a value apart from others of the same name, such as `train` and `rank 1`."""
        marks = _RANK.findall(before)[:1] + _OTHER_WEIGHTS.findall(before)[-1:]
        if not NAMES_SPLIT.search(self._metric or ""):
            marks += SPLIT.findall(before)[-1:]
            marks += [word for word in WORD_BEFORE.findall(before) if not _FILLER.fullmatch(word)]
        return [mark.lower() for mark in marks]

    @property
    def shows_divergence(self) -> bool:
        """Whether the last loss or score that was printed is NaN or infinite."""
        return self._loss_is_lost or any(_is_non_finite(one.text) for one in self._latest.values())

    def score(self, source: str = "The output") -> float:
        """Return the score, which is NaN for a run that diverged."""
        candidates = [*self._same_moment, *(self._latest or self._best_so_far).values()]
        if self._lost_since_score:
            return math.nan
        if not candidates:
            raise ScoreError(self._why_missing(source))
        for one in candidates:
            if not re.fullmatch(NUMBER, text := one.text, re.I):
                raise ScoreError(f"The pattern found {text!r:.80}, which is not a number: narrow its group.")
            if text.lstrip("+-").isdigit() and (comma := re.match(r",\d+", one.line[one.end :])):
                raise ScoreError(
                    f"{text + comma[0]!r} is ambiguous: print the score with a decimal point and no thousands mark."
                )
        # A summary that repeats one of two rivals settles which is meant.
        readings = [[one, *filter(None, [None if self._pattern else one.rival()])] for one in candidates]
        agreed = set.intersection(*({str(self._value(one)) for one in reading} for reading in readings))
        if len(agreed) != 1:
            distinct = {str(self._value(one)): one for reading in readings for one in reading}
            raise ScoreError(
                f"{source} has several values that could be the score. Choose with a fuller name in metric=, or with "
                "pattern=. If several processes print it, print their mean from one of them. The candidates:\n"
                + "\n".join(map(str, list(distinct.values())[-8:]))
            )
        if math.isfinite(value := float(agreed.pop())):
            self._refuse_if_stale()
        return value

    def _value(self, candidate: _Candidate) -> float:
        if not self._pattern and (share := candidate.share()) is not None:
            return share
        return math.nan if candidate.text.lstrip("+-").lower().startswith("n") else float(candidate.text)

    def _refuse_if_stale(self) -> None:
        for unit, reached in self._trained_to.items():
            if self._later_lines[unit] > 1:  # A lone summary after a score that names no step shows nothing.
                refuse_if_stale(self._metric or "score", unit, self._clock_at_score.get(unit, 0), reached)

    def _why_missing(self, source: str) -> str:
        if self._pattern:
            return f"{source} has no line that matches the pattern {self._pattern.pattern!r}."
        names = list(dict.fromkeys(match["name"] for line in self._recent for match in NAMED.finditer(line)))[-30:]
        if self._metric is None:
            return (
                f"{source} does not end in a number: name the score with metric=. It has {', '.join(names) or 'none'}."
            )
        hint = unknown("metric", self._metric, names) if names else f"Expected text like '{self._metric}=0.25'."
        return (
            f"{source} has no value of {self._metric}. {hint} If the script scores only now and then, "
            "give it {steps} as the interval."
        )


def refuse_if_stale(metric: str, unit: str, scored_at: float, reached: float) -> None:
    """Raise if training went on for long after the last score. `unit` is `"step"` or `"epoch"`."""
    slack = 0 if unit == "epoch" else _STALE_STEPS if scored_at else 1
    if reached - scored_at > max(_STALE_SHARE * reached, slack):
        raise ScoreError(
            f"The last {metric} is from {unit} {scored_at:g}, but training went on to {unit} {reached:g}. Make the "
            f"script score at the end, by giving it {{{unit}s}} as the interval between evaluations."
        )


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None
    if compiled.groups != 1:
        raise ValueError(
            rf"The pattern needs exactly one group, around the score, as in 'Acc: (\S+)'. It has {compiled.groups}."
        )
    return compiled


def _is_non_finite(text: str) -> bool:
    return text.strip(" +-").lower() in ("nan", "inf", "infinity")
