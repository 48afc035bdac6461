"""Text for the user that code words: replies, and the question of a confirmation."""

import logging
import re
import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from callboard.base.errors import Blocked, CallboardError
from callboard.base.threads import Callback
from callboard.base.values import jsonable
from callboard.core.context import Context
from callboard.core.step import Step
from callboard.journal import failures
from callboard.policies.conversation.consent import Confirm
from callboard.policies.rules import ArgumentsOf

log = logging.getLogger("callboard")
Wording = str | Callable[..., Any]


class Template:
    """A final reply made by code, so that no model has to word it.

    It is a format string over the arguments, `result` and its fields; or a function of those and `ctx`.
    """

    def __init__(self, wording: Wording, names: Iterable[str], owner: str) -> None:
        self._what = what = f"The reply of {owner}"
        if isinstance(wording, str):
            _fields(wording, what)
        elif not callable(wording):
            raise CallboardError(f"{what} must be a format string or a function.")
        self._wording = wording if isinstance(wording, str) else Callback(wording, names, "result", what)

    async def render(self, result: Any, arguments: Mapping[str, Any], context: Context[Any]) -> str | None:
        """None leaves the wording to the model."""
        try:
            if isinstance(self._wording, str):
                fields = jsonable(result, "The result")
                fields = fields if isinstance(fields, dict) else {}
                return self._wording.format_map({**arguments, "result": result, **fields})
            text = await self._wording(arguments, result=result, ctx=context)
        except Exception as error:
            # The work is done, and a broken template must not make it look as if it had failed.
            log.warning("%s failed (%r), so the model words it.", self._what, error)
            return None
        return None if text is None else str(text)


def confirm_policy(
    wording: Wording | None, names: list[str], arguments_of: ArgumentsOf, owner: str
) -> dict[type, Any]:
    """From a user's `confirm=`. A question that cannot be worded refuses the call."""
    if wording is None:
        return {}
    what = f"The confirmation of {owner}"
    if not (callable(wording) or (isinstance(wording, str) and wording.strip())):
        raise CallboardError(
            f'{what} is the question to ask, as in "Cancel order {{order_id}}?", or a function.'
        )
    for field in _fields(wording, what) if isinstance(wording, str) else ():
        if re.split(r"[.\[]", field)[0] not in names:
            raise CallboardError(
                f"{what} has {{{field}}}, but can only have the arguments {', '.join(names)}."
            )
    function = wording if isinstance(wording, str) else Callback(wording, names, "arguments", what)

    async def question(step: Step, input: Any) -> str:
        arguments = arguments_of(input)
        try:
            if isinstance(function, str):
                return function.format_map(arguments)
            text = await function(arguments, ctx=Context(step), arguments=arguments)
            if not (isinstance(text, str) and text.strip()):
                raise CallboardError(f"it must be text, and is {text!r}")
            return text
        except Blocked:
            raise
        except Exception as error:
            problem = failures.describe(error)
            raise Blocked(
                f"This call to {owner} was not made, because its question failed: {problem}"
            ) from error

    return {Confirm: Confirm(question, wording if isinstance(wording, str) else "worded by code")}


def _fields(wording: str, what: str) -> list[str]:
    try:
        return [field for _, field, _, _ in string.Formatter().parse(wording) if field is not None]
    except ValueError as error:
        raise CallboardError(
            f"{what} is not a valid format string ({error}). Write a plain brace twice."
        ) from None
