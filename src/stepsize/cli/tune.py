"""`stepsize tune`: search for the best peak of a function or a command."""

import itertools
import os
import re
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import stepsize as ss
from stepsize.cli import common, running
from stepsize.cli.report import print_result
from stepsize.schedules import Schedule

if TYPE_CHECKING:
    from stepsize.search import Command, TuneResult

_HOME = Path(".stepsize")
_WEEK = 7 * 24 * 3600


def tune(
    target: Annotated[list[str], typer.Argument(metavar="FILE.py:FUNCTION | -- COMMAND...", show_default=False)],
    steps: common.Steps = None,
    steps_per_epoch: common.StepsPerEpoch = None,
    budget: Annotated[float, typer.Option(metavar="RUNS", help="The most to spend, in full runs.")] = 1.5,
    seed: running.Seed = 0,
    schedule: Annotated[
        list[str] | None, typer.Option(metavar="SCHEDULE", help="A shape to keep. Repeat it to compare shapes.")
    ] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="The score's name in the dict or output.")] = None,
    maximize: Annotated[
        bool | None, typer.Option("--maximize/--minimize", help="By default, told from the metric's name.")
    ] = None,
    start: Annotated[float | None, typer.Option(metavar="RATE", help="A guess of the best peak.")] = None,
    time_limit: Annotated[float | None, typer.Option(metavar="SECONDS", help="For the whole search.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan and its cost, and run nothing.")] = False,
    journal: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where trials are recorded. By default, in .stepsize/.")
    ] = None,
    no_journal: Annotated[bool, typer.Option("--no-journal", help="Record nothing and reuse nothing.")] = False,
    same_job: Annotated[bool, typer.Option("--same-job", help="Reuse trials although the job was edited.")] = False,
    workers: Annotated[int | None, typer.Option(metavar="N", min=1, help="Trials to run at once.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run trials on Ray, which starts here without an address.")
    ] = None,
    cpus: Annotated[float, typer.Option(metavar="N", help="CPUs for each trial on Ray.")] = 1,
    gpus: Annotated[float, typer.Option(metavar="N", help="GPUs for each trial on Ray.")] = 0,
    retries: Annotated[int, typer.Option(metavar="N", min=0, help="Further attempts at a trial that crashes.")] = 2,
    trial_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.001, help="For one run of a command.", show_default="7 days")
    ] = _WEEK,
    result_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Read a command's score from here, such as {dir}/metrics.json.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the schedule here (.json, .toml, .yaml)."),
    ] = None,
    report: running.Report = None,
    plot: common.Plot = None,
    as_json: common.Json = False,
    force: common.Force = False,
) -> None:
    """Find the best peak rate for a training function, or for any command.

    A command's arguments may hold {peak}, {steps}, {warmup}, {seed}, {schedule} and {dir}. Run the same line again
    to go on after a crash, or with a larger --budget to refine the answer.

    \b
    Examples:
      stepsize tune train.py:train --steps 10000
      stepsize tune --steps 10000 --metric val_loss -- python train.py --lr {peak} --max-steps {steps}
    """  # noqa: D301
    from stepsize.schedules.files import SYNTAXES

    common.check_output(output, SYNTAXES, force)
    common.check_output(report, [".html"], force)
    common.check_output(plot, common.PICTURES, force)
    if journal and journal.resolve() in [path.resolve() for path in (output, report, plot) if path]:
        common.fail(f"{journal} is the journal: give the output another name.")
    if steps is None:
        common.fail("Give the length of the full run with --steps N.")
    if ray is None and (cpus, gpus) != (1, 0):
        common.fail("--cpus and --gpus are for --ray. Local --workers divide this machine's among them.")
    if ray == "":  # Despite its name, this keeps a local Ray off the network on every system.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with common.input_errors():
        total = ss.constant().over(steps, steps_per_epoch=steps_per_epoch).total or 0
        shapes = [common.read_schedule(text).over(total, steps_per_epoch=steps_per_epoch) for text in schedule or ()]
        command = ss.Command(target, metric, result_file, trial_timeout) if target[1:] else None
    if command and shapes[1:] and "schedule" not in command.placeholders:
        common.fail("Shapes cannot be compared unless the command takes {schedule}.")
    if not command and (result_file or trial_timeout != _WEEK):
        common.fail("--result-file and --trial-timeout are for a command, given after --.")
    train = command or running.load_target(target[0])
    settings: dict[str, Any] = {"schedule": shapes or None, "maximize": maximize, "metric": metric, "start": start}

    if dry_run:
        with common.input_errors():
            plan = ss.Search(total, budget, workers=workers or 1, **settings).plan()
        if as_json:
            common.print_json({"rows": [{"trials": n, "steps": each} for n, each in plan.rows], "cost": plan.cost})
        else:
            typer.echo(plan)
        return
    with running.users_code(), ExitStack() as stack:
        if journal is None and not no_journal:
            journal = _default_journal(target, total, budget, {"seed": seed, **settings}, train, same_job)
        if journal:
            typer.echo(f"Recording trials in {journal}", err=True)
        executor = None if ray is None else stack.enter_context(ss.RayExecutor(ray or None, cpus=cpus, gpus=gpus))
        settings |= {"time_limit": time_limit, "journal": journal, "same_job": same_job, "retries": retries}
        result = ss.tune(train, total, budget, seed, workers=workers, executor=executor, progress=True, **settings)
    # A command that takes only the peak follows a shape of its own, which a schedule file would misstate.
    if journal and not output and (not command or "schedule" in command.placeholders):
        output = Path(f"{journal}.schedule.json")
    _finish(result, command, output if result.schedule else None, [report, plot], as_json)
    if result.interrupted and time_limit is None:
        raise typer.Exit(common.Exit.INTERRUPTED)
    if not result.conclusive:
        raise typer.Exit(common.Exit.NO_ANSWER)


def _default_journal(
    target: list[str], steps: int, budget: float, settings: dict[str, Any], train: Any, same_job: bool
) -> Path:
    """Return the newest journal that this job wrote, or else a new one: an edited job starts afresh."""
    from stepsize.search.journal.file import JournalMismatchError
    from stepsize.search.journal.identity import digest

    script = next((word for word in target if re.search(r"\.\w+(:\w+)?$", word) and "{" not in word), target[0])
    stem = f"{re.sub(r'[^A-Za-z0-9_]+', '-', Path(script).stem)[:40]}-{digest([target, steps, settings])[:6]}"
    paths = (_HOME / f"{stem}-{number}.jsonl" for number in itertools.count(1))
    existing = list(itertools.takewhile(Path.exists, paths))
    for path in reversed(existing):
        try:
            ss.Search(steps, budget, journal=path, job=train, same_job=same_job, **settings).close()
        except JournalMismatchError:
            continue
        return path
    _HOME.mkdir(exist_ok=True)
    (_HOME / ".gitignore").write_text("*\n")
    if existing:
        typer.echo("The job has been edited, so the search starts afresh; --same-job would reuse its trials.", err=True)
    return _HOME / f"{stem}-{len(existing) + 1}.jsonl"


def _finish(
    result: "TuneResult", command: "Command | None", output: Path | None, pictures: list[Path | None], as_json: bool
) -> None:
    schedule: Schedule | None = result.schedule
    line = None
    if command and schedule:
        line = shlex.join(command.filled(ss.Trial(schedule, result.settings.seed), "OUTPUT_FOLDER"))
    print_result(result, as_json, line, output)
    with common.input_errors():
        running.save_all(result, output, *pictures)
