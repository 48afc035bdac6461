"""A call that is equal to an earlier effect of its session: it is held back, answered, or put to a person."""

import asyncio
from typing import Any

from callboard.base.errors import Blocked, Rejected
from callboard.base.values import as_text, clip, digest, readable
from callboard.core.function import Function
from callboard.core.node import Next, Node
from callboard.core.step import Step
from callboard.journal import failures
from callboard.journal.entries import Entry, node_name
from callboard.journal.records import LOANS, EffectRecord, Run, trunk_of
from callboard.journal.views import user_messages
from callboard.policies.approval import Caution, clock_time, was_asked
from callboard.policies.conversation.consent import Confirm, Unconfirmed, was_put_to_user
from callboard.policies.effects.doubts import error_of, settle
from callboard.policies.effects.identity import Free, identity_of, is_guarded, is_same_function, may_act
from callboard.policies.effects.ledger import Ledger, place_of, questions_about
from callboard.policies.effects.making import as_repeat, take_result
from callboard.policies.rules import Vetting

_MOST_AKIN = 20
_PENDING = "An equal call is pending: it waits for a person. Do not repeat it."
_UNDER_WAY = "An equal call is under way, and has no result yet. Do not repeat it."
_INSIST = "Only if it is really wanted a second time, call it again, and a person will be asked."


def twin_key(node: Node, input: Any) -> tuple[str, str] | None:
    """Two calls of one turn that have the same may be one call, so the second waits for the first."""
    if not isinstance(node, Function) or Free in node.policies:
        return None
    return (node.name, identity_of(node, input)) if is_guarded(node) or node._signature.context_name else None


class EqualCalls(Vetting):
    """Calls made by code are deliberate. All that holds them back here is an equal call that is in doubt."""

    def covers(self, node: Node, step: Step) -> bool:
        # A model that calls a node again is retrying whatever lies inside it.
        run = step.execution.run
        may_retry = step.by_model or step.inherited.request or "doubts" in run.facts or is_branch(run)
        if not may_retry or not isinstance(node, Function):
            return False
        return may_act(node) and Free not in node.policies and step.started is None

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        assert isinstance(node, Function)
        ledger = Ledger.of(step)
        record = ledger.track(node, step, input)
        if not step.by_model:
            earlier = await _Check(node, step, record).for_code()
            return await (take_result(node, step, input, earlier) if earlier else next(node, step, input))
        slot = node.name, record.identity
        while (other := ledger.passing.get(slot)) and not _is_same_turn(other[0].path, step.path):
            if not node.repeatable or is_guarded(node):
                raise _not_made(step, _UNDER_WAY)
            await other[1].wait()  # to see whether it reads its idempotency key
        own = ledger.passing[slot] = step, asyncio.Event()
        try:
            earlier = await _Check(node, step, record).for_model()
            return await (take_result(node, step, input, earlier) if earlier else next(node, step, input))
        finally:
            own[1].set()
            if ledger.passing.get(slot) is own:
                del ledger.passing[slot]

    async def vet(self, node: Node, step: Step, input: Any) -> Any:
        assert isinstance(node, Function)
        before = step.memo["effect"].identity if "effect" in step.memo else None
        record = Ledger.of(step).track(node, step, input)
        if step.by_model and record.identity != before:
            step.intent.pop("key", None)
            step.intent.pop("follows", None)
            step.memo.pop("supersedes", None)
            await _Check(node, step, record, is_edit=True).for_model()
        return input


class _Check:
    """Each method gives the record whose result the call is to take, or None if it is to go on; or raises."""

    def __init__(self, node: Function, step: Step, record: EffectRecord, is_edit: bool = False) -> None:
        self._node, self._step, self._record, self._is_edit = node, step, record, is_edit
        self._ledger, self._run = Ledger.of(step), step.execution.run

    async def for_code(self) -> EffectRecord | None:
        equal = await self._ledger.equal_to(self._node, self._record)
        if is_branch(self._run):
            await self._mind_other_branches(equal)
        tried = (r for r in equal if r.tries and (r.run_id == self._run.id or self._step.inherited.request))
        last = next(tried, None)
        if last is None or not (last.status == "in_doubt" or last.is_late or last.unmade):
            return None
        if last.status == "in_doubt" and not self._node.repeatable:
            last = await settle(self._step, last, self._node.output_type)
            if last.status != "done" and not last.may_retry:
                raise error_of(last)
        if last.is_late:
            return self._echo(last, "It had been made already.")
        self._take_key(last)
        return None

    async def _mind_other_branches(self, equal: list[EffectRecord]) -> None:
        """Code that runs again because a message was edited does not mean to repeat itself."""
        for other in equal:
            is_made = other.guarded and other.tries and other.status != "undone" and not other.unmade
            run = await self._step.execution.store.run(other.run_id) if is_made else None
            if run and run.session != self._run.session:
                self._step.memo["caution"] = repeat_caution(other, is_binding=True)
                return

    async def for_model(self) -> EffectRecord | None:
        step, node = self._step, self._node
        step.memo.pop("caution", None)
        equal = await self._settled()
        if self._run.parent or LOANS in self._run.meters or is_branch(self._run):
            self._race(equal)
        made = [r for r in equal if r.status in ("done", "failed", "in_doubt", "running") and not r.unmade]
        newest = next((r for r in equal if r.tries), None)
        if newest is not None and newest.unmade:
            if newest.may_retry and not self._ledger.takes_retry(newest, step):
                raise _not_made(step, _UNDER_WAY)
            self._take_key(newest)
        if not made:
            self._show_rejection(equal)
            if is_guarded(node) and (akin := await self._akin()):
                step.memo["caution"] = repeat_caution(akin, is_binding=True)
            return None
        last = made[0]
        is_guarded_call = is_guarded(node) or last.guarded
        if last.status == "done":
            already = f"An equal call was already made, at {clock_time(last.time)}."
            if not is_guarded_call:  # it may be a read, unless its result is what this call has waited for
                is_awaited = last.is_late or was_asked(step, "unknown_outcome")
                return self._echo(last, f"{already} This is its result.") if is_awaited else None
            is_wanted = self._insists(last) or (Confirm in node.policies and self._has_user_spoken(last))
            if not (is_wanted or await self._has_another_finished(last)):
                return self._echo(last, f"{already} {_INSIST} This is its result.")
        else:
            self._take_key(last)
            if node.repeatable or not is_guarded_call:
                return None
            if not (self._insists(last) or self._has_user_spoken(last)):
                self._echo(last, "")
                failed = f"An equal call has failed, and may have taken effect: {_fate(last)}"
                raise _not_made(step, f"{failed} {_INSIST}")
        step.memo["caution"] = repeat_caution(last, is_binding=True)
        return None

    async def _akin(self) -> EffectRecord | None:
        """One that may well be this call: an approver edited it, or its agent has since lost its tool."""
        node, step, identity = self._node, self._step, self._record.identity
        functions, agent = step.execution.services.functions, node_name(step.scope.path)
        filters = {"statuses": ["done"], "guarded_after": 0, "limit": _MOST_AKIN}
        for other in await self._ledger.find(session=self._run.session, **filters):
            if other.proposed == identity and is_same_function(node, other, functions):
                return other
            is_lost = node_name(other.scope) == agent and other.tool not in step.memo["offered"]()
            if other.identity == identity and is_lost and all(one.name != other.tool for one in functions()):
                return other
        return None

    async def _settled(self) -> list[EffectRecord]:
        """The equal calls, once none is pending and no call of the tool is in doubt."""
        step, node, ledger = self._step, self._node, self._ledger
        while True:
            equal = await ledger.equal_to(node, self._record)
            if node.repeatable and not is_guarded(node):
                return equal
            if not is_guarded(node):
                equal = [r for r in equal if r.guarded or not self._is_beside(r)]
            for other in equal:
                if other.status == "waiting" and not (was_asked(step) or was_put_to_user(step)):
                    raise _not_made(step, _PENDING)
                if await self._is_running(other):
                    raise _not_made(step, _UNDER_WAY)
            if (doubt := None if node.repeatable else await self._doubt(equal)) is None:
                return equal
            store = step.execution.store
            if not was_asked(step, "unknown_outcome") and await questions_about(store, self._run, doubt):
                raise _not_made(
                    step,
                    f"{doubt.call} may or may not have taken effect, and a person has been asked to find "
                    "out. It is pending until then. Do not repeat it.",
                )
            known = await settle(step, doubt, node.output_type)
            if known.unmade and not known.may_retry and any(other is doubt for other in equal):
                step.marks["earlier"] = ""
                raise error_of(known)

    async def _doubt(self, equal: list[EffectRecord]) -> EffectRecord | None:
        found = [r for r in equal if r.status in ("running", "in_doubt")]
        if not found and (is_guarded(self._node) or self._node._signature.context_name):
            open_calls = await self._ledger.find(
                session=self._run.session, statuses=["running", "in_doubt"], guarded_after=0, limit=1000
            )
            functions = self._step.execution.services.functions
            of_tool = (r for r in open_calls if is_same_function(self._node, r, functions))
            found = [r for r in of_tool if not await self._is_running(r)]
        return found[-1] if found else None

    async def _is_running(self, other: EffectRecord) -> bool:
        """Otherwise a call that the store shows as running was caught by a crash."""
        if other.status != "running":
            return False
        if other.run_id == self._run.id:
            return other.path in self._ledger.acting or (await self._ledger.stored(other)).status != "running"
        run = await self._step.execution.store.run(other.run_id)
        return run is not None and run.lease_name != self._run.lease_name

    def _show_rejection(self, equal: list[EffectRecord]) -> None:
        for other in equal:
            error, why = (failures.rebuild(other.error), other.error["text"]) if other.error else (None, "")
            if isinstance(error, Rejected) and not isinstance(error, Unconfirmed):
                text = f"An equal call was rejected at {clock_time(other.time)}: {clip(why, 300)}"
                self._step.memo["caution"] = _caution("rejected", text, other, is_binding=False)
                return

    def _echo(self, last: EffectRecord, words: str) -> EffectRecord:
        marks = self._step.marks
        if self._is_beside(last):
            marks["earlier"] = "The same call is made once in a turn. This is its result."
            if last.reply is not None:
                marks["reply"] = last.reply
        else:
            marks["earlier"], marks["repeats"] = words, list(place_of(last))
        return last

    def _insists(self, last: EffectRecord) -> bool:
        """The model has been told, in an earlier turn. So has an approver who is editing the call."""
        told = (e for e in self._step.caller.entries if e.data.get("repeats") == list(place_of(last)))
        return self._is_edit or not all(map(self._is_beside, told))

    async def _has_another_finished(self, last: EffectRecord) -> bool:
        """Such as one that switches off what this one switches on."""
        if self._is_beside(last):
            return False
        filters = {"statuses": ["done"], "guarded_after": last.number, "limit": 1}
        return bool(await self._ledger.find(session=self._run.session, **filters))

    def _has_user_spoken(self, last: EffectRecord) -> bool:
        if last.run_id != self._run.id:
            return True
        since = [e for e in self._step.execution.conversation if e.run_id == last.run_id and e.seq > last.seq]
        return bool(user_messages(since))

    def _is_beside(self, other: EffectRecord | Entry) -> bool:
        return other.run_id == self._run.id and _is_same_turn(other.path, self._step.path)

    def _take_key(self, earlier: EffectRecord) -> None:
        self._step.intent["key"] = self._record.key = earlier.key
        if not earlier.unmade:
            self._step.intent["follows"], self._step.memo["supersedes"] = True, earlier

    def _race(self, equal: list[EffectRecord]) -> None:
        """Child runs, and branches, work at once, so the store has to choose between their equal calls."""
        if is_guarded(self._node):
            after: list[Any] = [[r.run_id, r.path] for r in equal if r.tries][:1]
            if is_branch(self._run):  # a trunk outlasts the deletion of its sessions, and so would its claim
                after.append(self._step.execution.now() // 60)
            call = trunk_of(self._run.session), self._node.name, self._record.identity
            self._step.memo["race"] = [digest(*call, after, length=32)]


def is_branch(run: Run) -> bool:
    return trunk_of(run.session) != run.session


def _not_made(step: Step, why: str) -> Blocked:
    step.marks["earlier"] = ""
    return as_repeat(step, f"This call was not made. {why}")


def repeat_caution(earlier: EffectRecord, is_binding: bool) -> Caution:
    text = f"This is a repeat: {earlier.call} was called at {clock_time(earlier.time)}, and {_fate(earlier)}"
    if earlier.status == "waiting":
        text = f"This is a repeat if both are approved: {earlier.call} also awaits a person in another run."
    return _caution("repeat", text, earlier, is_binding)


def _caution(name: str, text: str, earlier: EffectRecord, is_binding: bool) -> Caution:
    facts = {key: getattr(earlier, key) for key in ("run_id", "path", "time", "status", "result")}
    payload = {name: facts | {"error": earlier.error and earlier.error["text"]}}
    return Caution(text, payload, list(place_of(earlier)) if is_binding else None)


def _is_same_turn(one: str, other: str) -> bool:
    return one.rpartition("/")[0] == other.rpartition("/")[0]


def _fate(record: EffectRecord) -> str:
    if record.status == "done":
        return f"gave {clip(as_text(readable(record.result)), 300)}."
    if record.status != "failed":
        return "may have taken effect."
    return f"raised {clip(record.error['text'] if record.error else 'an error', 300).rstrip('.')}."
