"""The grammar of `name value` text, as training programs print it. Console logs and a command's score share it."""

import re

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
DIGITS = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
NUMBER = rf"[-+]?(?:{DIGITS}|(?:nan|inf|infinity|null|none|na)\b)"
VALUE = rf"""["']?(?: is)?[\s:=|│]+(?:[\w.]+\(\[?)?["']?(?P<value>{NUMBER})"""
"""What follows a name: a quote, a separator or table rule, perhaps a wrapper such as `tensor(`, and the number."""
NAMED = re.compile(rf"(?<![\w/.-])(?P<name>[a-z][\w/.@-]{{0,60}}){VALUE}", re.I)
SPLIT = re.compile(r"(?<![\w/])(train|val|eval|dev|test)(?:id|idation|uation|ing)?(?![\w/]| (?:fin|done|comp))", re.I)
"""A word that says which data the values after it are from."""
NAMES_SPLIT = re.compile(r"(?<![a-z])(train|val|eval|dev|test)", re.I)
WORD_BEFORE = re.compile(r"(?<![\w=:.])([a-z][\w@-]*|\dd) \(?$", re.I)
CLOCK = re.compile(
    r"""(?<![\w-])(?:global_)?(?P<unit>step|iter|epoch)(?:ation)?(?:\(\w+\))?["']?[\s:=\[(]*["']?(?P<value>\d+\.?\d*)""",
    re.I,
)
