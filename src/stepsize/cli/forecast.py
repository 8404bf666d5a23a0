"""`stepsize forecast`: what would another schedule, or a longer run, give?"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import stepsize as ss
from stepsize.cli import common
from stepsize.schedules import picture

if TYPE_CHECKING:
    from stepsize.runs import Candidate, Forecaster

_USUAL = (ss.cosine(), ss.cosine(floor="10%"), ss.linear(), ss.wsd(), ss.wsd(shape="sqrt"), ss.constant())


def forecast(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Runs that differ only in their schedule.")],
    schedules: Annotated[
        list[str] | None,
        typer.Option("--schedule", "-s", metavar="SCHEDULE", help="A candidate; repeat it. Default: six usual ones."),
    ] = None,
    steps: common.Steps = None,
    followed: Annotated[
        list[str] | None,
        typer.Option(metavar="SCHEDULE", help="What each run followed, in order, for logs without a rate."),
    ] = None,
    warmup: Annotated[
        str | None, typer.Option(metavar="N", help="The runs' warm-up, for logs that begin after it.")
    ] = None,
    run: common.RunName = None,
    step: common.StepColumn = None,
    rate: common.RateColumn = None,
    loss: common.LossColumn = None,
    steps_per_epoch: common.StepsPerEpoch = None,
    plot: common.Plot = None,
    as_json: common.Json = False,
    force: common.Force = False,
) -> None:
    """Forecast the loss of other schedules from a few runs, and rank them.

    A candidate without a peak takes that of the runs, and one without a total takes --steps, or else
    the length of the longest run. Exits with 3 where the runs cannot support an answer.

    \b
    Example:
      stepsize forecast constant.csv cosine.csv --steps 50000 -s "wsd(warmup=500)" -s "linear(warmup=500)"
    """  # noqa: D301
    common.check_output(plot, common.PICTURES, force)
    from stepsize import runs
    from stepsize.report.runs import FORECAST_SIZE

    with common.input_errors():
        asked = [common.read_schedule(text) for text in schedules or ()]
        found = [
            one
            for log in logs
            for one in runs.read_all(log, run=run, step=step, rate=rate, loss=loss, steps_per_epoch=steps_per_epoch)
        ]
        for one in found:
            for note in one.notes:
                typer.echo(f"Note on {one.name}: {note}", err=True)
        try:
            law = runs.fit(_with_schedules(found, followed, steps_per_epoch) if followed else found, warmup=warmup)
            candidates = asked or [schedule.replace(warmup=law.warmup) for schedule in _USUAL]
            ranking = law.rank(
                schedule.over(None if schedule.total else steps or law.longest, steps_per_epoch=steps_per_epoch)
                for schedule in candidates
            )
        except runs.UnsupportedForecastError as error:
            common.fail(error, common.Exit.NO_ANSWER)
        if plot:
            picture.save(lambda ax: law.plot([place.schedule for place in ranking], ax), plot, FORECAST_SIZE)
        if as_json:
            common.print_json(_data(law, [one.name for one in found], ranking))
        else:
            typer.echo(_table(law, len(found), ranking))


def _with_schedules(
    found: Sequence[ss.runs.Run], texts: Sequence[str], steps_per_epoch: int | None
) -> list[tuple[ss.Schedule, ss.runs.Run]]:
    if len(texts) != len(found):
        names = ", ".join(run.name for run in found)
        raise ValueError(f"--followed is needed once for each run, in this order: {names}.")
    return [
        (common.read_schedule(text).over(steps_per_epoch=steps_per_epoch), run)
        for text, run in zip(texts, found, strict=True)
    ]


def _data(law: Forecaster, names: list[str], ranking: list[Candidate]) -> dict[str, Any]:
    return {
        "runs": names,
        "loss": law.loss_name,
        "peak": law.peak,
        "error": law.error,
        "parameters": law.parameters,
        "ranking": [
            vars(place) | {"schedule": str(place.schedule), "curve": law.curve(place.schedule)} for place in ranking
        ],
    }


def _table(law: Forecaster, count: int, ranking: list[Candidate]) -> str:
    lines = [
        f"Fitted {law.loss_name} of {count} run{'s' * (count > 1)} at peak {law.peak:.3g}, up to {law.longest:,} "
        f"updates; mean miss {law.error:.2g}.",
        f"\n{'final loss':>13}  {'90% band':<22}  schedule",
    ]
    for number, place in enumerate(ranking, start=1):
        mark = "=" if place.close_to_best and number > 1 else number
        band = f"{place.low:#.5g} to {place.high:#.5g}"
        lines.append(f"{mark:>2} {place.loss:>#10.5g}  {band:<22}  {place.schedule}")
    if any(place.close_to_best for place in ranking[1:]):
        lines.append("\n= marks a schedule that these runs cannot tell from the best.")
    return "\n".join(lines)
