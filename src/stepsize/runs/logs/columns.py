"""The names that training tools give their columns."""

import re
from collections.abc import Iterable
from typing import Literal

type Role = Literal[
    "step",
    "epoch",
    "rate",
    "loss",
    "loss part",
    "validation",
    "planned",
    "epochs",
    "reward",
    "rival",
    "run",
    "split",
    "key",
    "value",
]

_LR = "(lr|learning ?rate)"
_TRAIN = "(train|training|trn|tr)"
_VALID = "(val|valid|validation|eval|evaluation|dev)"
_NOT_A_RATE = "(momentum|decay|betas?|scale|mult|multiplier|factor|ratio|max|min|base|initial|peak|final|warmup|loss)"
_MEAN = "(avg|average|mean|running|smooth|smoothed)"
_RIVAL = "(g|d|gen|dis|disc|generator|discriminator)"
_NOT_A_LOSS = "(scale|scaler|weight|std|min|max|best|final|time)"
_WHOLE_LOSS = (
    rf"({_TRAIN} )?loss step|batch loss",  # Lightning's value for one step beats its mean over the epoch.
    "loss",  # Beside this, the train_loss of transformers is one mean over the whole run.
    rf"{_TRAIN} ?loss|loss {_TRAIN}|({_TRAIN} )?(total loss|loss total)",
    rf"({_TRAIN} )?(loss epoch|epoch loss)",
    rf"({_TRAIN} )?(cur|last|step|iter) loss",
    rf"({_TRAIN} )?({_MEAN} loss|loss {_MEAN})",
)

# Patterns for a name in lower case, with single spaces between its words. The best comes first.
NAMES: dict[Role, tuple[str, ...]] = {
    "step": (
        r"(\w+ )?global ?steps?",  # W&B's own "Step" counts calls of its logger, so this comes first.
        rf"({_TRAIN} |optimizer |num |current )?(steps?|updates?)",
        rf"({_TRAIN} |num |global )?(iters?|iterations?|itr|it)( num)?",
        r"batch(es)?( idx?)?",
    ),
    "epoch": (rf"({_TRAIN} |trainer )?epochs?",),
    "rate": (
        rf"({_TRAIN} )?(epoch )?{_LR}",  # transformers, Keras, timm
        # Parameter groups. Lightning's have any name after the optimizer's, such as lr-AdamW/no_decay.
        rf"lr \w*(ada|sgd|rms|lion|muon)(?!.*(momentum|weight decay)$).*|(?!.*\b{_NOT_A_RATE}\b)(.+ )?{_LR}s?\d*( .+)?",
        f"base {_LR}",  # With no other rate, this is the rate of the groups that have no multiplier.
    ),
    "loss": (
        *_WHOLE_LOSS,
        rf"(?!.*\b({_VALID}|test|{_NOT_A_LOSS})\b)(.+ )?loss( .+)?",
        rf"({_TRAIN} )?(cost|nll|objective|cross entropy|xent)|trl",  # llm.c writes trl and tel.
    ),
    "loss part": (r"train (box|cls|dfl|obj|seg|sem|pose|kobj|rle|angle|giou|l1) loss",),  # Ultralytics
    "validation": (
        rf"(?!.*\b({_NOT_A_LOSS}|step)\b)(?=.*\b{_VALID}(\b|loss))(.+ )?({_VALID})?loss( .+)?",
        r"test ?loss|loss test",
        rf"({_VALID}|test) (cost|nll|objective|cross entropy|xent)|tel",
    ),
    "planned": (r"(total|max|num train(ing)?|train) (steps|iters|iterations|updates)|max (iter|update)",),
    "epochs": (r"(total|max|num|num train|n) epochs?|epochs|epoch num",),
    "reward": (r"(.+ )?(rewards?|ep rew mean|episod\w+ returns?)( mean)?",),
    "rival": (rf"({_TRAIN} )?({_RIVAL} ?loss|loss ?{_RIVAL})",),  # The two sides of a GAN.
    "run": (r"run( name| id)?|experiment|trial( id)?",),
    "split": ("mode|phase|split|stage|subset",),
    "key": (r"tag|key|metric( name)?",),
    "value": ("value",),
}


def words(name: str) -> str:
    """Spell a name the way `NAMES` does: `"Train/learningRate (avg)"` is `"train learning rate"`."""
    bare = re.sub(r"\(.*\)$|\[.*\]$", "", name[:200])
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", bare).lower()))


def matches(role: Role, names: Iterable[str]) -> list[str]:
    """Return the names that fit a role best; several if they fit it equally."""
    spelt = {name: words(name) for name in names}
    tiers = ([name for name, text in spelt.items() if re.fullmatch(pattern, text)] for pattern in NAMES[role])
    return next(filter(None, tiers), [])


def is_plain(role: Role, name: str) -> bool:
    """Whether a name is of the kind that fits a role best."""
    return re.fullmatch(NAMES[role][0], words(name)) is not None


def is_whole_loss(name: str) -> bool:
    """Whether a loss is named only for its data or its time, and not for what it measures."""
    return any(re.fullmatch(pattern, words(name)) for pattern in _WHOLE_LOSS)


def is_training(word: str) -> bool:
    """Whether a word stands for the training data."""
    return re.fullmatch(_TRAIN, words(word)) is not None


def is_held_out(word: str) -> bool:
    """Whether a word stands for data that is not trained on."""
    return re.fullmatch(f"{_VALID}|test", words(word)) is not None


def is_known(name: str) -> bool:
    """Whether a name fits any role."""
    return any(matches(role, [name]) for role in NAMES)
