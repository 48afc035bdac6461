"""The unit of work: advance one run until it ends or waits. Drivers decide when and where."""

import asyncio
import dataclasses
from typing import Any

from callboard.base.errors import Interrupted, Parked, Restart, Stopped
from callboard.base.results import revived
from callboard.base.values import canonical, readable
from callboard.core.execution import Execution
from callboard.core.node import Node, perform
from callboard.core.step import Inherited, Scope
from callboard.journal.effects import effects_of, in_words
from callboard.journal.entries import Data, Status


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
        execution.work = work = execution.call_root(lambda: _call_root(execution, root))
        try:
            status, output, reason = await work
        except Parked as parked:
            if await _park(execution, parked):
                return
        except Restart:
            pass
        except Stopped as stop:
            output = stop.output if execution.partial_output is None else execution.partial_output
            return await _end(execution, "stopped", readable(canonical(output)), stop.reason)
        except (asyncio.CancelledError, Interrupted):
            if not run.cancelling:
                raise
        else:
            return await _end(execution, status, output, reason)
    await _cancel(execution)


async def _cancel(execution: Execution) -> None:
    run = execution.run
    orders = [body["cancel"] for body in await execution.store.mail(run.id) if "cancel" in body]
    left = None  # what an undo has to say
    while undos := sum("undo" in order for order in orders):
        if execution.services.lent is None:  # this process does not have the app's code
            raise Interrupted
        execution.closing = False
        await execution.journal.committed()
        top = Scope(execution, "", await execution.store.entries(run.id, ""), Inherited())
        try:
            left = await perform(execution.services.lent.undo, top.step(f"~undo:{undos}", "node"), run.root)
            break
        except Parked as parked:
            if await _park(execution, parked, to_cancel=True):
                return
    by, why = (next((o[key] for o in reversed(orders) if o.get(key)), None) for key in ("by", "reason"))
    reason = f"The run was cancelled{f' by {by}' if by else ''}{f': {why}' if why else '.'}"
    await _end(execution, "cancelled", execution.partial_output, f"{reason}\n{left}" if left else reason, by)


async def _call_root(execution: Execution, root: Node) -> tuple[Status, Any, str | None]:
    run = execution.run
    await execution.journal.committed()
    first, *entries = await execution.store.entries(run.id, "")
    inherited = Inherited(execution.services.model, (execution.meter,))
    # The recorded name is used, so that renaming the root does not start a waiting run afresh.
    step = Scope(execution, "", entries, inherited).step(run.root, root.kind)
    if execution.resumed_at and step.outcome is not None and step.outcome.kind == "failed":
        execution.fault_path = step.outcome.data["error"]["origin"]
    try:
        input = revived(first.data["input"], first.data.get("exact"), root.input_types)
        await perform(root, step, root.bind((input,), {}))
    except Exception as error:
        failure = step.outcome and step.outcome.data.get("error")
        return "failed", execution.partial_output, failure["text"] if failure else str(error)
    assert step.outcome is not None
    return "done", step.outcome.data["output"], step.outcome.data.get("incident")


async def _park(execution: Execution, parked: Parked, to_cancel: bool = False) -> bool:
    times = [at for at in (parked.wake_at, await execution.outbox.flush(parked.requests)) if at is not None]
    waiting = dataclasses.replace(execution.summary(), status="waiting", due_at=min(times, default=None))
    while not execution.can_wake(parked) and execution.run.cancelling == to_cancel:
        waiting.inbox = execution.run.inbox
        if await execution.journal.rest(waiting, unwanted := execution.open_requests - parked.requests):
            execution.open_requests -= unwanted
            return True
        await execution.check_inbox()
    return False


async def _end(
    execution: Execution, status: Status, output: Any, reason: str | None, by: str | None = None
) -> None:
    run = execution.run
    await execution.outbox.flush(frozenset())
    run.notices = {}
    # Later runs of the session learn from this entry why some calls of this one have no result.
    spoke = any(entry.run_id == run.id for entry in execution.conversation)
    ending: Data = {"status": status, "reason": reason}
    if by is not None:
        ending["by"] = by
    if spoke and reason is not None:
        await execution.journal.committed()
        inner = (record for record in await effects_of(execution.store, run) if record.scope != run.root)
        if told := in_words(inner):
            ending["effects"] = told
    execution.write("", "", "ended", ending, spoke and reason is not None)
    ended = dataclasses.replace(execution.summary(), status=status, output=output, reason=reason, due_at=None)
    await execution.journal.rest(ended)
