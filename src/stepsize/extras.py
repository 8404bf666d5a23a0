"""The message for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ModuleNotFoundError):
    """A feature needs a package that only an extra installs."""


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wrap the imports that `extra` provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the package {error.name!r}, which is not installed. It comes with stepsize's "
            f'{extra} extra: in a checkout of stepsize, run pip install ".[{extra}]"',
            name=error.name,
        ) from None
