"""Guards: expressions over a case's fields. They can compare and count, and none can run for long."""

import ast
import contextlib
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from callboard.base.errors import CallboardError
from callboard.journal.failures import describe
from callboard.sop.faults import suggest

_MOST_DIGITS = 100
_LONGEST_TEXT = 1_000_000
_MOMENT = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]{5,15}(?:Z|[+-]\d\d:\d\d)")


def _on_numbers(sign: str, operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if isinstance(left, str | bytes | list | tuple) or isinstance(right, str | bytes | list | tuple):
            raise TypeError(f"{sign} takes only numbers")
        return operation(left, right)

    return apply


def _by_time(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """As text, 12:00 in London would come before 18:00 in Shanghai."""

    def apply(left: Any, right: Any) -> bool:
        if all(isinstance(side, str) and _MOMENT.fullmatch(side) for side in (left, right)):
            with contextlib.suppress(ValueError):
                left, right = datetime.fromisoformat(left), datetime.fromisoformat(right)
        return compare(left, right)

    return apply


def _round(number: Any, digits: int | None = None) -> Any:
    if digits is not None and abs(digits) > _MOST_DIGITS:
        raise ValueError(f"round takes at most {_MOST_DIGITS} digits")
    return round(number, digits)


def _known(value: Any) -> Any:
    """Every comparison with NaN is false, so a rule would let it through."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a number that can be compared")
    return value


def _extreme(pick: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: pick(map(_known, values[0] if len(values) == 1 else values))


def _str(value: Any) -> str:
    text = str(value)
    if text is not value and len(text) > _LONGEST_TEXT:
        raise ValueError(f"str gives at most {_LONGEST_TEXT:,} characters")
    return text


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> Callable[[str], object]:
    """Pydantic's engine never backtracks, so a customer's text cannot make a careless pattern hang."""
    backtracking = re.compile(pattern)
    try:
        return SchemaValidator(core_schema.str_schema(pattern=f"^(?:{pattern})$")).isinstance_python
    except SchemaError:  # it has no look-around and no back-references
        return backtracking.fullmatch


def _matches(text: Any, pattern: str) -> bool:
    if not isinstance(text, str):
        raise TypeError("matches takes text")
    return bool(_matcher(pattern)(text.encode(errors="replace").decode()))


OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Mult: _on_numbers("*", operator.mul), ast.Mod: _on_numbers("%", operator.mod)},
    **{ast.Eq: _by_time(operator.eq), ast.NotEq: _by_time(operator.ne)},
    **{ast.Lt: _by_time(operator.lt), ast.LtE: _by_time(operator.le)},
    **{ast.Gt: _by_time(operator.gt), ast.GtE: _by_time(operator.ge)},
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (len, abs, sum, any, all)},
    **{f.__name__: _extreme(f) for f in (min, max)},
    **{"round": _round, "int": int, "float": float, "str": _str, "lower": str.lower, "strip": str.strip},
    "matches": _matches,
}


_CONSTANTS = {"true": True, "false": False, "null": None}
_LOGIC = (ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.IfExp, ast.Compare, ast.cmpop)
_ARITHMETIC = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.USub, ast.UAdd)
_VALUES = (ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.Attribute, ast.Subscript, ast.Slice)
_ALLOWED = (*_LOGIC, *_ARITHMETIC, *_VALUES, ast.Call)
_LONGEST = 1000


class GuardError(CallboardError):
    """A guard could not be worked out, so it neither holds nor fails."""


@lru_cache(maxsize=1024)
def _parse(guard: str) -> ast.expr:
    if len(guard) > _LONGEST:
        raise CallboardError("This guard is too long. Work it out in an action, and test the result.")
    try:
        tree = ast.parse(f"({guard}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise CallboardError(
            f"The guard {guard!r} is not an expression. Write it as in Python, with ASCII signs and quotes: "
            "amount > 100 and kind == 'refund'."
        ) from None
    for part in ast.walk(tree):
        if isinstance(part, ast.Call) and not (isinstance(part.func, ast.Name) and part.func.id in FUNCTIONS):
            called = ast.get_source_segment(f"({guard}\n)", part.func) or ""
            hint = suggest(called.rpartition(".")[2], [f"{name}()" for name in FUNCTIONS])
            raise CallboardError(f"A guard has no methods, and cannot call {called}. {hint}")
        if not isinstance(part, _ALLOWED) or (isinstance(part, ast.Attribute) and part.attr.startswith("_")):
            raise CallboardError(
                f"The guard {guard!r} does more than compare fields. "
                "Work it out in an action, and test the result."
            )
    return tree


def names_in(guard: str) -> list[str]:
    """The fields that a guard reads. Raises if it is not a guard."""
    parts = list(ast.walk(_parse(guard)))
    called = {id(part.func) for part in parts if isinstance(part, ast.Call)}
    names = (part.id for part in parts if isinstance(part, ast.Name) and id(part) not in called)
    return [name for name in dict.fromkeys(names) if name not in _CONSTANTS]


def first(ways: Iterable[Mapping[str, Any]], case: Mapping[str, Any], unset: Iterable[str]) -> int | None:
    """The index of the first transition whose guard holds."""
    return next((index for index, way in enumerate(ways) if holds(way.get("when"), case, unset)), None)


def holds(guard: str | None, case: Mapping[str, Any], unset: Iterable[str] = ()) -> bool:
    """`unset` names the fields that count as None until an event or an action sets them."""
    if guard is None:
        return True
    from simpleeval import EvalWithCompoundTypes  # type: ignore[import-untyped]

    names = {**dict.fromkeys(unset), **case, **_CONSTANTS}
    if missing := [name for name in names_in(guard) if name not in names]:
        raise GuardError(f"The guard {guard!r} reads {missing[0]}, which this case does not have.")
    evaluator = EvalWithCompoundTypes(functions=dict(FUNCTIONS), names=names)

    def key_of(part: ast.Attribute) -> Any:  # `a.b` is a key of a dict, and never an attribute of an object
        owner = evaluator.eval(guard, part.value)
        if not isinstance(owner, dict):
            raise TypeError(f"{ast.unparse(part.value)} has no fields")
        return owner.get(part.attr)

    evaluator.nodes[ast.Attribute] = key_of
    for kind in (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp):
        evaluator.nodes[kind] = lambda part, value_of=evaluator.nodes[kind]: _known(value_of(part))
    evaluator.operators = evaluator.operators | OPERATORS
    try:
        return bool(evaluator.eval(guard, _parse(guard)))
    except Exception as error:
        empty = [name for name in names_in(guard) if names[name] is None]
        hint = f" Not set: {', '.join(empty)}." if empty else ""
        raise GuardError(f"The guard {guard!r} cannot be worked out ({describe(error)}).{hint}") from None
