"""A final reply made by code from a result, so that no model has to word it."""

import logging
import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from callboard.core.calling import Callback
from callboard.core.context import Context
from callboard.core.errors import CallboardError
from callboard.core.values import jsonable

log = logging.getLogger("callboard")
Wording = str | Callable[..., Any]


class Template:
    """A format string over the arguments, `result` and its fields; or a function of those and `ctx`."""

    def __init__(self, wording: Wording, names: Iterable[str], owner: str) -> None:
        if not isinstance(wording, str) and not callable(wording):
            raise CallboardError(f"The reply of {owner} must be a format string or a function.")
        try:
            list(string.Formatter().parse(wording if isinstance(wording, str) else ""))
        except ValueError as error:
            raise CallboardError(
                f"The reply of {owner} is not a valid format string ({error}). Write a plain brace twice."
            ) from None
        self._owner = owner
        self._wording = (
            wording
            if isinstance(wording, str)
            else Callback(wording, names, "result", f"The reply of {owner}")
        )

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
            log.warning("The reply of %s failed (%r), so the model words it.", self._owner, error)
            return None
        return None if text is None else str(text)
