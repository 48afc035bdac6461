"""What a guard can work out. None of it can run for long, or make a large value out of small ones."""

import ast
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

_MOST_DIGITS = 100
_LONGEST_TEXT = 1_000_000


def _on_numbers(sign: str, operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if isinstance(left, str | bytes | list | tuple) or isinstance(right, str | bytes | list | tuple):
            raise TypeError(f"{sign} takes only numbers")
        return operation(left, right)

    return apply


def _round(number: Any, digits: int | None = None) -> Any:
    if digits is not None and abs(digits) > _MOST_DIGITS:
        raise ValueError(f"round takes at most {_MOST_DIGITS} digits")
    return round(number, digits)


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


OPERATORS = {ast.Mult: _on_numbers("*", operator.mul), ast.Mod: _on_numbers("%", operator.mod)}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (len, abs, min, max, sum, any, all)},
    **{"round": _round, "int": int, "float": float, "str": _str, "lower": str.lower, "strip": str.strip},
    "matches": _matches,
}
