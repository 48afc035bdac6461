"""Exceptions in the journal. A step raises the same thing live and on replay, so `except` is repeatable."""

import contextlib
import sys
import traceback
from functools import reduce
from typing import Any

from callboard.base.errors import Blocked, CallboardError, StepError
from callboard.base.scrubbing import headline, scrub
from callboard.base.values import encode, same
from callboard.journal.entries import Failure

_ORIGIN = "_callboard_origin"


def describe(error: BaseException) -> str:
    return scrub(headline(error))


def record(error: BaseException, path: str) -> Failure:
    """Describe an exception that ended the step at `path`."""
    kind = type(error)
    stored_class = f"{kind.__module__}:{kind.__qualname__}"
    failure: Failure = {"class": stored_class, "text": headline(error), "origin": ""}
    if isinstance(error, Blocked) and kind is not Blocked:
        failure["blocked"] = True
    if failure["text"] != str(error):
        failure["message"] = str(error)
    if not same(error.args, (str(error),)):
        with contextlib.suppress(CallboardError):
            failure["args"] = encode(list(error.args), Any, "")
    for name, value in vars(error).items():
        if not name.startswith("_") and isinstance(value, str | int | bool):
            failure.setdefault("attributes", {})[name] = value
    failure = scrub(failure)
    failure["origin"] = _origin(error) or path
    if failure["origin"] == path and not isinstance(error, CallboardError):
        for frame in traceback.extract_tb(error.__traceback__)[-1:]:
            failure["where"] = f"{frame.filename}:{frame.lineno}"
    return failure


def rebuild(failure: Failure) -> Exception:
    """The original kind of exception where it can be made again, or else a `StepError`."""
    error = _original(failure) or StepError(failure["text"])
    vars(error)[_ORIGIN] = failure["origin"]
    return error


def _original(failure: Failure) -> Exception | None:
    message = failure.get("message", failure["text"])
    try:
        kind = _loaded_class(failure["class"])
        if not issubclass(kind, Exception):
            return None
        # Constructors differ too much to be called, so the state is put back directly.
        for args in (failure.get("args", [message]), [message]):
            error: Exception = kind.__new__(kind)
            error.args = tuple(args)
            vars(error).update(failure.get("attributes", {}))
            if str(error) == message or scrub(str(error)) == message:
                return error
    except Exception:
        return None
    return None


def _loaded_class(stored: str) -> Any:
    """What a store holds must never cause an import. Our own errors go by name, so that they may move."""
    module, _, name = stored.partition(":")
    kinds = [CallboardError] if module.startswith("callboard.") else []
    for kind in kinds:
        if kind.__qualname__ == name and kind.__module__.startswith("callboard."):
            return kind
        kinds += kind.__subclasses__()
    return reduce(getattr, name.split("."), sys.modules[module])


def _origin(error: BaseException | None) -> str | None:
    for _ in range(20):
        if error is None or _ORIGIN in vars(error):
            break
        error = error.__cause__
    return getattr(error, _ORIGIN, None)
