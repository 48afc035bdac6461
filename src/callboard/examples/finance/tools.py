"""Prices and statements from a file of sample data, and a calculator."""

import ast
import json
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from callboard import CallboardError, tool

_DATA = Path(__file__).with_name("sample_data.json")
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def _look_up(companies: str, part: str) -> dict[str, Any]:
    """Several at once, because a small model loses its way in a long series of steps."""
    data = json.loads(_DATA.read_text(encoding="utf-8-sig"))["companies"]
    known = {name.casefold(): row for ticker, row in data.items() for name in (ticker, *row["names"])}
    names = [name.strip() for name in re.split("[,，、]", companies)]
    if unknown := [name for name in names if name.casefold() not in known]:
        raise CallboardError(f"The sample data has no {unknown[0]!r}. It has {', '.join(data)}.")
    return {name: known[name.casefold()][part] for name in names}


@tool(repeatable=True)
def get_stock_price(companies: str) -> dict[str, Any]:
    """Share prices, for names or tickers separated by commas."""
    return _look_up(companies, "quote")


@tool(repeatable=True)
def get_financial_statement(companies: str) -> dict[str, Any]:
    """Income statements, with earnings per share."""
    return _look_up(companies, "income_statement")


@tool(repeatable=True)
def calculator(expressions: str) -> list[float]:
    """Work out sums with + - * / and brackets, separated by commas."""
    try:
        tree = ast.parse(expressions.strip(), mode="eval").body
        return [round(_value(part), 2) for part in (tree.elts if isinstance(tree, ast.Tuple) else [tree])]
    except SyntaxError:
        raise CallboardError("That is not arithmetic. Write numbers and + - * / only.") from None


def _value(node: ast.expr) -> float:
    """Walks the tree, because a model's text must never reach eval."""
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise SyntaxError
