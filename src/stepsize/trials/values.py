"""A trial's other settings, as a dict that notes which of them the job has read."""

from collections.abc import Iterator, Mapping
from typing import Any

from stepsize.schedules.arguments import unknown


class Values(dict[str, Any]):
    """Reading one value notes its name in `read`. Anything that hands them all over, such as `**`, notes all."""

    def __init__(self, values: Mapping[str, float], read: set[str]) -> None:
        super().__init__(values)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def __missing__(self, name: str) -> Any:
        if names := list(super().keys()):
            raise KeyError(str(unknown("setting", name, names)))
        raise KeyError(f"{name} is not being tuned: give the search also={{{name!r}: today's value}}.")

    def __iter__(self) -> Iterator[str]:  # With this, Python's own copying and unpacking go through `__getitem__`.
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

    def get(self, name: str, default: Any = None) -> Any:
        """Return a value, or the default if that setting is not being tuned."""
        self._read.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        """Take a value out of this dict. The trial keeps it."""
        self._read.add(name)
        return super().pop(name, *default)

    def items(self) -> Any:
        """Return the names and values."""
        self._read.update(self)
        return super().items()

    def values(self) -> Any:
        """Return the values."""
        self._read.update(self)
        return super().values()
