"""Errors as the API gives them: a sentence for developers, and a stable code for clients to translate."""

from callboard.base.errors import CallboardError, StoreError
from callboard.web.shapes import Code, Problem

_BY_STATUS: dict[int, Code] = {
    400: "refused",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    409: "conflict",
    413: "too_large",
    429: "rate_limited",
    503: "store_unavailable",
}


class Coded(CallboardError):
    """An error that says more than its status does. `detail` is the part that no translation can replace."""

    def __init__(self, status: int, code: Code, message: object, detail: str | None = None) -> None:
        super().__init__(str(message))
        self.status, self.code, self.detail = status, code, detail

    @classmethod
    def instead_of(cls, error: CallboardError, code: Code) -> CallboardError:
        """For a refusal of what the caller sent. A store's failure is not their doing, and stays as it is."""
        return error if isinstance(error, StoreError) else cls(400, code, error, str(error))


def problem(status: int, message: str, code: Code | None = None, detail: str | None = None) -> Problem:
    found = Problem(error=message, code=code or _BY_STATUS.get(status, "bad_request"))
    if detail:
        found["detail"] = detail
    return found
