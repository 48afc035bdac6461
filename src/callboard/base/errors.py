"""Every error that Callboard raises on purpose, and the signals by which a run unwinds without failing."""

from collections.abc import Iterable
from typing import Any


class CallboardError(Exception):
    """A mistake that the caller can mend. The message names the cause and the fix."""


class StoreError(CallboardError):
    """The store cannot be opened, read or written."""


class StoreBusy(StoreError):
    """The store is locked or out of reach, which is likely to pass."""


class LeaseLost(StoreError):
    """Another process took the session over, so this one may no longer write to it."""


class StepError(CallboardError):
    """A step failed with an exception that cannot be rebuilt from the journal."""


class Rejected(CallboardError):
    """A person refused a call that needs approval."""


class Blocked(CallboardError):
    """A guardrail or a rule refused a call. A function that raises it says that it did nothing."""


class NotYours(CallboardError):
    """A session belongs to the user who began it."""

    @classmethod
    def session(cls, name: str, user: str | None) -> "NotYours":
        fix = "Give the user= who began it" if user is None else "Give each user sessions of their own"
        whose = "a named user" if user is None else f"someone other than {user!r}"
        return cls(f"The session {name!r} belongs to {whose}. {fix}, or leave the session out for a new one.")


class Conflict(CallboardError):
    """What the caller refers to has been overtaken, or was used for something else."""


class RunFault(CallboardError):
    """A failure that no model can mend, so it passes through agents and fails the run."""


class Unrecorded(RunFault):
    """A function has finished, but its result or its state cannot be kept. Nothing may make up for it."""


class Unwind(BaseException):
    """Leaves every open step as it is, for a later replay to go on from. `except Exception` lets it by."""


class Parked(Unwind):
    """Nothing more can happen until one of these requests is answered, or this time comes."""

    def __init__(self, requests: Iterable[str] = (), wake_at: float | None = None) -> None:
        self.requests = frozenset(requests)
        self.wake_at = wake_at

    @classmethod
    def together(cls, waits: Iterable["Parked"]) -> "Parked":
        waits = list(waits)
        return cls(
            frozenset().union(*[wait.requests for wait in waits]),
            min([wait.wake_at for wait in waits if wait.wake_at is not None], default=None),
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


class Restart(Unwind):
    """An answer has changed how the journal is to be read, so the replay begins again."""
