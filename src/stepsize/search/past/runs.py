"""Finished runs as numbers, from a table of cells."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from stepsize.runs.logs.table import Table, listing
from stepsize.schedules.arguments import SUFFIXES
from stepsize.search.also.setting import MOST_SETTINGS, role_of
from stepsize.search.past import columns

MOST_RUNS = 1_000_000
LENGTHS = ("tokens", "steps", "epochs")
_DIVERGED = r"(?i).*\b(diverge[ds]?|blew up|nan|inf(inity)?)\b.*"
_UNFINISHED = r"(?i).*(crash|fail|kill|running|prune|wait|pend|schedul|stop|cancel|preempt|timeout|oom|error|unfin).*"
_TOKENS_A_BATCH = 2**15  # A batch size of at least this counts tokens, not sequences.
_NEARLY = 0.98  # Of its planned length, for a run to count as finished.


@dataclass
class Runs:
    """A row for each run that finished or diverged.

    Attributes:
        frame: Has `peak` and `score`, which is NaN for a run that diverged; `size`, `tokens`, `steps` and `epochs`
            where they are known; and the settings.
        settings: The names of the columns that hold other settings.
        metric: The score's name.
        notes: What was left out or assumed.
        kinds: The optimizer, data set and the like, where the table names them.
    """

    frame: pd.DataFrame
    settings: list[str]
    metric: str
    notes: list[str] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)


def read_runs(table: Table, named: Mapping[str, str], given: Mapping[str, Any]) -> Runs:
    """Read the runs of a table, given the columns that the user has named, and the values that they have given."""
    roles, notes = columns.named(named, [*table.columns, *table.empty]), list(table.notes)
    if empty := [name for name in roles.values() if name not in table.columns]:
        raise ValueError(f"The column {empty[0]!r} is empty.")
    usable = [name for name in table.columns if name not in roles.values() and not _is_switched_off(table, name)]
    for role in (*columns.ROLES, "reached", "accumulate", "sequence"):
        if role not in roles and (found := columns.find(role, usable)):
            roles[role] = found
    if not table.columns:
        raise ValueError("The table has no rows.")
    for role, option in (("peak", "columns={'peak': NAME}"), ("score", "metric=")):
        if role not in roles:
            what = "learning rate" if role == "peak" else "loss"
            raise ValueError(f"No column looks like the {what}: name it with {option}. There are {table.listing()}.")
    if len(rows := table.columns[roles["peak"]].index) > MOST_RUNS:
        raise ValueError(f"These are {len(rows):,} runs, and the limit is {MOST_RUNS:,}: give a sample of them.")

    numeric = {role: name for role, name in roles.items() if role not in ("score", "state")}
    numeric |= {columns.bare(name): name for name in usable if name not in roles.values() and _is_set(table, name)}
    frame = pd.DataFrame({role: _amounts(table, name) for role, name in numeric.items()}).reindex(rows)
    frame = _chosen(frame, table, {name: value for name, value in given.items() if isinstance(value, str)})
    frame = _finished(frame, table, roles, notes)
    kinds = _one_kind(frame, table)
    if "accumulate" in frame and "batch_size" in frame and re.search("device|gpu|micro", roles["batch_size"]):
        frame["batch_size"] *= frame["accumulate"].fillna(1)
    frame = _in_both_units(frame)
    frame = _complete(frame.drop(columns=["accumulate", "reached", "sequence"], errors="ignore"), notes)
    settings = _settings(frame, [*named, *given], notes)
    return Runs(frame.astype(float), settings, roles["score"], notes, kinds)


def _in_both_units(frame: pd.DataFrame) -> pd.DataFrame:
    """Add the length in steps or in tokens, where the tokens of an update are known."""
    if "batch_size" not in frame:
        return frame
    batch = frame["batch_size"]
    tokens = batch.where(batch >= _TOKENS_A_BATCH, batch * frame.get("sequence", np.nan))
    if "tokens" in frame and "steps" not in frame:
        return frame.assign(steps=frame["tokens"] / tokens)
    return frame.assign(tokens=frame["steps"] * tokens) if "steps" in frame and "tokens" not in frame else frame


def _is_switched_off(table: Table, name: str) -> bool:
    """Trainer keeps `max_steps` at −1 where epochs set the length."""
    return columns.bare(name) == "max_steps" and not (pd.to_numeric(table.columns[name], "coerce") > 0).any()


def _is_set(table: Table, name: str) -> bool:
    cells = table.columns[name]
    return columns.is_setting(name) and all(cells.astype(str).str.fullmatch(r"\s*[\d.,]+([eE][+-]?\d+)?\s*"))


def _amounts(table: Table, name: str) -> pd.Series[float]:
    """Return a column as numbers, which may be written as 125M or 1.3B."""
    cells = table.columns[name]
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    parts = cells.astype(str).str.extract(r"(?i)^\s*([\d.,]+)\s*([kmbgt])\s*$")
    plain = Table({name: parts[0].where(parts[0].notna(), cells)}, table.decimal).numbers(name)
    return plain * parts[1].str.lower().map(SUFFIXES).astype(float).fillna(1).reindex(plain.index)


def _text(table: Table, name: str, rows: pd.Index) -> pd.Series[str]:
    return table.columns[name].astype(str).str.strip().reindex(rows).fillna("")


def _chosen(frame: pd.DataFrame, table: Table, wanted: Mapping[str, str]) -> pd.DataFrame:
    for key, name in columns.named({key: key for key in wanted}, table.columns).items():
        cells = _text(table, name, frame.index)
        if not (matches := cells.str.casefold() == wanted[key].strip().casefold()).any():
            raise ValueError(f"No run has {name} {wanted[key]!r:.80}. They have {listing(sorted(set(cells)))}.")
        frame = frame[matches]
    return frame


def _finished(frame: pd.DataFrame, table: Table, roles: Mapping[str, str], notes: list[str]) -> pd.DataFrame:
    """Add the scores, and leave out runs that stopped early for any other reason than divergence."""
    name, written = roles["score"], _text(table, roles["score"], frame.index)
    is_word = written.str.fullmatch(r"[^\W\d_][^\d(]*") | written.str.fullmatch(_DIVERGED)
    cells = table.columns[name].reindex(written.index[~is_word]).dropna()
    if written.str.endswith("%").any():
        cells = cells.astype(str).str.rstrip("% ")
    scores = Table({name: cells}, table.decimal).numbers(name)
    scores = scores.reindex(frame.index).replace([np.inf, -np.inf], np.nan)
    state = _text(table, roles["state"], frame.index) if "state" in roles else pd.Series("", frame.index)
    diverged = written.str.fullmatch(_DIVERGED) | state.str.fullmatch(_DIVERGED)
    # Trackers export NaN as an empty cell, but a run at a gentle peak is more likely not to have been scored.
    is_gentle = frame["peak"] < frame["peak"][scores.notna()].median()
    ended = ~is_word & ~state.str.fullmatch(_UNFINISHED) & ~(is_gentle & (written == ""))
    if "reached" in frame and "steps" in frame:
        ended &= ~(frame["reached"] < _NEARLY * frame["steps"])
    elif "reached" in frame:
        frame = frame.assign(steps=frame["reached"].mask(diverged))
    if left_out := int((~(ended | diverged)).sum()):
        notes.append(f"Runs that did not finish were left out: {left_out:,}.")
    if unscored := int((ended & ~diverged & (written == "")).sum()):
        notes.append(f"Runs that ended without a score were taken to have diverged: {unscored:,}.")
    kept: pd.DataFrame = frame.assign(score=scores.mask(diverged))[ended | diverged]
    return kept


def _one_kind(frame: pd.DataFrame, table: Table) -> dict[str, str]:
    """Return what kind of job the runs are, having checked that it is one."""
    found = {}
    for name in filter(columns.is_kind, table.columns):
        cells = _text(table, name, frame.index).str.casefold()
        kinds = sorted(set(cells) - {""})
        names_the_size = "size" in frame and re.match("model|arch", columns.bare(name))
        if kinds[1:] and not (names_the_size and cells.groupby(frame["size"]).nunique().max() == 1):
            raise ValueError(
                f"The runs differ in {name} ({listing(kinds)}), and so in their best peaks: "
                f"choose with given={{{columns.bare(name)!r}: {kinds[0]!r:.80}}}."
            )
        if kinds and not names_the_size:
            found[columns.bare(name)] = kinds[0]
    return found


def _complete(frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Leave out runs that lack a number which they are placed by. A setting that is missing was at its default."""
    frame = frame.drop(columns=[name for name in frame if name != "score" and not frame[name].count()])
    if "peak" in frame and (frame["peak"] < 0).any():
        raise ValueError("Some learning rates are negative: give the rates themselves, and not their logarithms.")
    lengths = [name for name in LENGTHS if name in frame]
    length = max(lengths, key=lambda name: frame[name].count(), default=None)
    needed = [name for name in ("peak", "size", length, "batch_size") if name and name in frame]
    whole = ((frame[needed] > 0) & (frame[needed] < np.inf)).all(axis=1)
    if left_out := int((~whole).sum()):
        notes.append(f"Runs that lack one of {', '.join(needed)} were left out: {left_out:,}.")
    frame = frame[whole]
    if not frame["score"].count():
        raise ValueError("No run has finished with a score.")
    frame = frame.drop(columns=[name for name in lengths if not (frame[name] > 0).all()])
    return frame.fillna({name: frame[name].mode()[0] for name in frame if name != "score" and frame[name].count()})


def _settings(frame: pd.DataFrame, named: Collection[str], notes: list[str]) -> list[str]:
    """Return those that tell runs of one size and length apart, and the batch size."""
    others = [str(name) for name in frame if name not in (*columns.ROLES, *LENGTHS)]
    others = [name for name in others if frame[name].nunique() > 1 or name in named]
    if "size" in frame and frame["size"].nunique() < len(frame) / 2:  # A width or a depth only spells out the size.
        others = [name for name in others if frame.groupby("size")[name].nunique().max() > 1 or name in named]
    others.sort(key=lambda name: (name not in named, role_of(name) == "other"))
    settings = ["batch_size"] * ("batch_size" in frame) + others
    if beyond := settings[MOST_SETTINGS:]:
        notes.append(f"At most {MOST_SETTINGS} settings are read, so these count as noise: {listing(beyond)}.")
    return settings[:MOST_SETTINGS]
