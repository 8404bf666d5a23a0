"""Keeping the passwords and tokens of a command out of all that is stored or shown."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from urllib.parse import unquote

MASK = "***"
_SHORTEST = 4  # A shorter secret is hidden only as a whole argument: elsewhere it would garble the text.
_SHORTEST_IN_ENVIRONMENT = 8
_NAME = (
    r"(?:pass(?:word|wd|phrase)|(?<![a-z])(?:pass|pwd?|auth)|secret|credentials?|authorization|cookie|webhook|signature"
    r"|(?<![a-z])sig|(?<![be]os[_-])(?<!pad[_-])(?<!unk[_-])(?<!sep[_-])(?<!cls[_-])(?<!mask[_-])(?<!per[_-])token"
    r"|(?:api|access|account|private|secret|license|wandb|auth)[_.-]?key(?:[_-]?id)?|(?<=--)key)"
)
_IS_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
_NAMED = re.compile(
    rf"""{_NAME}["']?(?:\s*[=:]\s*|\s+)(?:(?:Bearer|Basic) )?(?:"([^"]+)"|'([^']+)'|([^\s"'&;,}}]+))""", re.IGNORECASE
)
# These are secrets wherever they appear: the password of a URL, and the tokens of well-known services.
_BY_FORM = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@|\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|sk-[\w-]{20,}|AKIA[A-Z0-9]{16})"
)
# In an argument these are too: a token in place of a user, a password with a slash in it, and a login with no scheme.
_LOGIN = re.compile(
    r"https?://([^\s/:@]+)@|://[^\s/:@]*:(?!\d+/)([^\s@]+)@|(?:^|[\s=])[\w.-]+:(?!//)([^\s@]+)@(?!sha256)"
)
# `-p` is a port or a patience as often, so it counts only beside a user's name. Python's own `-u` is none.
_LOGS_IN = re.compile(r"\bsshpass\b|\s(?:-u|--user(?:name)?|--login)[ =](?!-|\S+\.py\b)", re.IGNORECASE)
_AFTER_P = re.compile(r"""(?:^|\s)-[pP][ =](?:"([^"]+)"|'([^']+)'|(?!\d{1,5}\b)([^\s"';&|]+))""")
_NOT_SECRET = re.compile(r"true|false|none|null|-.*|.*\{\w+\}.*|\$.*", re.IGNORECASE)


class Masker:
    """Knows the secrets among a command's arguments and in the environment, and hides them in any text."""

    def __init__(self, arguments: Sequence[str]) -> None:
        found = {value for flag, value in pairwise(arguments) if flag.startswith("-") and _IS_NAME.search(flag)}
        for argument in arguments:
            name, _, value = argument.partition("=")
            if _IS_NAME.search(name) and " " not in name:
                found.add(value)
            for pattern in (_NAMED, _BY_FORM, _LOGIN):
                found |= {match[match.lastindex or 0] for match in pattern.finditer(argument)}
        if _LOGS_IN.search(line := " ".join(arguments)):
            found |= {match[match.lastindex or 0] for match in _AFTER_P.finditer(line)}
        found |= {
            value
            for name, value in os.environ.items()
            if _IS_NAME.search(name) and len(value) >= _SHORTEST_IN_ENVIRONMENT and not name.endswith("PWD")
        }
        secrets = {form for value in found if not _NOT_SECRET.fullmatch(value) for form in (value, unquote(value))}
        self._short = {secret for secret in secrets if 0 < len(secret) < _SHORTEST and not secret.isdigit()}
        self._secrets = sorted((secret for secret in secrets if len(secret) >= _SHORTEST), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        """Return `text` without the secrets."""
        name, equals, value = text.rpartition("=")
        if value in self._short:
            text = name + equals + MASK
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return _BY_FORM.sub(lambda match: f"{match[0].partition(match[1] + '@')[0]}{MASK}@" if match[1] else MASK, text)
