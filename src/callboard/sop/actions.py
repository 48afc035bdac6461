"""The nodes that a definition names, and how a case's fields reach them."""

import copy
import dataclasses
import inspect
import types
from collections.abc import Iterator, Mapping
from datetime import date
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, PydanticUserError, RootModel

from callboard.base.errors import CallboardError
from callboard.base.results import revived
from callboard.base.values import clip, decode, dumps
from callboard.core.function import FromFunction, Function, as_node
from callboard.core.node import Node
from callboard.core.requests import Assign
from callboard.core.step import Step
from callboard.policies.approval import Approval, Need
from callboard.sop.reading import Json


def by_name(given: Any) -> dict[str, Any]:
    """From a mapping, a list or a module. Those that are no longer named are kept for old cases."""
    if isinstance(given, types.ModuleType):
        public = {name: value for name, value in vars(given).items() if not name.startswith("_")}
        return {name: v for name, v in public.items() if isinstance(v, Node) or inspect.isroutine(v)}
    if isinstance(given, list | tuple):
        return {as_node(action).name: action for action in given}
    if given is not None and not isinstance(given, Mapping):
        raise CallboardError(
            f"Give actions as a dict from names to nodes, a list or a module, not {given!r}."
        )
    return dict(given or {})


def as_action(given: Any) -> Node:
    """A function may return dates among a case's fields, which keeps them as text."""
    node = as_node(given)
    if not isinstance(node, FromFunction) or node.output_type not in (Any, dict, dict[str, Any]):
        return node

    def store(step: Any, output: Any) -> Any:
        if isinstance(output, dict):
            output = {name: v.isoformat() if isinstance(v, date) else v for name, v in output.items()}
        return node.store(step, output)

    action = copy.copy(node)
    vars(action)["store"] = store
    return action


def input_for(action: Node, case: dict[str, Any], field: str | None, exact: Json) -> Any:
    given = decode(read_by(action, case, field), Any)  # a copy, so that only its result can change the case
    if field in exact:
        given = revived(given, exact[field], action.input_types)
    for name in exact.keys() & given.keys() if field is None else ():
        wanted = action._signature.types.get(name) if isinstance(action, FromFunction) else action.input_types
        given[name] = revived(given[name], exact[name], wanted)
    if field is None and isinstance(action, FromFunction):
        return action.bind((), given)
    return action.bind((given,), {})


def read_by(action: Node, case: dict[str, Any], field: str | None) -> Any:
    """What an action is given of a case."""
    if field is not None:
        return case.get(field)
    if not isinstance(action, FromFunction):
        listed = getattr(action, "_fields", None)  # another procedure takes only what it declares
        return {k: v for k, v in case.items() if listed is None or k in listed}
    signature = action._signature
    names = action._argument_names() if isinstance(action, Function) else signature.names
    takes_all = signature.takes_extra and names == signature.names
    optional = set(signature.names) - set(signature._required)
    given = {name: value for name, value in case.items() if takes_all or name in names}
    given = {name: value for name, value in given.items() if value is not None or name not in optional}
    return {"case": case, **given} if "case" in names else given


def may_wait(action: Node) -> bool:
    """Whether it can stop for a person, as far as its definition shows."""
    return not isinstance(action, Function) or Approval in action.policies


def needs(action: Node) -> list[str]:
    """The fields that a function cannot do without."""
    return [n for n in action._signature._required if n != "case"] if isinstance(action, FromFunction) else []


def may_set(action: Node) -> set[str]:
    """The fields that an action may return: those of its type, and the names that its code spells out."""
    kind = action.output_type
    names = {*getattr(kind, "__annotations__", ()), *getattr(kind, "model_fields", ())}
    if isinstance(action, FromFunction) and (code := getattr(action._signature._target, "__code__", None)):
        names.update(_texts_in(getattr(inspect.unwrap(action._signature._target), "__code__", code)))
    return names | getattr(action, "_known", set())


def _texts_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, types.CodeType | tuple):
        for part in constant if isinstance(constant, tuple) else constant.co_consts:
            yield from _texts_in(part)


def kept_to(decided: Json, action: Node, case: Json, field: str | None, input: Any) -> Node:
    """The action, which needs approval if validation has changed a field that deciders were shown."""
    own = action.policy(Approval)
    if not (decided and isinstance(action, FromFunction)) or (own and isinstance(own.rule, Need)):
        return action
    if field is None:
        taken = [_parts(input.get("case")) or {}, input]
    else:
        taken = [{field: next(iter(input.values())) if len(input) == 1 else input}]
    changed = [n for n in decided if any(n in one and not _is_kept(case.get(n), one[n]) for one in taken)]
    if not changed:
        return action

    async def need(step: Step, input: Any) -> Need:
        verdict = await own.rule(step, input) if own and callable(own.rule) else False
        return verdict if isinstance(verdict, Assign) else Assign(decided[changed[0]])

    def title(arguments: Json) -> str:
        return (
            f"Validation changed what was decided on ({_listed({name: case[name] for name in changed})}). "
            f"Approve {action.name}({_listed(arguments)})?"
        )

    action = copy.copy(action)
    vars(action)["policies"] = {**action.policies, Approval: Approval(need, title)}
    return action


def _listed(values: Json) -> str:
    return clip(", ".join(f"{name}={dumps(value)}" for name, value in values.items()), 200)


def _parts(value: Any) -> Json | None:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        return dict(value) | {field.alias: getattr(value, name) for name, field in fields if field.alias}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, dict) else None


def _is_kept(shown: Any, value: Any) -> bool:
    """Another type, a default for what was empty, letter case and spaces make no other value of it."""
    if isinstance(value, RootModel):
        return _is_kept(shown, value.root)
    if shown is None or shown == value:
        return True
    if isinstance(shown, dict) and (parts := _parts(value)) is not None:
        return all(_is_kept(shown[name], parts[name]) for name in shown.keys() & parts.keys())
    if isinstance(shown, list) and isinstance(value, list | tuple):
        return len(shown) == len(value) and all(map(_is_kept, shown, value))
    if isinstance(shown, list) and isinstance(value, set | frozenset):
        return all(any(_is_kept(one, item) for one in shown) for item in value)
    if isinstance(value, str):
        return "".join(str(shown).split()).casefold() == "".join(value.split()).casefold()
    try:
        return bool(decode(shown, type(value)) == value)
    except (ValueError, PydanticUserError):  # an object that was looked up by it cannot be compared with it
        return not isinstance(value, int | float | Decimal | None)
