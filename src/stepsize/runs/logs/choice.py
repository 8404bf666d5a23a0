"""Choosing one column among several."""

from stepsize.runs.logs import columns
from stepsize.runs.logs.table import Table, listing


def named(table: Table, role: str, asked: str) -> str:
    """Find the column that the user named, whatever its letter case and punctuation."""
    if asked in table.columns:
        return asked
    alike = [name for name in table.columns if columns.words(name) == columns.words(asked)]
    if len(alike) != 1:
        raise ValueError(f"There is no column {asked!r:.120} for the {role}. The columns are {table.listing()}.")
    return alike[0]


def only(table: Table, role: str, found: list[str]) -> str | None:
    """Return the one column among those that fit a role equally. Copies of one another count as one."""
    if len(found) > 1 and len({columns.words(name).removeprefix("train ") for name in found}) == 1:
        first, *others = (table.columns[name].index for name in found)
        if first.append(others).is_unique:  # One name in two kinds of line: the rarer kind sums up an epoch.
            return max(found, key=lambda name: len(table.columns[name]))
    if any(not table.columns[name].equals(table.columns[found[0]]) for name in found[1:]):
        raise ValueError(f"Several columns could be the {role}: {listing(found)}. Name one with {role}= (--{role}).")
    return found[0] if found else None
