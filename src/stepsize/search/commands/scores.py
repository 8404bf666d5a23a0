"""Finding a score in a program's output or result file."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from stepsize.schedules.arguments import unknown

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf|infinity|null|none|na)\b)"
# After a name: a quote, a separator or table rule, perhaps a wrapper such as `tensor(`, then the number.
_VALUE = rf"""["']?[\s:=|│]+(?:[\w.]+\(\[?)?["']?(?P<value>{_NUMBER})(?P<comma>,\d+)?"""
_NAMED = re.compile(rf"(?<![\w/.-])(?P<name>[a-z][\w/.-]{{0,60}}){_VALUE}", re.IGNORECASE)
_RECORD = re.compile(r"\b(best|min|max|lowest|highest) $", re.IGNORECASE)  # A running best hides how a run ended.
_LONGEST_LINE = 1_000_000


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(_LONGEST_LINE):
            yield _COLOUR.sub("", line) if "\x1b" in line else line


def _last_named(lines: Iterable[str], metric: str) -> str | None:
    words = re.split(r"[_\s]+", metric.strip().lower())
    pattern = re.compile(rf"(?<![\w/.-]){'[_ ]'.join(map(re.escape, words))}{_VALUE}", re.IGNORECASE)
    wanted, last, record = words[0], None, None
    for line in lines:
        for match in pattern.finditer(line) if wanted in line.lower() else ():
            if _RECORD.search(line, max(match.start() - 10, 0), match.start()):
                record = match
            else:
                last = match
    last = last or record
    if last and last["comma"] and last["value"].lstrip("+-").isdigit():
        raise ValueError(f"{last[0]!r} is ambiguous: print the score with a decimal point and no thousands separator.")
    return last and last["value"]


def _last_in_column(path: Path, metric: str) -> str | None:
    from stepsize.runs.logs.columns import words
    from stepsize.runs.logs.files import read_tables

    tables = read_tables(path, [metric], finished=True).values()
    found = [table.numbers(name) for table in tables for name in table.columns if words(name) == words(metric)]
    return str(found[-1].iloc[-1]) if found else None


def read_metric(path: Path, metric: str | None) -> float:
    """Return the last value of `metric` in a log, JSON or CSV file; without a name, the number on its last line."""
    if metric is None:
        found = [line for line in _lines(path) if line.strip()][-1:]
        text = found[0].strip() if found else ""
    elif path.suffix.lower() in (".csv", ".tsv"):
        text = _last_in_column(path, metric) or ""
    else:
        text = _last_named(_lines(path), metric) or ""
    if re.fullmatch(_NUMBER, text, re.IGNORECASE):
        return math.nan if text.lower().lstrip("+-").startswith("n") else float(text)
    if text and metric:
        raise ValueError(f"The last {metric} in {path} is {text!r:.80}, which is not a number.")
    names = list(dict.fromkeys(match["name"] for line in _lines(path) for match in _NAMED.finditer(line)))[-30:]
    if metric is None:
        raise ValueError(f"The last line of {path} is not a number: name the score with --metric ({', '.join(names)}).")
    hint = unknown("metric", metric, names) if names else f"Expected a column {metric}, or text like {metric}=0.25."
    raise ValueError(f"{path} has no value of {metric}. {hint}")
