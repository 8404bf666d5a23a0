"""From a path to a table for each run that it holds."""

import codecs
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import pandas as pd

from stepsize.runs.logs import columns
from stepsize.runs.logs.formats import trackers
from stepsize.runs.logs.formats.console import is_console, read_console
from stepsize.runs.logs.formats.delimited import has_header, read_delimited
from stepsize.runs.logs.formats.json_text import is_json, read_json
from stepsize.runs.logs.table import Table, listing, plain_name

LARGEST_TEXT = 2 * 10**9
_MOST_RUNS = 1_000
_MOST_SPLITS = 20
_MOST_HOLES = 2
_USUAL_FILES = ("metrics.csv", "results.csv", "summary.csv")  # Lightning, Ultralytics, timm
_TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl")
_CONSOLE_SUFFIXES = (".log", ".txt", ".out", ".db")


def read_tables(path: Path, named: Collection[str], *, finished: bool = False) -> dict[str, Table]:
    """Read a file or a folder. A lone run without a name is called `"."`. The options are `read_delimited`'s."""
    if path.is_dir():
        return _read_folder(path, named)
    if "tfevents" in path.name:
        return _read_events([path], path.parent)
    if path.suffix == ".wandb":
        return trackers.read_wandb([path])
    if trackers.is_database(path):
        return trackers.read_mlflow_database(path)
    text = _text_of(path)
    is_prose = not (is_json(text) or has_header(text, named))
    if is_prose and is_console(text, named):
        table = read_console(text, named)
    else:
        try:
            table = _named_by_its_file(_table_in(text, named, finished), path)
        except ValueError as error:
            if not is_prose or path.suffix.lower() not in _CONSOLE_SUFFIXES:
                raise
            raise ValueError(
                "No lines name a loss or a rate with its value, as in 'step 10 loss 2.5': have the program print "
                f"them. Nor is the file a table: {error}"
            ) from None
    runs = _side_by_side(table) or _one_below_another(table) or {".": table}
    return {name: _training_apart(_one_column_a_metric(table)) for name, table in runs.items()}


def read_table(path: Path, named: Collection[str], *, finished: bool) -> Table:
    """Read a CSV or JSON file as one table."""
    return _table_in(_text_of(path), named, finished)


def _table_in(text: str, named: Collection[str], finished: bool) -> Table:
    return read_json(text) if is_json(text) else read_delimited(text, named, finished=finished)


def _named_by_its_file(table: Table, path: Path) -> Table:
    """TensorBoard's download calls any tag `Value`, and names the file `run-NAME-tag-TAG.csv`."""
    if [columns.words(name) for name in table.columns] == ["wall time", "step", "value"]:
        tag = re.sub(r" \(\d+\)$", "", path.stem.rpartition("-tag-")[2])
        _, (step, steps), (_, values) = table.columns.items()
        return replace(table, columns={step: steps, plain_name(tag): values})
    return table


def _text_of(path: Path) -> str:
    if path.stat().st_size > LARGEST_TEXT:
        raise ValueError(f"The file is larger than the limit of {LARGEST_TEXT // 10**9} GB: keep every tenth row.")
    text = path.read_text(encoding=_encoding(path), errors="replace")
    if len(re.findall("\0+", text[:1000])) > _MOST_HOLES:
        raise ValueError("This is not UTF-8 text. From a spreadsheet, save it as CSV UTF-8.")
    # A crash leaves stretches of zero bytes, and files that were joined keep each one's byte order mark.
    text = text.replace("\0", "").replace("\ufeff", "").rstrip("\x1a").lstrip("\n")
    if not text or text.isspace():
        raise ValueError("The file is empty.")
    return text


def _encoding(path: Path) -> str:
    """Windows PowerShell redirects a program's output as UTF-16, with a mark at the start."""
    with path.open("rb") as file:
        return "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def _read_events(files: list[Path], root: Path) -> dict[str, Table]:
    from stepsize.runs.logs.formats.events import read_events  # Only these files need TensorBoard.

    if not (tables := read_events(files, root)):
        raise ValueError("The event files hold no scalars.")
    return tables


def _read_folder(folder: Path, named: Collection[str]) -> dict[str, Table]:
    if runs := trackers.mlflow_runs(folder):
        return trackers.read_mlflow_files(runs)
    if files := [path for depth in ("", "*run-*/") for path in folder.glob(f"{depth}run-*.wandb")]:
        return trackers.read_wandb(files)
    checkpoints = [path for path in folder.glob("checkpoint-*/trainer_state.json") if path.parent.name[11:].isdigit()]
    newest = sorted(checkpoints, key=lambda path: int(path.parent.name[11:]))[-1:]
    for path in (folder / "trainer_state.json", *newest, *(folder / name for name in _USUAL_FILES)):
        if path.is_file():
            return read_tables(path, named)
    logs = sorted(path for name in _USUAL_FILES for depth in ("*", "*/*") for path in folder.glob(f"{depth}/{name}"))
    if not logs and (events := [path for path in folder.rglob("*tfevents*") if path.is_file()]):
        return _read_events(events, folder)
    if logs:
        return {
            plain_name((path.parent.relative_to(folder) / name).as_posix()): table
            for path in logs
            for name, table in read_tables(path, named).items()
        }
    files = sorted(folder.iterdir())
    texts = [path for path in files if path.suffix.lower() in _TEXT_SUFFIXES]
    if len(texts := texts or [path for path in files if path.suffix.lower() in _CONSOLE_SUFFIXES]) == 1:
        return read_tables(texts[0], named)
    found = listing([plain_name(path.name) for path in texts or files])
    raise ValueError(f"The folder has no single log: name the file to read. It holds {found}.")


def _side_by_side(table: Table) -> dict[str, Table]:
    """Split a W&B chart's export, whose columns are `run - metric`, each with a `__MIN` and a `__MAX`."""
    runs: defaultdict[str, dict[str, pd.Series]] = defaultdict(dict)
    shared = {}
    for name, cells in table.columns.items():
        run, dash, metric = name.rpartition(" - ")
        if not dash:
            shared[name] = cells
        elif not metric.upper().endswith(("__MIN", "__MAX")):
            runs[run][metric] = cells
    if any(columns.matches(role, shared) for role in ("rate", "loss")):
        return {}
    clock = columns.matches("step", shared) or columns.matches("epoch", shared)
    return {
        run: replace(table, columns=shared | {k: v for k, v in own.items() if not (clock and k == "_step")})
        for run, own in runs.items()
    }


def _one_below_another(table: Table) -> dict[str, Table]:
    """Split a table in which a column names each row's run."""
    if not (found := columns.matches("run", table.columns)):
        return {}
    names = table.columns[found[0]].astype(str).str.strip()
    if (count := names.nunique()) > _MOST_RUNS:
        raise ValueError(f"The column {found[0]!r} names {count:,} runs, and the limit is {_MOST_RUNS:,}.")
    runs: defaultdict[str, dict[str, pd.Series]] = defaultdict(dict)
    for column, cells in table.columns.items():
        for name, own in cells.groupby(names, sort=False):
            runs[plain_name(name)][column] = own
    return {name: replace(table, columns=own) for name, own in runs.items()}


def _one_column_a_metric(table: Table) -> Table:
    """Give each metric a column, where rows are `step, tag, value` as MLflow exports them."""
    keys, values = (columns.matches(role, table.columns) for role in ("key", "value"))
    if not (keys and values):
        return table
    rest = {name: cells for name, cells in table.columns.items() if name not in (keys[0], values[0])}
    metrics = table.columns[values[0]].groupby(table.columns[keys[0]], sort=False)
    return replace(table, columns={plain_name(tag): cells for tag, cells in metrics} | rest)


def _training_apart(table: Table) -> Table:
    """Keep rows of validation out of the training's columns, where a column such as `mode` says which a row is."""
    apart = dict(table.columns)
    for split, rows in _held_out_rows(table).items():
        for name, cells in table.columns.items():
            own = cells[cells.index.isin(rows)]
            is_loss = bool(columns.matches("loss", [name]))
            counts_own_batches = columns.matches("step", [name]) and not own.is_unique
            if is_loss or counts_own_batches or columns.matches("rate", [name]):
                apart[name] = apart[name].drop(own.index)
            if is_loss:
                apart.setdefault(f"{split} {name}", own)
    return replace(table, columns={name: cells for name, cells in apart.items() if len(cells)})


def _held_out_rows(table: Table) -> dict[str, pd.Index]:
    for column in columns.matches("split", table.columns):
        cells = table.columns[column]
        splits = {plain_name(split): split for split in cells.unique()[:_MOST_SPLITS]}
        if any(map(columns.is_training, splits)):
            return {name: cells.index[cells == split] for name, split in splits.items() if columns.is_held_out(name)}
    return {}
