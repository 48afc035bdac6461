"""What a caller gets back from a run."""

from dataclasses import dataclass, field
from typing import Any

from callboard.core.budget import LOANS
from callboard.core.errors import CallboardError
from callboard.core.records import Request, Run, Status
from callboard.core.store import Store
from callboard.core.usage import Usage


@dataclass(frozen=True, slots=True)
class Result:
    """Where a run stands. A run's failure is a result too, never an exception."""

    run_id: str
    session: str
    status: Status
    output: Any = None  # the answer, the partial answer, or the question put to the user
    reason: str | None = None  # why it stopped, failed or was cancelled
    requests: list[Request] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    state: str | None = None  # a procedure's current state


@dataclass(frozen=True, slots=True)
class RunEvent:
    """Something that just happened in a streamed run. Only the last event has a `result`."""

    kind: str
    path: str
    seq: int  # of the journal entry; text carries the number of the entry before it
    data: dict[str, Any]
    run_id: str
    result: Result | None = None


async def find_run(store: Store, run_id: str) -> Run:
    run = await store.run(run_id)
    if run is None:
        raise CallboardError(f"There is no run {run_id!r} in this store. `callboard runs` lists them.")
    return run


async def result_of(store: Store, run: Run) -> Result:
    requests = await store.inbox(run_id=run.id) if run.status in ("waiting", "running") else []
    for child_id in run.meters.get(LOANS, ()) if run.status in ("waiting", "running") else ():
        requests += await store.inbox(run_id=child_id)
    output = next((request.title for request in requests if request.for_user), run.output)
    # A cancelled run that was at rest can do nothing more, even while its session is too busy to record that.
    status = "cancelled" if run.cancelling and run.status in ("waiting", "stopped") else run.status
    return Result(run.id, run.session, status, output, run.reason, requests, run.usage, run.state)
