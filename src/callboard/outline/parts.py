"""Looking through any node: what it is made of, and what is doubtful in it.

This is only ever a hint for `check` and `graph`: code can compute either, and its source may be missing.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import re
import textwrap
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_origin

from pydantic import ValidationError

from callboard.agents.agent import Agent
from callboard.agents.toolset import Shape
from callboard.base.annotations import converts
from callboard.base.errors import CallboardError
from callboard.base.signature import _namespace, names_in
from callboard.base.values import explain, validate
from callboard.core.function import FromFunction, Orchestration, as_node
from callboard.core.node import Node, check_name
from callboard.outline.types import IGNORED, Label
from callboard.policies.remedies import Fallback, Remedies

START, END, ITSELF = "START", "END", ""
MANY = 10**9
_MOST_SEARCHED = 1000  # items of one container
_REPEATING = (
    *(ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda),
)
_FILLER = frozenset("a all an and any about for of on or the to with 的 和 与 及 了".split())  # noqa: SIM905
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")  # a Chinese character counts as a word


@dataclass
class Outline:
    """The inside of a node, for `graph` to draw and `check` to look through.

    An arrow is (from, to, label). Its ends are keys of `parts`, ITSELF, or else names of junctions. A node
    with an arrow from START is drawn as a frame around its parts.
    """

    parts: dict[str, Node] = field(default_factory=dict)
    arrows: list[tuple[str, str, str]] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # for parts that do not go by their own
    notes: dict[str, str] = field(default_factory=dict)  # shown under a part's name
    caption: str = ""  # what sort of node this is
    warnings: list[str] = field(default_factory=list)


class Composite(Node):
    is_scope = True

    def __init__(self, name: str, description: str, input_type: Any, output_type: Any) -> None:
        self.name = check_name(name)
        self.description = description
        self.input_type = self.input_types = input_type
        self.output_type = output_type

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"

    @abstractmethod
    def outline(self) -> Outline: ...

    @cached_property
    def _shape(self) -> Shape:
        wanted = str if self.input_type is Any else self.input_type
        return Shape(wanted, "request", f"The input of {self.name}")

    @property
    def parameters(self) -> dict[str, Any]:
        return {"type": "object", "properties": {}} if self.input_type == IGNORED else self._shape.schema

    def parse(self, arguments: dict[str, Any], context: Any) -> Any:
        if self.input_type == IGNORED:
            return None
        return (self._shape.checked if self._only_checks else self._shape.parse)(arguments, context)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if len(args) + bool(kwargs) > 1:
            raise CallboardError(f"{self.name} takes one input: a value, or its fields as keywords.")
        value = args[0] if args else dict(kwargs) or None
        if isinstance(value, set | frozenset) and get_origin(self.input_type) is list:
            raise CallboardError(f"Wrong input for {self.name}: a set has no order, so use sorted(items)")
        try:
            converted = self.converted(value)
        except ValidationError as error:
            raise CallboardError(f"Wrong input for {self.name}: {explain(error)}") from None
        return value if self._only_checks else converted

    def converted(self, value: Any) -> Any:
        return value if self.input_type is Any else validate(value, self.input_type)

    @cached_property
    def _only_checks(self) -> bool:
        """The step that takes the input converts it, which must happen only once."""
        return converts(self.input_type)


def _called(node: Orchestration, calls: list[ast.Call]) -> Iterator[tuple[Node | None, ast.Call]]:
    """For each `ctx.call` and `ctx.map` among these, the node that it names, if that can be found."""
    context, names = node._signature.context_name, _namespace(inspect.unwrap(node._signature._target))
    for call in calls:
        if ast.unparse(call.func) in (f"{context}.call", f"{context}.map"):
            target = names.get(ast.unparse(call.args[0])) if call.args else None
            yield as_node(target) if isinstance(target, Node) or callable(target) else None, call


def call_counts(node: Orchestration) -> Counter[str] | None:
    """By name, the most times that it calls each node. None if it may call some that cannot be found."""
    if (function := _source(node)) is None:
        return None
    calls, counts = _calls(function), Counter[str]()
    given = (value for call in calls for value in (*call.args, *(named.value for named in call.keywords)))
    if any(ast.unparse(value) == node._signature.context_name for value in given):
        return None
    loops = (part for part in ast.walk(function) if part is not function and isinstance(part, _REPEATING))
    repeated = {part for loop in loops for part in ast.walk(loop)}
    for target, call in _called(node, calls):
        if target is None:
            return None
        counts[target.name] += MANY if call in repeated or ast.unparse(call.func).endswith(".map") else 1
    return counts


def routes_written(node: FromFunction) -> Iterator[Label]:
    for call in _calls(_source(node)):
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


def _source(node: FromFunction) -> ast.AST | None:
    function = node._signature._target
    if not inspect.isroutine(function) or function.__name__ == "<lambda>":
        return None  # a lambda's source is its whole line, with whatever else stands on it
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None


def _calls(source: ast.AST | None) -> list[ast.Call]:
    calls = [part for part in ast.walk(source or ast.Pass()) if isinstance(part, ast.Call)]
    return sorted(calls, key=lambda call: (call.lineno, call.col_offset))


def outline_of(node: Node) -> Outline:
    if isinstance(node, Composite):
        return node.outline()
    labelled: list[tuple[Node, str]] = []
    if isinstance(node, Agent):
        labelled += [(tool, "tool") for tool in node.tools if isinstance(tool, Node)]
        labelled += [(member, getattr(member, "mode", "delegates")) for member in node.sub_agents]
    elif isinstance(node, Orchestration) and (calls := _calls(_source(node))):
        labelled += {id(part): (part, "calls") for part, _ in _called(node, calls) if part}.values()
    return Outline(
        {f"{number}": part for number, (part, _) in enumerate(labelled)},
        [(ITSELF, f"{number}", label) for number, (_, label) in enumerate(labelled)],
        warnings=list(_description_warnings(node)) if isinstance(node, Agent) else [],
    )


def walk(root: Node, more: Callable[[Node], Iterable[Node]] = lambda _: ()) -> Iterator[tuple[Node, Outline]]:
    """Each node at or below the root, once. `more` gives a node's parts that its outline lacks."""
    seen, pending = {id(root): root}, [root]
    while pending:
        node = pending.pop()
        outline = outline_of(node)
        yield node, outline
        new = {id(part): part for part in (*outline.parts.values(), *more(node)) if id(part) not in seen}
        seen |= new
        pending += reversed(new.values())


def walk_all(root: Node, mentioned: bool = False) -> Iterator[tuple[Node, Outline]]:
    """With fallbacks and the tools of memories, which no drawing shows.

    With `mentioned`, also each node that an `@node` function has a name for, however it then calls it.
    """

    def undrawn(node: Node) -> Iterator[Node]:
        if remedies := node.policy(Remedies):
            either = (*remedies.on_stop, *remedies.on_failure)
            with contextlib.suppress(CallboardError):  # it is refused when it is needed
                yield from [as_node(remedy.node) for remedy in either if isinstance(remedy, Fallback)]
        if isinstance(node, Agent):
            yield from (tool for memory in node._memories for tool in memory.tools)
        if mentioned and isinstance(node, Orchestration):
            yield from _mentioned(node._function, set())

    return walk(root, undrawn)


def _mentioned(value: Any, seen: set[int]) -> Iterator[Node]:
    """Through containers, and through objects, and the functions of the same package."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: Iterable[Any] = ()
    if isinstance(value, Node):
        yield value
    elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_SEARCHED:
        inner = value.values() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        inner = (value.func, *value.args, *value.keywords.values())
    elif inspect.isfunction(value) or inspect.ismethod(value):
        known, names = _namespace(value), set(names_in(value.__code__))
        named = [known[name] for name in (*names, *value.__code__.co_freevars) if name in known]
        holders = (getattr(one, "__dict__", {}) for one in (*named, getattr(value, "__self__", None)))
        named += [holder[name] for holder in holders for name in names if name in holder]
        inner = [n for n in named if not inspect.isroutine(n) or _package(n) == _package(value)]
    for item in inner:
        yield from _mentioned(item, seen)


def _package(function: Any) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _description_warnings(agent: Agent) -> Iterator[str]:
    described = [member for member in agent.sub_agents if member.description.strip()]
    for member in agent.sub_agents:
        if not member.description.strip():
            yield f"Its sub-agent {member.name} has no description, so a model has only its name to go by."
    for one, other in itertools.combinations(described, 2):
        if _are_alike(one.description, other.description):
            fix = "Say what each does that the other does not."
            yield f"Its sub-agents {one.name} and {other.name} have near-identical descriptions. {fix}"


def _are_alike(*descriptions: str) -> bool:
    """Nearly all their words are shared, or most are and one has no word of its own."""
    one, other = (
        {word.removesuffix("s") for word in _WORD.findall(text.casefold()) if word not in _FILLER}
        for text in descriptions
    )
    return len(one & other) >= (0.7 if one <= other or other <= one else 0.85) * len(one | other)
