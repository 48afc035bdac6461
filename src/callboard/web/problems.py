"""Errors as the API gives them: a sentence for developers, and a stable code for clients to translate."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from callboard.base.errors import CallboardError, Conflict, NotYours, StoreError
from callboard.base.scrubbing import scrub

log = logging.getLogger("callboard.web")
Code = Literal[
    "refused", "unauthorized", "forbidden", "not_found", "conflict", "too_large", "bad_request",
    "rate_limited", "store_unavailable", "no_session", "stale_question", "bad_input", "bad_file",
    "bad_answer", "bad_edit", "request_closed", "not_assignee", "not_retryable", "run_ended",
    "bad_event", "counts_once",
]  # fmt: skip
# By status: the code of an error that has none of its own, and what the API's description says.
STATUSES: dict[int, tuple[Code, str]] = {
    400: ("refused", "The app refuses this."),
    401: ("unauthorized", "The token is missing or wrong."),
    403: ("forbidden", "The role, Host or Origin is not allowed."),
    404: ("not_found", "There is no such thing, or it is someone else's."),
    409: ("conflict", "It is no longer open."),
    413: ("too_large", "The body is too large."),
    422: ("bad_request", "The request has the wrong shape."),
    429: ("rate_limited", "Too many requests."),
    503: ("store_unavailable", "The store is out of reach."),
}


class Problem(TypedDict):
    error: str
    code: Code
    detail: NotRequired[str]


class Refused(CallboardError):
    """An error with an HTTP status. `detail` is the part that no translation can replace."""

    def __init__(
        self,
        status: int,
        message: object,
        code: Code | None = None,
        detail: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(scrub(str(message)))
        self.status, self.detail, self.headers = status, scrub(detail), headers
        self.code = code or STATUSES.get(status, STATUSES[422])[0]

    def problem(self) -> Problem:
        found = Problem(error=str(self), code=self.code)
        if self.detail:
            found["detail"] = self.detail
        return found

    def for_openai(self) -> dict[str, Any]:
        codes = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
        is_model = self.status == 404 and str(self).startswith("The model ")
        code = "model_not_found" if is_model else codes.get(self.status)
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": None, "code": code}}


def as_refusal(error: CallboardError) -> Refused:
    if isinstance(error, StoreError):
        log.error("%s", error)
        return Refused(503, "The store is out of reach. The server's log says why.")
    return error if isinstance(error, Refused) else Refused(400, error)


@contextlib.contextmanager
def coded(code: Code, conflict: Code = "conflict") -> Iterator[None]:
    """Names a refusal of what the caller sent. A store's failure is not their doing, and stays as it is."""
    try:
        yield
    except (StoreError, Refused):
        raise
    except (Conflict, NotYours) as error:
        raise Refused(409, error, conflict) from None
    except CallboardError as error:
        raise Refused(400, error, code, str(error)) from None
