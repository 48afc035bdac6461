"""Keeping an action to the values that a state's deciders were shown."""

import copy
import dataclasses
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, PydanticUserError, RootModel

from callboard.base.values import clip, decode, dumps
from callboard.core.function import FromFunction
from callboard.core.node import Node
from callboard.core.requests import Assign
from callboard.core.step import Step
from callboard.policies.approval import Approval, Need
from callboard.sop.reading import Json

Decided = dict[str, str | None]  # each field that deciders were shown as it now is, and who had the decision


def kept_to(decided: Decided, action: Node, case: Json, field: str | None, input: Any) -> Node:
    """The action, which needs approval if validation has made something else of such a field."""
    own = action.policy(Approval)
    if not (decided and isinstance(action, FromFunction)) or (own and isinstance(own.rule, Need)):
        return action
    if field is None:
        taken = [_parts(input.get("case")) or {}, input]
    else:
        taken = [{field: next(iter(input.values())) if len(input) == 1 else input}]
    changed = [
        name
        for name in decided
        if any(name in values and not _is_kept(case.get(name), values[name]) for values in taken)
    ]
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
