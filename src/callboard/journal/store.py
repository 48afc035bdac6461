"""What the runtime needs from a database, in two parts. Each method but `prune` is one transaction."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from callboard.journal.entries import Entry
from callboard.journal.records import Answer, Artifact, Changes, EffectRecord, Lease, Overwrite, Request, Run


class Journals(Protocol):
    """What runs need: their entries, leases, requests and files."""

    @abstractmethod
    async def create(self, run: Run, first: Entry, key: str | None = None, named: bool = False) -> str:
        """Add a run and return its id; or the id of the app's run that already has this key.

        In a session that a caller has `named`, it raises `NotYours` unless the runs so far are that user's.
        """

    @abstractmethod
    async def keyed(self, app: str, key: str) -> str | None:
        """The id of the run that a key started or continued."""

    @abstractmethod
    async def run(self, run_id: str) -> Run | None: ...

    @abstractmethod
    async def due(self, app: str, now: float) -> dict[str, list[str]]:
        """The ids of runs that need a driver, by session, oldest first."""

    @abstractmethod
    async def acquire(
        self, app: str, session: str, owner: str, seconds: float, is_dead: Callable[[str], bool]
    ) -> Lease | None:
        """Take a session's lease if it is free or expired, or its owner is dead.

        No epoch is given out twice, not even after the session was deleted.
        """

    @abstractmethod
    async def renew(self, lease: Lease, seconds: float) -> None:
        """Raises `LeaseLost` if the lease has passed on."""

    @abstractmethod
    async def release(self, lease: Lease) -> None: ...

    @abstractmethod
    async def commit(self, lease: Lease, run: Run, changes: Changes) -> bool:
        """Write `changes` and the run's summary, or raise `LeaseLost`.

        A run may not go to `waiting` if the stored inbox counter has passed `run.inbox`: then nothing is
        written, and the result is False. A request that is opened again replaces the stored one, unless
        that has been answered. Repeating the latest commit does no harm: once it has given up the lease,
        that raises `LeaseLost`.
        """

    @abstractmethod
    async def entries(
        self, run_id: str, scope: str | None = None, *, after: int = 0, limit: int | None = None
    ) -> list[Entry]:
        """A run's journal in order, past the seq `after`: all scopes, or the steps taken directly in one."""

    @abstractmethod
    async def conversation(self, app: str, session: str, after: int = 0) -> list[Entry]:
        """The session's entries whose position is past `after`, in that order."""

    @abstractmethod
    async def state(self, app: str, session: str) -> dict[str, str]:
        """The session's state, each value as JSON text."""

    @abstractmethod
    async def request(self, request_id: str) -> tuple[Request, str] | None:
        """A request and its status: "open", "answered", "taken" or "withdrawn"."""

    @abstractmethod
    async def open_requests(self, run_id: str) -> list[Request]:
        """A run's open requests of every kind, oldest first."""

    @abstractmethod
    async def answer(self, request_id: str, answer: Answer, key: str | None = None) -> bool:
        """Answer a request if it is still open, count it in its run's inbox, and make the run due."""

    @abstractmethod
    async def answers(self, run_id: str) -> dict[str, Answer]:
        """Answers that the run has not taken yet, by request id."""

    @abstractmethod
    async def post(self, run_id: str, body: dict[str, Any], key: str | None = None) -> bool:
        """Send something to a run and count it in its inbox, unless the run is done or cancelled.

        A body that is `for` a request is taken only while that is open, and makes the run due.
        """

    @abstractmethod
    async def arrivals(self, run_id: str) -> tuple[int, bool]:
        """A run's inbox counter, and whether it is being cancelled. Zero and False if it is gone."""

    @abstractmethod
    async def inbox_counts(self, run_ids: Sequence[str]) -> dict[str, int]: ...

    @abstractmethod
    async def mail(self, run_id: str) -> list[dict[str, Any]]:
        """All that was posted to a run, in order."""

    @abstractmethod
    async def cancel(self, run_id: str, order: dict[str, Any] | None = None) -> None:
        """Mark an open run as cancelling, post `order`, withdraw its requests, and make it due.

        A failed case is still open. An order to `undo` reaches any run that has failed or was cancelled.
        """

    @abstractmethod
    async def function_entries(self, run: Run, with_nodes: bool = False) -> list[Entry]:
        """Those of the steps of type "tool", and perhaps "node", in order."""

    @abstractmethod
    async def effects(
        self,
        app: str,
        *,
        session: str | None = None,
        run_id: str | None = None,
        identities: Sequence[str] = (),
        statuses: Sequence[str] = (),
        guarded_after: int | None = None,
        limit: int | None = None,
    ) -> list[EffectRecord]:
        """The index of effects, last written first. A run from format 1 is one record with no identity."""

    @abstractmethod
    async def put_effects(self, records: Sequence[EffectRecord], *, indexes: str | None = None) -> None:
        """Write them without a lease, but for those of which more is known already.

        With `indexes`, they take the place of the one record of that run from format 1.
        """

    @abstractmethod
    async def claim(self, app: str, record: EffectRecord) -> list[str]:
        """Take the record's claims in place of its unused ones; or else give those that others hold.

        A claim lasts while its run may still make the call, and for good once the call has started. Writing
        the record frees it if the call was declined, unmade or undone.
        """

    @abstractmethod
    async def put_artifact(self, run: Run, artifact: Artifact, content: bytes) -> None:
        """Keep a file with a run, unless it has one with that id. The run may be created just afterwards."""

    @abstractmethod
    async def artifacts(self, run_id: str, before: Entry | None = None) -> list[Artifact]:
        """Oldest first: all, or those that were there before one of its entries."""

    @abstractmethod
    async def artifact(self, app: str, session: str, artifact_id: str) -> tuple[Artifact, bytes] | None:
        """A file of any run of the session."""


@dataclass(frozen=True, slots=True)
class Removed:
    """How much a deletion took."""

    sessions: int = 0
    runs: int = 0
    memories: int = 0


class Listings(Protocol):
    """Finding runs and requests, and deleting them."""

    @abstractmethod
    async def runs(
        self,
        *,
        app: str | None = None,
        session: str | None = None,
        status: str | None = None,
        user: str | None = None,
        before: str | None = None,
        limit: int,
    ) -> list[Run]:
        """Newest first. `before` is the id of the last run of the previous page."""

    @abstractmethod
    async def cases(
        self,
        app: str | None,
        *,
        state: str | None = None,
        entered_before: float | None = None,
        after: str | None = None,
        limit: int,
    ) -> list[Run]:
        """Runs that have a state, longest in it first. `after` is the id of the previous page's last run."""

    @abstractmethod
    async def case_counts(self, app: str) -> dict[str, int]:
        """How many runs are in each state. A cancelled one is in none."""

    @abstractmethod
    async def open_cases(self, app: str | None) -> list[tuple[str, str, str, float, str]]:
        """Each one's id, app, state and time of entering it, and as JSON its [deadline, waits]."""

    @abstractmethod
    async def children(self, run_id: str) -> list[Run]:
        """The runs whose parent this one is, oldest first."""

    @abstractmethod
    async def family(self, run_id: str) -> list[Run]:
        """The runs that descend from this one as copies, oldest first."""

    @abstractmethod
    async def is_claimed(self, app: str, key: str) -> bool:
        """Whether a call with this business key has been made, or may have."""

    @abstractmethod
    async def claimed_tools(self, app: str) -> list[str]:
        """The names under which business keys are held."""

    @abstractmethod
    async def overwrites(self, app: str, session: str) -> list[Overwrite]:
        """Newest first."""

    @abstractmethod
    async def inbox(
        self,
        *,
        app: str | None = None,
        session: str | None = None,
        run_id: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Request]:
        """Open requests for people, so none of kind "event", oldest first. `after` is a request's id."""

    @abstractmethod
    async def delete_session(self, app: str, session: str) -> Removed:
        """Delete its runs with all that hangs on them, its state, its shelf and its lease."""

    @abstractmethod
    async def delete_user(self, app: str, user: str) -> Removed:
        """Delete the user's shelf, and each session that has a run of theirs."""

    @abstractmethod
    async def prune(self, before: float, *, app: str | None = None, dry_run: bool = False) -> Removed:
        """Delete each session whose runs all ended before a time, unless it is leased.

        In other sessions that are not leased, delete such runs if they added nothing to the conversation.
        A case that failed or stopped has not ended, and a child stays as long as its parent does.
        """

    @abstractmethod
    async def compact(self) -> None:
        """Free the space of deleted rows and, where the database can, leave no trace of them on disk."""


class Store(Journals, Listings):
    """Usable from any thread and loop. Its failures are `StoreError`."""

    @abstractmethod
    async def close(self) -> None:
        """Let go of connections. A later call opens them again."""
