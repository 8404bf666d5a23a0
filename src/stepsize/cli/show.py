"""`stepsize show`: look at schedules."""

import csv
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from stepsize.cli import common
from stepsize.cli.chart import chart
from stepsize.schedules import Schedule, picture

_CSV_ROWS_AT_ONCE = 100_000
_MOST_CSV_ROWS = 10**8


def show(
    schedules: Annotated[list[str], typer.Argument(metavar="SCHEDULE...", help="Text forms, or schedule files.")],
    steps: common.Steps = None,
    steps_per_epoch: common.StepsPerEpoch = None,
    samples_per_step: Annotated[int | None, typer.Option(metavar="N", help="Samples in an update.")] = None,
    tokens_per_step: Annotated[int | None, typer.Option(metavar="N", help="Tokens in an update.")] = None,
    plot: common.Plot = None,
    csv_file: Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Save every update's rate.")] = None,
    as_json: common.Json = False,
    force: common.Force = False,
) -> None:
    """Draw schedules in the terminal, with their key values.

    \b
    Example:
      stepsize show "cosine(peak=3e-4, warmup=5%)" "wsd(peak=3e-4, warmup=5%)" --steps 10000
    """  # noqa: D301
    common.check_output(plot, common.PICTURES, force)
    common.check_output(csv_file, [".csv"], force)
    with common.input_errors():
        given = [
            common.read_schedule(text).over(
                steps,
                steps_per_epoch=steps_per_epoch,
                samples_per_step=samples_per_step,
                tokens_per_step=tokens_per_step,
            )
            for text in schedules
        ]
        shown = [picture.drawable(schedule) for schedule in given]
        if any(schedule.total is None for schedule in given):
            typer.echo("The length of the run is assumed; give it with --steps.", err=True)
        if any(schedule.peak is None for schedule in given):
            typer.echo("A peak of 1 is assumed; give it with peak=.", err=True)
        if csv_file:
            _write_csv(shown, csv_file)
        if plot:
            picture.save(lambda ax: picture.draw(shown, ax), plot)
    if as_json:
        common.print_json([{"schedule": str(schedule), **_key_values(schedule)} for schedule in shown])
        return
    width = min(shutil.get_terminal_size().columns, 110)
    drawing, markers = chart([picture.sample(schedule) for schedule in shown], width)
    typer.echo(drawing)
    for marker, schedule in zip(markers, shown, strict=True):
        values = (f"{name.replace('_', ' ')} {_format(value)}" for name, value in _key_values(schedule).items())
        typer.echo(f"\n{marker} {schedule}\n  {', '.join(values)}")


def _key_values(schedule: Schedule) -> dict[str, Any]:
    steps, rates = picture.sample(schedule)
    values = {
        "steps": schedule.total,
        "first": schedule(0),
        "peak": schedule.peak,
        "warmup": schedule.warmup_steps,
        "cooldown_start": schedule.cooldown_start,
        "last": schedule(int(steps[-1]) - 1),
        "mean": float(f"{np.average(rates[:-1], weights=np.diff(steps)):.3g}"),
    }
    return {name: value for name, value in values.items() if value is not None}


def _format(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _write_csv(schedules: Sequence[Schedule], path: Path) -> None:
    total = max(schedule.total or 0 for schedule in schedules)
    if total > _MOST_CSV_ROWS:
        raise ValueError(f"The CSV would have {total:,} rows, and the limit is {_MOST_CSV_ROWS:,}: use --plot.")
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerow(["step", *(map(str, schedules) if schedules[1:] else ["lr"])])
        for first in range(0, total, _CSV_ROWS_AT_ONCE):
            steps = range(first, min(first + _CSV_ROWS_AT_ONCE, total))
            columns = [map(repr, column) for column in (steps, *(schedule(steps).tolist() for schedule in schedules))]
            file.write("\n".join(map(",".join, zip(*columns, strict=True))) + "\n")
