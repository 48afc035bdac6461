"""Prices and statements from a file of sample data, and a calculator."""

import ast
import json
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from callboard import CallboardError, tool

_DATA = Path(__file__).with_name("sample_data.json")
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def _find(ticker: str) -> tuple[str, dict[str, Any]]:
    companies = json.loads(_DATA.read_text(encoding="utf-8-sig"))["companies"]
    for symbol, company in companies.items():
        if ticker.strip().casefold() in (name.casefold() for name in (symbol, *company["names"])):
            return symbol, company
    raise CallboardError(f"The sample data has no {ticker!r}. It has {', '.join(companies)}.")


@tool(repeatable=True)
def get_stock_price(ticker: str) -> dict[str, Any]:
    """A company's share price."""
    symbol, company = _find(ticker)
    return {"ticker": symbol, "price": company["price"]}


@tool(repeatable=True)
def get_financial_statement(
    ticker: str, statement_type: Literal["income_statement", "balance_sheet"] = "income_statement"
) -> dict[str, Any]:
    """A company's statement. The income statement has its earnings per share."""
    symbol, company = _find(ticker)
    return {"ticker": symbol, **company[statement_type]}


@tool(repeatable=True)
def calculator(expression: str) -> float:
    """Work out numbers with + - * / and brackets."""
    try:
        return round(_value(ast.parse(expression.strip(), mode="eval").body), 2)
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
