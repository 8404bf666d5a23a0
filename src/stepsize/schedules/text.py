"""Reading the text form, which `str()` prints. It is parsed, never evaluated."""

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from stepsize.schedules.base import DEEPEST, Schedule
from stepsize.schedules.data import construct, from_data, resolve

LONGEST_TEXT = 1_000_000
# Python's grammar lacks only numbers with a unit, so those are quoted first.
_QUOTED_OR_MEASURE = re.compile(
    r"""("[^"\n]*"|'[^'\n]*')|(?<![\w.])((?>(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?) ?(?:%|[a-z]+(?: [a-z]+)?))""",
    re.IGNORECASE,
)


def parse(source: str | Mapping[Any, Any] | Schedule) -> Schedule:
    """Read a schedule from its text form, or from a mapping such as a Hydra config.

    Examples:
        >>> parse("cosine(3e-4, warmup=5%).over(1e4)")
        ss.cosine(peak=3e-4, warmup="5%").over(10000)
        >>> parse({"family": "cosine", "peak": "3e-4", "warmup": 0.05, "over": 10_000})
        ss.cosine(peak=3e-4, warmup="5%").over(10000)
    """
    if isinstance(source, Schedule):
        return source
    if isinstance(source, Mapping):
        return from_data(source)
    if source is None:
        raise TypeError("Expected a schedule, not None. A search that was inconclusive has none: see result.reason.")
    if hasattr(source, "schedule"):
        raise TypeError(f"Expected a schedule, not a {type(source).__name__}: pass its .schedule.")
    if not isinstance(source, str):
        raise TypeError(
            f"Expected a schedule, its text form or a mapping, such as ss.cosine(3e-4), not {source!r:.80}."
        )
    if len(source) > LONGEST_TEXT:
        raise ValueError(f"The text has {len(source):,} characters; a schedule has at most {LONGEST_TEXT:,}.")
    code = _QUOTED_OR_MEASURE.sub(lambda match: match[1] or f'"{match[2]}"', source.strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it is malformed or nested too deeply"
        raise ValueError(
            f"Cannot read {source!r:.200}: {reason}. Write it like cosine(peak=3e-4, warmup=5%)."
        ) from None
    return _schedule(tree, 0)


def _schedule(node: ast.expr, depth: int) -> Schedule:
    value = _value(node, depth)
    if isinstance(value, str):
        return construct(value, (), {})
    if not isinstance(value, Schedule):
        raise ValueError(f"{value!r:.80} is not a schedule: write a call, such as constant(peak=3e-4).")
    return value


def _value(node: ast.expr, depth: int) -> Any:
    if depth > 3 * DEEPEST + 3:
        raise ValueError(f"Schedules are nested more than {DEEPEST} deep: list the parts side by side.")
    depth += 1
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(word):
            return word
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return [_value(item, depth) for item in items]
        case ast.Dict(keys, values) if all(keys):
            return [[_value(key, depth), _value(item, depth)] for key, item in zip(keys, values, strict=True) if key]
        case ast.BinOp(left, ast.Mult(), right):
            return _multiply(_value(left, depth), _value(right, depth))
        case ast.Call(ast.Attribute(inner, "over")):
            return resolve(_schedule(inner, depth), *_arguments(node, depth))
        case ast.Call(ast.Attribute(ast.Name("ss" | "stepsize"), "parse"), [ast.Constant(str() as text)]):
            return parse(text)
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("ss" | "stepsize"), name)):
            return construct(name, *_arguments(node, depth))
    raise ValueError(
        f"Cannot read the expression at character {node.col_offset + 1}: a schedule's text holds only "
        "numbers, lengths, names, lists, families, * and .over()."
    )


def _arguments(call: ast.Call, depth: int) -> tuple[list[Any], dict[str, Any]]:
    named = {str(keyword.arg): _value(keyword.value, depth) for keyword in call.keywords}
    if len(named) < len(call.keywords):
        raise ValueError("An argument is given twice: remove one.")
    return [_value(item, depth) for item in call.args], named


def _multiply(left: Any, right: Any) -> Schedule:
    schedule, other = (left, right) if isinstance(left, Schedule) else (right, left)
    if not (isinstance(schedule, Schedule) and isinstance(other, Schedule | int | float)):
        raise ValueError("* multiplies a schedule by a number or by another schedule: work out other products first.")
    return schedule * other
