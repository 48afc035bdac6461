"""What a function's source says about the nodes that it calls and the routes that it takes.

This is only ever a hint for `check` and `graph`: code can compute either, and its source may be missing.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator

from callboard.core.function import FromFunction, as_node
from callboard.core.node import Node
from callboard.core.signature import _namespace
from callboard.workflow.event import Label


def nodes_called(node: FromFunction) -> list[Node]:
    found = []
    for call in _calls(node):
        match call:
            case ast.Call(ast.Attribute(ast.Name(owner), "call" | "map"), [ast.Name(name), *_]):
                target = _namespace(inspect.unwrap(node._signature._target)).get(name)
                if owner == node._signature.context_name and (isinstance(target, Node) or callable(target)):
                    found.append(as_node(target))
    return list({called.name: called for called in found}.values())


def routes_written(node: FromFunction) -> Iterator[Label]:
    for call in _calls(node):
        if ast.unparse(call.func).rpartition(".")[2] == "Event":
            for keyword in call.keywords:
                if keyword.arg == "route":
                    yield from _constants(keyword.value)


def _constants(expression: ast.expr) -> Iterator[Label]:
    match expression:
        case ast.Constant(str() | int() as value):
            yield value
        case ast.IfExp(_, one, other):
            yield from (*_constants(one), *_constants(other))
        case ast.List(items) | ast.Tuple(items):
            for item in items:
                yield from _constants(item)


def _calls(node: FromFunction) -> list[ast.Call]:
    if not inspect.isroutine(node._signature._target) or node._signature.name == "<lambda>":
        return []  # a lambda's source is its whole line, with whatever else stands on it
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(node._signature._target)))
    except (OSError, TypeError, SyntaxError):
        return []
    calls = [part for part in ast.walk(tree) if isinstance(part, ast.Call)]
    return sorted(calls, key=lambda call: (call.lineno, call.col_offset))
