"""What a training program printed: lines of `name value` among any other text.

Most lines repeat an earlier one's words with other numbers. So lines are grouped by their words, one of each group is
read in full, and the others are read by where its numbers stand.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from stepsize.runs.logs import columns
from stepsize.runs.logs.table import Table
from stepsize.trials import pairs

_SAMPLE = 200_000  # Characters at each end.
_LONGEST_LINE = 4_000
_MANY = 20  # Lines of a group.
_FEWEST_LINES = 2
_LAST_LINES = 200
_BLOCK = 5_000  # Lines. The matches of so few stay in the cache.
_NO_WORDS = "0123456789.,+ #=>█▏▎▍▌▋▊▉━-"  # Numbers, spacing and progress bars.
_VARYING = f"[{_NO_WORDS}]"
_DIGIT_OF_A_NAME = r"(?<=[a-z_])\d(?=[a-z_]* ?loss)|(?<=loss)\d|(?<=loss_)\d|\d(?=d loss)"
_COUNT = r"\d[\d,]*"
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?\b")
_LOOKALIKES = {"\b": "", "\u00a0": " ", "\u202f": " ", "−": "-"}  # As a web page or a progress bar leaves them.
_ANY_DIGIT = str.maketrans("123456789", "0" * 9)
# A position such as `10/391` or `[ 10/391]`, which is no date, size or time.
_COUNTER = re.compile(rf"(?<![\w/.:,-])(?P<value>{_COUNT}) ?/ *(?P<total>{_COUNT})(?![\w/.])")
# The count before that of the batches, as in `Train: 3 [10/391]` and `[3/90][10/391]`.
_UNNAMED_EPOCH = re.compile(r"(?:\btrain: +|\[ *)(?P<value>\d+)(?: |(?:/\d+)?\] ?)\[ *\d+ ?/", re.I)
# A line that is a bare count, then nothing but names with their values.
_COUNT_FIRST = re.compile(rf" *(?P<value>\d+)(?=(?:\s+[a-z][\w/]*[\s:=]+{pairs.NUMBER})+\s*$)", re.I)
_RUNNING_MEAN = re.compile(rf"\s*\( *(?P<value>{pairs.NUMBER})\)", re.I)
_QUALIFIERS = re.compile(
    r"learning|global|total|loss|max|min|best|final|base|initial|peak|num|(?:lm|\w+)(?= loss)", re.I
)
_FILLERS = re.compile(r"info|debug|warning|the|with|and|avg|average|mean|current|running|batch|epoch|step|iter", re.I)
_STEP, _STEPS, _EPOCH, _EPOCHS, _BATCH, _BATCHES = "step", "total steps", "epoch", "total epochs", "batch", "batches"
_OF_THE_CLOCK = (_STEP, _STEPS, _EPOCH, _EPOCHS, _BATCH, _BATCHES)


class _Field(NamedTuple):
    name: str
    start: int
    end: int


def is_console(text: str, named: Collection[str]) -> bool:
    """Whether several lines near the start or the end name a loss or a rate with its value, or any three numbers."""
    asked, found = set(map(columns.words, named)), 0
    for line in _plain(text[:_SAMPLE] + text[_SAMPLE:][-_SAMPLE:]).split("\n"):
        if re.search("[a-df-z]{2}", line, re.I):  # A row of numbers has at most an exponent.
            names = {field.name for field in _fields(line)}
            is_counted = len(names) > 2 or bool(_COUNT_FIRST.match(line[:_LONGEST_LINE]))
            found += is_counted or any(_is_measured(name) or columns.words(name) in asked for name in names)
        if found >= _FEWEST_LINES:
            return True
    return False


def read_console(text: str, named: Collection[str]) -> Table:
    """Read every named number, with a row for each line."""
    text, notes = _plain(text), []
    if _has_decimal_commas(text):
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
        notes.append("Commas in numbers were read as decimal marks.")
    lines = text.split("\n")
    if _ends_half_written(lines):
        lines.pop()
        notes.append("The last line is half-written, and was skipped.")
    cells = _cells(lines)
    asked = set(map(columns.words, named))
    measured = [name for name in cells if _is_measured(name) or columns.words(name) in asked]
    measured = measured or [name for name in cells if columns.is_training(name) or columns.is_held_out(name)]
    table = Table({}, planned=_stated_length(cells), planned_epochs=_stated_epochs(cells), notes=notes, is_printed=True)
    clock = _clock(cells, [cells[name].index for name in measured], table)
    # The settings that a program prints first have names such as `learning_rate` too.
    first = min((own.index[0] for own in clock.values() if len(own)), default=0)
    others = {name: own.loc[first:] for name, own in cells.items() if name not in _OF_THE_CLOCK}
    table.columns = clock | {name: own for name, own in others.items() if len(own) > 1 or name in asked}
    return table


def _plain(text: str) -> str:
    for mark, plain in _LOOKALIKES.items():
        text = text.replace(mark, plain)
    return pairs.COLOUR.sub("", text) if "\x1b" in text else text


def _has_decimal_commas(text: str) -> bool:
    """Whether losses and rates are printed as `2,31`, as Java and .NET do in many countries."""
    tail = text[-_SAMPLE // 10 :]
    found = (match for match in pairs.NAMED.finditer(tail) if _is_measured(match["name"]))
    marks = (re.match(r"[-+]?\d+(?:([.,])\d+)+", tail[match.start("value") :][:50]) for match in found)
    return {mark[1] for mark in marks if mark} == {","}


def _ends_half_written(lines: list[str]) -> bool:
    """Whether the last line has no end, and is only the start of lines like it. Many a whole one has no end either."""
    *earlier, last = (line.translate(_ANY_DIGIT).rstrip() for line in lines[-_LAST_LINES:])
    return "0" in last and last not in earlier and any(line.startswith(last) for line in earlier)


@cache
def _is_measured(name: str) -> bool:
    return any(columns.matches(role, [name]) for role in ("loss", "validation", "rate"))


def _fields(line: str) -> Iterator[_Field]:
    """Yield the name and the place of each number of a line that has one."""
    line = line[:_LONGEST_LINE]
    splits = [(match.start(), match[1].lower()) for match in pairs.SPLIT.finditer(line)]

    def split_before(position: int) -> str:
        return next((split for start, split in reversed(splits) if start < position), "")

    clocks = {match.start("value"): _EPOCH for match in _UNNAMED_EPOCH.finditer(line)}
    clocks |= {m.start("value"): _EPOCH if m["unit"].lower() == "epoch" else _STEP for m in pairs.CLOCK.finditer(line)}
    if not clocks and (match := _COUNT_FIRST.match(line)):
        clocks[match.start("value")] = _STEP
    for match in _COUNTER.finditer(line):
        name = clocks.pop(match.start(), _BATCH)
        if name == _EPOCH or split_before(match.start()) in ("", "train"):  # Validation counts batches of its own.
            yield _Field(name, *match.span("value"))
            yield _Field({_EPOCH: _EPOCHS, _STEP: _STEPS, _BATCH: _BATCHES}[name], *match.span("total"))
    for start, name in clocks.items():
        if number := _THOUSANDS.match(line[start:]) or re.match(r"\d+(?:\.\d+)?", line[start:]):
            yield _Field(name, start, start + number.end())
    for match in pairs.NAMED.finditer(line):
        if not (pairs.CLOCK.match(line, match.start()) or re.match(r"[:/]\d", line[match.end() :])):
            split = split_before(match.start())
            # In `0.7 (0.9)`, the first is of one batch. Validation's result is the second, the mean so far.
            mean = _RUNNING_MEAN.match(line, match.end()) if split not in ("", "train") else None
            start, end = (mean or match).span("value")
            grouped = _THOUSANDS.match(line, start)
            yield _Field(_full_name(line, match, split), start, grouped.end() if grouped else end)


def _full_name(line: str, match: re.Match[str], split: str) -> str:
    """Return a name with the word before it, as in `learning rate`, and with its split, as in `val loss`."""
    name = match["name"]
    before = pairs.WORD_BEFORE.search(line[max(match.start() - 40, 0) : match.start()])
    if before and not _FILLERS.fullmatch(before[1]) and _QUALIFIERS.match(f"{before[1]} {name}"):
        name = f"{before[1]} {name}"
    is_of_other_data = split not in ("", "train") and "loss" in name.lower() and not pairs.NAMES_SPLIT.search(name)
    return f"{split} {name}" if is_of_other_data else name


def _cells(lines: list[str]) -> dict[str, pd.Series[float]]:
    words = "\n".join(lines).encode().translate(None, _NO_WORDS.encode()).split(b"\n")
    groups, _ = pd.factorize(np.array(words, object))
    order, every = np.argsort(groups, kind="stable"), np.array(lines, object)
    pieces: defaultdict[str, list[pd.Series[float]]] = defaultdict(list)
    singles: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        read = len(rows)
        while min(len(rows), read) >= _MANY:  # `L1 loss` and `L2 loss` have the same words, but not one pattern.
            left = _read_alike(every[rows].tolist(), rows, pieces)
            rows, read = left, len(rows) - len(left)
        for row in rows.tolist():
            for name, start, end in reversed([*_fields(lines[row])]):
                singles[name][row] = _number(lines[row][start:end])
    for name, own in singles.items():
        pieces[name].append(pd.Series(own, dtype=float))
    return {name: pd.concat(own).sort_index() for name, own in pieces.items()}


def _read_alike(lines: list[str], rows: np.ndarray, pieces: dict[str, list[pd.Series[float]]]) -> np.ndarray:
    """Read lines that have the same words by the first one's pattern. Return the rows that do not fit it."""
    sample = lines[0]
    fields = {field.name: field for field in reversed([*_fields(sample)])}
    if not (places := sorted({field[1:] for field in fields.values()})):
        return rows[:0]
    pattern, position = "", 0
    for start, end in places:
        if start < position:
            return rows
        pattern += _loosely(sample[position:start]) + r"([-+0-9.,]*[0-9](?:[eE][-+]?[0-9]+|)|-?[a-zA-Z]+)"
        position = end
    split, unfit = re.compile(f"(?:{pattern}|)[^\n]*\n", re.ASCII).split, []
    for first in range(0, len(lines), _BLOCK):
        # Each line gives the empty text before it, and then its numbers or None.
        _, *found = split("\n".join([*lines[first : first + _BLOCK], ""]))
        texts, own = np.array(found, object).reshape(-1, len(places) + 1), rows[first : first + _BLOCK]
        fits = texts[:, 0].astype(bool)
        for name, field in fields.items():
            pieces[name].append(pd.Series(_numbers(texts[fits, places.index(field[1:])]), own[fits]))
        unfit.append(own[~fits])
    return np.concatenate(unfit)


def _loosely(text: str) -> str:
    """Return a pattern for this text with any other numbers, spacing and progress in its bar."""
    *parts, last = re.split(f"((?:(?!{_DIGIT_OF_A_NAME}){_VARYING})+)", text, flags=re.I)
    patterns = [f"{_VARYING}*" if index % 2 else re.escape(part) for index, part in enumerate(parts)]
    if parts and not last:  # What stands just before a value must not swallow its digits or its sign.
        pieces = re.findall(r"\d+| +|.", parts[-1])
        patterns[-1] = "".join(r"\d+" if x.isdigit() else " *" if x.isspace() else re.escape(x) for x in pieces)
    return "".join(patterns) + re.escape(last)


def _numbers(texts: np.ndarray) -> np.ndarray:
    try:
        return np.fromiter(map(float, texts.tolist()), float, len(texts))
    except ValueError:
        return np.array([_number(text) for text in texts])


def _number(text: str) -> float:
    try:
        return float(text.replace(",", ""))
    except ValueError:  # Such as None.
        return np.nan


def _stated_length(cells: dict[str, pd.Series[float]]) -> int | None:
    stated = [cells[name].iloc[-1] for name in columns.matches("planned", cells) if name != _STEPS]
    return int(stated[0]) if stated and 0 < stated[0] < np.inf else None


def _stated_epochs(cells: dict[str, pd.Series[float]]) -> int | None:
    """Return the number of epochs, from a counter such as `3/90` or from the settings."""
    stated = [cells[name].iloc[-1] for name in ([_EPOCHS] if _EPOCHS in cells else columns.matches("epochs", cells))]
    return int(stated[0]) if stated and 0 < stated[0] < np.inf else None


def _headings(cells: dict[str, pd.Series[float]], epochs: pd.Series[float]) -> pd.Index:
    """Return the lines that open an epoch with no count or loss of their own, such as `Epoch 3, lr 0.01`."""
    losses = [name for name in cells if _is_measured(name) and not columns.matches("rate", [name])]
    others = [own.index for name, own in cells.items() if name in (_STEP, _BATCH, *losses)]
    opening = epochs.index[epochs.diff() != 0].intersection(cells[_EPOCH].index)
    return opening[~opening.isin(np.concatenate(others))]


def _clock(cells: dict[str, pd.Series[float]], measured: list[pd.Index], table: Table) -> dict[str, pd.Series[float]]:
    """Give each line that measures something the step or the epoch that was printed with it, or last before it."""
    rows = np.flatnonzero(np.bincount(np.concatenate([np.empty(0, int), *measured])))
    empty = pd.Series(np.empty(0), np.empty(0, int))
    name, total = (_STEP, _STEPS) if _STEP in cells else (_BATCH, _BATCHES)
    counts, totals, epochs = (cells.get(each, empty) for each in (name, total, _EPOCH))
    if name == _BATCH and len(totals):  # Other bars count shards, files or validation batches.
        usual = totals.reindex(rows, method="ffill").mode()
        counts, totals = (own[totals.isin(usual[:1])] for own in (counts, totals))
        once_an_epoch = len(counts) <= epochs.nunique() and not (epochs % 1).any()
        if once_an_epoch and not counts.index.isin(rows).any():  # Such as early stopping's patience.
            counts = totals = empty
    counts, totals, epochs = (own.reindex(rows, method="ffill").dropna() for own in (counts, totals, epochs))
    both = counts.index.intersection(epochs.index)
    new_epoch = np.diff(epochs[both]) > 0
    all_epochs = table.planned_epochs
    if (
        len(totals)
        and new_epoch.any()
        and not (epochs % 1).any()
        and np.mean(np.diff(counts[both])[new_epoch] <= 0) > 0.5
    ):
        if counts.nunique() > 1:
            totals = totals.reindex(epochs.index).bfill()
            counts = counts.reindex(epochs.index).mask(epochs.index.isin(_headings(cells, epochs)), 0)
            # An attempt that was given up may have had another batch size.
            attempts = ((epochs.diff() < 0) | ((epochs.diff() == 0) & (counts.diff() < 0))).cumsum()
            per_epoch = totals.groupby(attempts).transform("max")
            table.planned = all_epochs and int(per_epoch.iloc[-1] * all_epochs)
            return {_STEP: ((epochs - min(epochs.min(), 1)) * per_epoch + counts).dropna(), _EPOCH: epochs}
        counts = empty
    if len(totals) and len(counts) and epochs.nunique() == 1 and not epochs.iloc[0] % 1 and (all_epochs or 1) > 1:
        # Until a second epoch starts, nothing tells whether `step 50/436` counts one epoch or the run.
        table.planned = int(totals.iloc[-1] * (all_epochs or 1)) if name == _BATCH else table.planned
    elif len(counts) and len(totals):
        table.planned = int(totals.iloc[-1])
    return {name: own for name, own in ((_STEP, counts), (_EPOCH, epochs)) if len(own)}
