"""The `{peak}` and its like in a command. Other braces belong to the program, and pass through."""

import difflib
import re
from collections.abc import Collection, Iterable

from stepsize.trials.trial import Trial

_RATES = ("peak", "floor")
_COUNTS = ("steps", "epochs", "warmup")
NAMES = (*_RATES, *_COUNTS, "seed", "schedule", "size", "dir")
_USUAL_SETTINGS = ("weight_decay", "momentum", "beta1", "beta2", "dropout", "batch_size")
_IN_CHECKPOINT_NAMES = ("epoch", "step")
_BRACES = re.compile(r"(?<!\$)\{(?:\{(?P<escaped>[^{}]+)\}|(?P<inside>[^{}]+))\}")
_FIELD = re.compile(r"(?P<name>[A-Za-z_]\w*)(?: ?(?P<sign>[*/]) ?(?P<factor>(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?))?")
_OTHER_FORM = re.compile(rf"([\d.e-]+ ?[*/] ?)?({'|'.join(NAMES)})( ?[-+*/][^;=]*|:[\d.]+[defg])?")


def names_in(arguments: Iterable[str], settings: Collection[str] = ()) -> set[str]:
    """Return the placeholders that arguments use, given the other settings, and refuse one that looks mistyped."""
    found = set()
    for argument in arguments:
        for braces in _BRACES.finditer(argument):
            inside = braces["inside"] or ""
            if field := _ours(inside, settings):
                found.add(field["name"])
            elif advice := _correction(inside, is_whole_value=argument.rpartition("=")[2] == braces[0]):
                raise ValueError(
                    f"Unknown placeholder {braces[0]}: {advice} If the braces are the program's, write {{{braces[0]}}}."
                )
    return found


def fill(argument: str, trial: Trial, folder: str) -> str:
    """Put in a trial's values. A rate is always written as a float and a count as an integer."""
    schedule = trial.schedule
    rates = {"peak": float(trial.peak), "floor": float(schedule(trial.steps))}
    counts = {"steps": trial.steps, "epochs": trial.epochs, "warmup": schedule.warmup_steps}
    rates |= {name: value for name, value in trial.values.items() if isinstance(value, float) and name not in counts}
    counts = {name: value for name, value in trial.values.items() if isinstance(value, int)} | counts
    values = {**rates, **counts, "seed": trial.seed, "schedule": schedule, "dir": folder}
    values["size"] = "{size}" if trial.size is None else trial.size  # Without sizes, the braces are the program's.

    def text(braces: re.Match[str]) -> str:
        if escaped := braces["escaped"]:
            is_taken = _ours(escaped, trial.values) or _correction(escaped, is_whole_value=True)
            return braces[0][1:-1] if is_taken else braces[0]
        if not (field := _ours(braces["inside"], trial.values)):
            return braces[0]
        name = field["name"]
        if not field["sign"]:
            return str(values[name])
        factor = float(field["factor"]) ** (1 if field["sign"] == "*" else -1)
        multiple = float(f"{(rates | counts)[name] * factor:.12g}")
        return str(multiple if name in rates else max(int(multiple), 1))

    return _BRACES.sub(text, argument)


def _ours(inside: str, settings: Collection[str]) -> re.Match[str] | None:
    field = _FIELD.fullmatch(inside)
    if field and field["sign"]:
        return field if field["name"] in (*_RATES, *_COUNTS, *settings) and float(field["factor"]) else None
    return field if field and field["name"] in (*NAMES, *settings) else None


def _correction(inside: str, *, is_whole_value: bool) -> str | None:
    if _OTHER_FORM.fullmatch(inside):
        return "a rate or a count can only be multiplied or divided by a number, as in {peak/10}."
    field = _FIELD.fullmatch(inside)
    if is_whole_value and inside in _USUAL_SETTINGS:
        return f"to tune that setting, name it with also={{{inside!r}: TODAY}}."
    if not field or (field["name"] in _IN_CHECKPOINT_NAMES and not is_whole_value):
        return None
    close = difflib.get_close_matches(field["name"].lower(), NAMES, n=1, cutoff=0.75)
    return f"did you mean {close[0]!r}?" if close else None
