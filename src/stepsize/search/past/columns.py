"""Which column of a table of runs holds what, as trackers and people name them."""

import re
from collections.abc import Iterable, Mapping

from stepsize.runs.logs.columns import words
from stepsize.runs.logs.table import listing
from stepsize.schedules.arguments import unknown
from stepsize.search.also.setting import role_of
from stepsize.search.judging.direction import named_direction

_OF_A_SETTING = re.compile(r"(?i)(params|config|hparams|args)[._/: ]+(?=.)")
_OF_A_RESULT = re.compile(r"(?i)(metrics|summary|user_attrs|tags)[._/: ]+(?=.)")
_RATE, _VALID = "(lr|learning ?rate)", "(val|valid|validation|eval|dev)"
_COUNT, _FINAL = "((n|num|number of|total|max|train|training|num train|num training) )?", "((final|last|best|min) )?"
_LOSS = "(loss|nll|perplexity|ppl|bpb|bpc)"
# Patterns for a name in lower case, with single spaces between its words. The best comes first.
_NAMES = {
    "peak": (
        rf"peak|(peak|max|base|init|initial) {_RATE}|{_RATE} (peak|max|init)",
        _RATE,
        rf"(?!.*\b(train|min|final|end|warmup|last|current|embed\w*)\b).+ {_RATE}",
    ),
    "score": (
        rf"{_FINAL}({_VALID} ?{_LOSS}|{_LOSS} {_VALID})( final| min| epoch)?",
        rf"{_FINAL}test {_LOSS}|(?=.*\b{_VALID}\b).* {_LOSS}",
        rf"{_FINAL}smooth(ed)? loss",
        rf"{_FINAL}{_LOSS}",
        rf"{_FINAL}train(ing)? {_LOSS}",
        r"value( \w+)?|values 0|score|objective",
    ),
    "size": (rf"(model )?(size|{_COUNT}(param(eter)?s|param(eter)? count))", r"non ?embedding param(eter)?s|n"),
    # Trainer's `train_samples` is the size of the data set, and no length.
    "tokens": (
        rf"{_COUNT}tokens|(total )?(samples|examples)",
        r"(.+ )?((tokens|samples) seen|(total|consumed) tokens)",
    ),
    "sequence": (r"(max )?(seq(uence)?|context|block) (len(gth)?|size)",),
    "steps": (rf"{_COUNT}(steps|iters|iterations|updates)",),
    "epochs": (rf"{_COUNT}epochs",),
    "reached": (r"(\w+ )?global step",),
    "batch_size": (
        r"(global|total|effective) batch( size)?",
        r"(train )?(batch( ?size)?|bs|bsz)",
        r".*train batch size",
    ),
    "accumulate": (r"grad(ient)? accum(ulation)?( steps)?|accumulate grad batches",),
    "state": (r"(run )?(state|status)",),
}
_SETTINGS = re.compile(r"\w*(dropout|smoothing|warmup|warm_up|epsilon|clip|grad_norm)\w*|(\w+_)?eps")
_NO_SETTINGS = re.compile(
    r"(\w+_)?(seed|id|number|rank|workers|fold)|(train|eval|val)_\w+|(log|save|eval)\w*_(steps|\w+val)"
)
_KINDS = re.compile(
    r"(opt(im(i[sz]er)?)?|model|arch(itecture)?|backbone|data ?set|task|(lr )?sched(uler?)?)( name( or path)?| type)?"
)
ROLES = ("peak", "score", "size", "tokens", "steps", "epochs", "batch_size", "state")


def bare(name: str) -> str:
    """Return a column's name without its tracker's prefix, in lower case with underscores."""
    return words(_OF_A_RESULT.sub("", _OF_A_SETTING.sub("", name, count=1), count=1)).replace(" ", "_")


def find(role: str, names: Iterable[str]) -> str | None:
    """Return the column that fits a role best. What was set comes before what was logged under the same name."""
    spelt = {name: bare(name).replace("_", " ") for name in names if not re.search(r" \(\d+\)$", name)}
    tiers = [[name for name, text in spelt.items() if re.fullmatch(pattern, text)] for pattern in _NAMES[role]]
    if role == "tokens" and "n" in spelt.values():  # As in scaling laws. Alone, `d` is more often a width.
        tiers.append([name for name, text in spelt.items() if text == "d"])
    if role == "score":
        scores = [name for name, text in spelt.items() if named_direction(text) is not None]
        tiers += [[name for name in scores if re.search(rf"\b{_VALID}", spelt[name])], scores]
    found = next(filter(None, tiers), [])
    found = [name for name in found if _OF_A_SETTING.match(name) and role != "score"] or found
    if found[1:] and role in ROLES:
        option = "metric=" if role == "score" else f"columns={{{role!r}: NAME}}"
        raise ValueError(f"The {role.replace('_', ' ')} could be any of {listing(found)}: choose with {option}.")
    return found[0] if found else None


def named(asked: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Return the columns that the user has named, in any letter case and with or without their prefix."""
    names = list(names)
    spellings = {bare(name): name for name in reversed(names)} | {name: name for name in names}
    for name in asked.values():
        if not (name in spellings or bare(name) in spellings):
            raise unknown("column", name, names[:40])
    return {role: spellings.get(name) or spellings[bare(name)] for role, name in asked.items()}


def is_setting(name: str) -> bool:
    """Whether a column of numbers is something that was set, and that the loss depends on."""
    if _OF_A_RESULT.match(name) or _NO_SETTINGS.fullmatch(short := bare(name)) or short == "grad_norm":
        return False
    return bool(
        role_of(short) in ("decay", "momentum", "beta2") or _SETTINGS.fullmatch(short) or _OF_A_SETTING.match(name)
    )


def is_kind(name: str) -> bool:
    """Whether a column of text tells apart jobs that do not share a best peak."""
    return bool(_KINDS.fullmatch(bare(name).replace("_", " ")))
