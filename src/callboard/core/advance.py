"""The unit of work: advance one run until it ends or waits. Drivers decide when and where."""

import asyncio
import dataclasses
from typing import Any

from callboard.core.execution import Execution
from callboard.core.inherited import Inherited
from callboard.core.node import Node, perform
from callboard.core.records import Status
from callboard.core.signals import Interrupted, Parked, Stopped
from callboard.core.step import Scope
from callboard.core.values import canonical


async def advance(execution: Execution, root: Node | None) -> None:
    """First runs and resumed runs alike call the root, and the journal answers for what is done.

    A run that is being cancelled needs no root.
    """
    try:
        await _advance(execution, root)
    finally:
        execution.outbox.close()


async def _advance(execution: Execution, root: Node | None) -> None:
    run = execution.run
    if run.status in ("failed", "stopped"):
        run.resumed_at = run.seq
        execution.set_void(False)
    run.status, run.output, run.reason, run.due_at = "running", None, None, 0.0
    while root is not None and not run.cancelling:
        # A task of its own, so that cancelling the run can never cut the commit of its ending short.
        execution.work = work = asyncio.create_task(_call_root(execution, root))
        try:
            status, output, reason = await work
        except Parked as parked:
            if await _park(execution, parked):
                return
        except Stopped as stop:
            output = stop.output if execution.partial_output is None else execution.partial_output
            return await _end(execution, "stopped", canonical(output), stop.reason)
        except (asyncio.CancelledError, Interrupted):
            if not run.cancelling:
                raise
        else:
            return await _end(execution, status, output, reason)
    await _end(execution, "cancelled", execution.partial_output, "The run was cancelled.")


async def _call_root(execution: Execution, root: Node) -> tuple[Status, Any, str | None]:
    run = execution.run
    first, *entries = await execution.store.entries(run.id, "")
    inherited = Inherited(execution.services.model, (execution.meter,))
    # The recorded name is used, so that renaming the root does not start a waiting run afresh.
    step = Scope(execution, "", entries, inherited).step(run.root, root.kind)
    if execution.resumed_at and step.outcome is not None and step.outcome.kind == "failed":
        execution.fault_path = step.outcome.data["error"]["origin"]
    try:
        await perform(root, step, root.bind((first.data["input"],), {}))
    except Exception as error:
        failure = step.outcome and step.outcome.data.get("error")
        return "failed", execution.partial_output, failure["text"] if failure else str(error)
    assert step.outcome is not None
    return "done", step.outcome.data["output"], step.outcome.data.get("incident")


async def _park(execution: Execution, parked: Parked) -> bool:
    times = [time for time in (parked.wake_at, await execution.outbox.flush()) if time is not None]
    waiting = dataclasses.replace(execution.summary(), status="waiting", due_at=min(times, default=None))
    while not execution.can_wake(parked) and not execution.run.cancelling:
        waiting.inbox = execution.run.inbox
        if await execution.journal.rest(waiting, parked.requests):
            return True
        await execution.check_inbox()
    return False


async def _end(execution: Execution, status: Status, output: Any, reason: str | None) -> None:
    run = execution.run
    execution.outbox.close()
    run.notices = {}
    # Later runs of the session learn from this entry why some calls of this one have no result.
    spoke = any(entry.run_id == run.id for entry in execution.conversation)
    data = {"status": status, "reason": reason}
    execution.write("", "", "ended", data, spoke and reason is not None)
    ended = dataclasses.replace(execution.summary(), status=status, output=output, reason=reason, due_at=None)
    await execution.journal.rest(ended, frozenset())
