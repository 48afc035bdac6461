"""Models and dataclasses on their way to a person or a guardrail, and back.

What a model writes is not always what it reads, and validating it a second time may convert it twice.
"""

import contextlib
import dataclasses
import typing
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import AliasChoices, RootModel
from pydantic.fields import FieldInfo

from callboard.base.annotations import has_fields
from callboard.base.errors import CallboardError
from callboard.base.results import keep, reads_back, restore
from callboard.base.values import canonical, decode, is_exact, native, remade


def whole(value: Any) -> Any:
    """As JSON, with every field under the name that validation reads."""
    if isinstance(value, RootModel):
        return whole(value.root)
    if parts := fields_by_key(value):
        own = {key: getattr(value, name, None) for key, (name, _) in parts.items()}
        return whole(own | (getattr(value, "model_extra", None) or {}))
    if isinstance(value, dict):
        return {str(key): whole(item) for key, item in value.items()}
    return [whole(item) for item in value] if isinstance(value, list | tuple) else canonical(value)


def fields_by_key(value: Any) -> dict[str, tuple[str, FieldInfo]]:
    """Of a model or a dataclass, by the key that a call uses: each field's name and description."""
    fields: dict[str, FieldInfo] = dict(getattr(type(value), "__pydantic_fields__", {}))
    if not fields and dataclasses.is_dataclass(value) and not isinstance(value, type):
        hints: dict[str, Any] = {}
        with contextlib.suppress(NameError):
            hints = typing.get_type_hints(type(value))
        for field in dataclasses.fields(value):
            factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
            fields[field.name] = FieldInfo(annotation=hints.get(field.name), default_factory=factory)
    return {_key(name, field): (name, field) for name, field in fields.items()}


def _key(name: str, field: FieldInfo) -> str:
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((choice for choice in choices if isinstance(choice, str)), name)


def _leaves(*forms: Any) -> Iterator[tuple[Any, ...]]:
    """What stands at each place in several JSON values, as deep as they have one shape."""
    if all(isinstance(form, dict) for form in forms):
        for key in forms[0]:
            yield from _leaves(*(form.get(key) for form in forms))
    elif all(isinstance(form, list) and len(form) == len(forms[0]) for form in forms):
        for items in zip(*forms, strict=True):
            yield from _leaves(*items)
    else:
        yield forms


class Proposal:
    """A value that a person is shown, and may edit."""

    def __init__(self, value: Any, kind: Any, what: str) -> None:
        value = native(value)
        self.kind = kind or (Any if value is None else type(value))
        self._stored = keep(value, self.kind, what)
        self.shown = whole(value) if is_exact(self._stored) else self._stored

    @property
    def value(self) -> Any:
        return restore(self._stored, self.kind)

    def replaced(self, other: Any) -> Any:
        """Raises `ValueError` if that would convert again a part that they have left as it was."""
        if other == self.shown:
            return self.value
        value = decode(other, self.kind)
        if is_exact(self._stored):
            for typed, shown, twice in _leaves(other, self.shown, self._again()):
                if typed == shown != twice:
                    raise ValueError(f"validation would make {twice} of {typed}")
        return value

    def _again(self) -> Any:
        try:
            return whole(decode(self.shown, self.kind))
        except Exception:  # so no part that is left can have passed
            return self.shown

    def edited(self, edit: Any) -> Any:
        """The same, and also if validation replaces a number that they have typed."""
        value = self.replaced(edit)
        _check_numbers(edit, self.shown, whole(value))
        return value


def _check_numbers(typed: Any, old: Any, now: Any) -> None:
    if isinstance(typed, dict) and isinstance(now, dict):
        for key in typed.keys() & now.keys():
            _check_numbers(typed[key], old.get(key) if isinstance(old, dict) else None, now[key])
    elif typed != old and {type(typed), type(now)} <= {int, float} and typed != now:
        raise ValueError(f"validation would make {now} of {typed}")


def sendable(value: Any, what: str) -> Any:
    """For what will be stored as JSON and then validated: each model in a form that gives it again."""
    if reads_back(value):
        return value
    if not has_fields(type(value)):
        return remade(value, lambda part: sendable(part, what))
    if reads_back(value, whole):
        return whole(value)
    name = type(value).__name__
    raise CallboardError(
        f"{what} holds an instance of {name}, which would change if it were validated again. "
        f"Give the JSON that the {name} was made from."
    )


def rewritten(value: Any, new: Any, show: Callable[[Any], Any]) -> Any:
    """What to validate, once a guardrail has made `new` of the value's JSON.

    Models that cannot be validated again get the new texts put into them, where nothing else has changed.
    """
    if reads_back(value, show):
        return new
    texts = {
        old: now for old, now in _leaves(show(value), new) if type(old) is type(now) is str and old != now
    }

    def put_in(part: Any) -> Any:
        return texts.get(part, part) if type(part) is str else remade(part, put_in)

    return changed if show(changed := put_in(value)) == new else new
