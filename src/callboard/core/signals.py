"""Ways for a run to unwind without failing. `except Exception` does not catch them."""

from collections.abc import Iterable
from typing import Any


class Unwind(BaseException):
    """Leaves every open step as it is, for a later replay to go on from."""


class Parked(Unwind):
    """Nothing more can happen until one of these requests is answered, or this time comes."""

    def __init__(self, requests: Iterable[str] = (), wake_at: float | None = None) -> None:
        self.requests = frozenset(requests)
        self.wake_at = wake_at

    @classmethod
    def together(cls, waits: Iterable["Parked"]) -> "Parked":
        waits = list(waits)
        return cls(
            (request for wait in waits for request in wait.requests),
            min((wait.wake_at for wait in waits if wait.wake_at is not None), default=None),
        )


class Stopped(Unwind):
    """A limit was reached. `output` is the work so far, and `path` the node whose limit it was."""

    def __init__(self, reason: str, output: Any = None, *, path: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.output = output
        self.path = path


class Interrupted(Unwind):
    """This process must let go of the run: it is closing, or can no longer write."""
