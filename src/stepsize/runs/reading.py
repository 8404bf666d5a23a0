"""Reading logs."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from stepsize.runs.logs.assemble import NothingLoggedError, assemble
from stepsize.runs.logs.files import read_tables
from stepsize.runs.logs.table import listing, plain_name
from stepsize.runs.run import Run
from stepsize.schedules import arguments


def read(path: str | os.PathLike[str], **options: Any) -> Run:
    """Read the log of one training run. The options are those of `read_all`.

    Raises:
        ValueError: The log cannot be read, or a column or run is missing or ambiguous. The message
            lists what is there.
    """
    first, *others = read_all(path, **options)
    if others:
        raise ValueError(
            f"{path} holds several runs: {listing([found.name for found in (first, *others)])}. "
            "Choose one with run= (--run), or use read_all()."
        )
    return first


def read_all(
    path: str | os.PathLike[str],
    *,
    run: str | None = None,
    step: str | None = None,
    rate: str | None = None,
    loss: str | None = None,
    steps_per_epoch: int | None = None,
) -> list[Run]:
    """Read every run of a log. TensorBoard's files need the `logs` extra.

    Args:
        path: A console log, a CSV, JSON, JSON Lines or TensorBoard event file, MLflow's database, or the
            folder that transformers, Lightning, timm, Ultralytics, TensorBoard, MLflow or W&B wrote.
        run: Only the run of this name, or else those whose names contain it.
        step: The column of steps, if its name does not tell; `"row"` counts the rows.
        rate: The column of learning rates, likewise.
        loss: The column of losses, likewise. Other losses are then left out.
        steps_per_epoch: Updates in an epoch, to put a log with one row an epoch on the clock of updates.
    """
    if steps_per_epoch is not None:
        steps_per_epoch = arguments.count("steps_per_epoch", steps_per_epoch)
    path = Path(path).expanduser()
    try:
        tables = read_tables(path, named=[name for name in (step, rate, loss) if name])
        tables = {plain_name(path.resolve().name) if name == "." else name: table for name, table in tables.items()}
        chosen = [run] if run and run in tables else [name for name in tables if (run or "").lower() in name.lower()]
        if not chosen:
            raise ValueError(f"There is no run {run!r:.120}. The runs are {listing(list(tables))}.")
        runs, problems = [], []
        for name in chosen:
            try:
                runs.append(
                    assemble(name, tables[name], step=step, rate=rate, loss=loss, steps_per_epoch=steps_per_epoch)
                )
            except NothingLoggedError as error:
                problems.append((name, error))
        if not runs:
            raise problems[0][1]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    # One run that crashed before it logged anything must not hide the rest of a folder.
    skipped = [f"The run {name!r} was skipped. {error}" for name, error in problems]
    return [replace(runs[0], notes=(*runs[0].notes, *skipped)), *runs[1:]]
