"""Which functions are guarded, which calls are equal, and what a business key is made of."""

import contextlib
import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import from_json

from callboard.base.errors import CallboardError
from callboard.base.signature import names_in
from callboard.base.values import canonical, decode, digest
from callboard.core.execution import Services
from callboard.core.function import Function, stand_ins
from callboard.core.node import Node
from callboard.journal.records import EffectRecord
from callboard.policies.approval import Approval
from callboard.policies.conversation.consent import Confirm

OnceOption = bool | str | Sequence[str] | None
Functions = Callable[[], Sequence[Function]]
_made: dict[str, weakref.WeakValueDictionary[int, Function]] = {}  # this process's tools, by name
_variants: weakref.WeakKeyDictionary[Function, str] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


@dataclass(frozen=True)
class Once:
    names: tuple[str, ...] | None  # of the arguments in its key; None for all


@dataclass(frozen=True)
class Undo:
    function: Function


@dataclass(frozen=True)
class Free:
    """`once=False`: equal calls are not held back."""


_GUARDS = {Approval, Confirm, Once, Undo}


def effect_policies(node: Function, once: OnceOption, undo: Callable[..., Any] | None) -> dict[type, Any]:
    """From a user's `once=` and `undo=`."""
    _made.setdefault(node.name, weakref.WeakValueDictionary())[next(_numbers)] = node
    policies: dict[type, Any] = {}
    names = node._argument_names()
    if isinstance(once, bool):
        policies |= {Once: Once(None)} if once else {Free: Free()}
    elif once is not None:
        wanted = (once,) if isinstance(once, str) else tuple(once) if isinstance(once, list | tuple) else ()
        if not wanted or not all(name in names for name in wanted):
            raise CallboardError(
                f"once= of {node.name} takes True, False, or the names of one or more of its arguments "
                f"({', '.join(names) or 'it has none'}), not {once!r}."
            )
        policies[Once] = Once(wanted)
    if undo is not None:
        if not callable(undo) or (isinstance(undo, Node) and not isinstance(undo, Function)):
            raise CallboardError(f"undo= of {node.name} takes a function or a tool, not {undo!r}.")
        function = undo if isinstance(undo, Function) else Function(undo)
        for name in function._signature._required:
            if name not in (*names, "result"):
                offered = ", ".join([*names, "result", "ctx"])
                raise CallboardError(f"The undo of {node.name} takes {name!r}, but can only take {offered}.")
        policies[Undo] = Undo(function)
    return policies


def is_guarded(node: Node) -> bool:
    return not _GUARDS.isdisjoint(node.policies) and isinstance(node, Function)


def may_act(node: Function) -> bool:
    """Whether a call of it can be an effect. With a context, it may read its idempotency key."""
    return not node.repeatable or is_guarded(node) or node._signature.context_name is not None


def seems_to_act(node: Function) -> bool:
    """The same, as far as its own code shows."""
    return not node.repeatable or is_guarded(node) or mentions_key(node)


def mentions_key(node: Function) -> bool:
    if node._signature.context_name is None:
        return False
    code = getattr(inspect.unwrap(node._signature._target), "__code__", None)
    return code is not None and "idempotency_key" in names_in(code)


def identity_of(node: Function, input: Any, *, recorded: bool = False) -> str:
    """A digest of the arguments. An argument at its default is left out, so adding a parameter changes none.

    In `recorded` arguments, a generated default cannot be told from a value that was given.
    """
    if not isinstance(input, dict):  # it was too long to record whole
        return digest(input)
    ignored = node._signature.generated if recorded else getattr(input, "generated", ())
    defaults = {name: plain(value) for name, value in node.defaults.items()}
    values = {name: plain(value) for name, value in input.items() if name not in ignored}
    return digest({k: value for k, value in values.items() if k not in defaults or defaults[k] != value})


def business_key(node: Function, input: dict[str, Any]) -> str:
    names = node.policies[Once].names
    whole = node.defaults | input
    values = identity_of(node, input) if names is None else [plain(whole.get(name)) for name in names]
    # An evaluation's attempts share a store, and none may use up another's keys.
    attempt = [given.session] if (given := stand_ins.get()) else []
    return digest(node.name, values, *attempt, length=32)


def recorded_keys(node: Function, arguments: Any) -> list[str]:
    """The business keys that a call from format 1 may have. Its arguments are JSON, perhaps cut short."""
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments[:-1], allow_partial=True)
        except ValueError:
            return []
    names, fields = node.policies[Once].names, node._signature.fields
    ignored = () if names else node._signature.generated
    given = {name: value for name, value in arguments.items() if name not in ignored}
    typed = dict(given)
    for name in given.keys() & fields.keys():
        with contextlib.suppress(Exception):  # a validator may refuse what it took then
            typed[name] = decode(given[name], fields[name].annotation)
    return list(dict.fromkeys(business_key(node, form) for form in (given, typed)))


def plain(value: Any) -> Any:
    """Like `canonical`, but the same for equal values that are spelt differently."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        given = ((name, plain(item)) for name, item in value if name in value.model_fields_set)
        return {k: item for k, item in given if k not in fields or _plain_default(fields[k]) != [item]}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, SecretStr | SecretBytes | Secret):  # they all print alike
        return digest(canonical(value.get_secret_value()))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Decimal) and value.is_finite():
        text = f"{value:f}" if abs(value.adjusted()) < 100 else str(value)
        return text.rstrip("0").rstrip(".") if "." in text and "E" not in text else text
    return canonical(value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value)


def _plain_default(field: Any) -> list[Any]:
    if field.default_factory in (list, dict, set, tuple):
        return [plain(field.default_factory())]
    return [] if field.is_required() or field.default_factory else [plain(field.default)]


def function_name(node: Function) -> str:
    """In Python. A lambda or a partial has none of its own."""
    name = getattr(node._function, "__qualname__", "")
    return "" if name.endswith("<lambda>") else name


def variant_of(node: Function, services: Services) -> str:
    """Tells a factory's closures, or objects' methods, apart. Nothing, unless the app has several."""
    if (known := services.memo.get("variants")) is None:
        known = services.memo["variants"] = weakref.WeakKeyDictionary()
    if node not in known:
        own = _variant(node)
        others = (*services.functions(), *_tools_named(node.name)) if own else ()  # it walks the whole app
        namesakes = (o for o in others if (o.name, function_name(o)) == (node.name, function_name(node)))
        known[node] = own if own and any(_variant(other) != own for other in namesakes) else ""
    return known[node]  # type: ignore[no-any-return]


def _variant(node: Function) -> str:
    """From the text that it holds. It only breaks ties, so it can be too short to give a secret away."""
    if node not in _variants:
        function, held = node._function, []
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
        held += [getattr(function, "__self__", None), *getattr(function, "args", ())]
        held += getattr(function, "keywords", {}).values()
        held += [part for one in held if not callable(one) for part in getattr(one, "__dict__", {}).values()]
        texts = [value for value in held if isinstance(value, str)]
        _variants[node] = digest(texts, length=4) if texts else ""
    return _variants[node]


def is_same_function(node: Function, record: EffectRecord, functions: Functions) -> bool:
    """Under whatever name. `functions` gives those of the app as it is now."""
    own = function_name(node)
    if record.tool == node.name:  # it is, unless the app has a namesake that fits the record better
        if record.variant and record.variant != _variant(node):
            return not any(o.name == node.name and _variant(o) == record.variant for o in functions())
        others = () if record.function in ("", own) else functions()
        return not any(o.name == node.name and function_name(o) == record.function for o in others)
    if named := [other for other in functions() if other.name == record.tool]:
        return any(other._function == node._function for other in named)
    # Closures and methods of one name may each act on something else.
    is_alone = inspect.isfunction(node._function) and not node._function.__closure__
    return (
        record.tool == own.rpartition(".")[2]
        or node.name == record.function.rpartition(".")[2]
        or (is_alone and own == record.function != "")
        or any(other._function == node._function for other in _tools_named(record.tool))
    )


def function_of(record: EffectRecord, functions: Functions) -> Function | None:
    """The function that made an effect, if the code still has it. A `@node` can hide one from `functions`."""
    named = [other for other in functions() if other.name == record.tool]
    named = named or (_tools_named(record.tool) if record.undoable else [])
    for other in (*named, *_tools_named(record.tool)) if record.variant else ():
        if _variant(other) == record.variant:
            return other
    if named:
        return next((other for other in named if function_name(other) == record.function), named[0])
    return next((other for other in functions() if is_same_function(other, record, functions)), None)


def keyed_tool(name: str) -> Function | None:
    """One that has `once=`, even if a `@node` hides it."""
    return next((node for node in _tools_named(name) if Once in node.policies), None)


def _tools_named(name: str) -> list[Function]:
    """Newest first."""
    return [node for ref in reversed(_made[name].valuerefs()) if (node := ref())] if name in _made else []
