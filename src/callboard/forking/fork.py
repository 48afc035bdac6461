"""Storing a fork: its journal, and the conversation, state, files and effects that it begins with."""

import asyncio
import dataclasses
import functools
import json
import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from callboard.agents.toolset import SPEAKER
from callboard.base.errors import CallboardError, Conflict
from callboard.base.fields import sendable
from callboard.base.values import digest, dumps, jsonable
from callboard.core.execution import Services
from callboard.core.node import Node
from callboard.core.state import FORKED, RESERVED, VERSION, StateConflict, Writes, merged
from callboard.drivers.base import POLL_SECONDS, is_dead, new_owner
from callboard.forking.prefix import Prefix, prefix_of, with_data, without
from callboard.journal.effects import effects_of
from callboard.journal.entries import Entry
from callboard.journal.records import Changes, EffectRecord, Facts, Lease, Run, trunk_of
from callboard.journal.store import Store
from callboard.journal.views import find_run, seen_by
from callboard.policies.effects.ledger import place_of, session_effects
from callboard.policies.effects.relatives import undone_since
from callboard.policies.guardrails import screen_unstored
from callboard.policies.unstored import screen_answer
from callboard.stores.paging import each_run

_SESSION_PREFIX = "fork_"
_LEASE_SECONDS = 300.0
_ARTIFACT_ID = re.compile("art_[a-s]{20}")


def is_fork(run: Run) -> bool:
    return run.session.startswith(_SESSION_PREFIX)


async def fork(
    services: Services,
    root: Node,
    run: Run,
    path: str,
    edit: dict[str, Any],
    *,
    by: str | None = None,
    key: str | None = None,
    is_branch: bool = False,
) -> Run:
    """Store the fork, due and with nothing done yet. Repeating a `key` gives the fork that it first made.

    A branch is its user's own: it stays on the trunk of its original's session, and so shares its effects.
    """
    if key is not None and not (isinstance(key, str) and key):
        raise CallboardError(f"The key must be text that is not empty, not {key!r}.")
    store, now = services.store, services.clock()
    edit = await _unstored(services, run, path, jsonable(sendable(edit, "The edit"), "The edit"))
    prefix = await prefix_of(store, root, run, path, edit, by=by, now=now)
    told = {"run_id": run.id, "path": path, "edit": edit, "by": by}
    record = told | {"at": now, "seq": prefix.entries[-1].seq}
    make = functools.partial(_store, services, run=run, record=record, prefix=prefix)
    name = secrets.token_hex(16) if key is None else key if by is None else dumps([by, key])
    made = await _once(store, run, name, is_branch, make)
    if key is not None and not is_branch:
        [first] = await store.entries(made.id, "", limit=1)
        if any(first.data["forks"][-1][part] != told[part] for part in told):
            raise Conflict(
                f"The key {key!r} was already used for another step or edit, in the fork {made.id}. "
                "Give each fork a key of its own."
            )
    return made


async def _unstored(services: Services, run: Run, path: str, edit: dict[str, Any]) -> dict[str, Any]:
    """An input or an answer is screened as it would have been in the original."""
    store, guardrails = services.store, services.before_storing
    if "input" in edit and path == run.root:
        return edit | {"input": (await screen_unstored(guardrails, edit["input"]))[0]}
    if "answer" in edit and guardrails:
        asked = [e.data["id"] for e in await store.entries(run.id) if (e.path, e.kind) == (path, "request")]
        if asked and (found := await store.request(asked[-1])):
            return edit | {"answer": await screen_answer(guardrails, found[0], edit["answer"])}
    return edit


async def branch_before(services: Services, root: Node, kept: Run, dropped: Run, key: str) -> str:
    """Give a new branch, whose session is as it was after one run and before the next."""
    store, prefix = services.store, await prefix_of(services.store, root, dropped, dropped.root, {})

    async def make(lease: Lease) -> Run:
        conversation = await store.conversation(kept.app, kept.session)
        seen = conversation if dropped.history is None else seen_by(dropped, conversation)
        earlier = [entry for entry in seen if entry.run_id != dropped.id]
        state = await _state_at(store, dropped, prefix, earlier)
        last = (await _copy_history(store, lease, earlier, [], also=kept.id))[-1]
        last.learn(branched=True)
        await store.commit(lease, last, Changes(state=state))
        return last

    return (await _once(store, kept, key, True, make)).session


async def _once(
    store: Store, run: Run, name: str, is_branch: bool, make: Callable[[Lease], Awaitable[Run]]
) -> Run:
    """The key names the session, whose lease then decides between those who send it at once."""
    begins, length = (f"{trunk_of(run.session)}~", 16) if is_branch else (_SESSION_PREFIX, 14)
    tries = 0
    with new_owner() as owner:
        while True:
            session = begins + digest(run.id, name, tries, length=length)
            lease = await store.acquire(run.app, session, owner, _LEASE_SECONDS, is_dead)
            try:
                found = [other async for other in each_run(store, run.app, session=session)]
                for other in found:
                    if other.facts.keys() & {"forked_at", "branched"}:
                        return other
                if lease is not None and not found:
                    made = await make(lease)
                    if await store.run(run.id) is None:  # deleted meanwhile, so no copy may stay
                        await store.delete_session(run.app, session)
                    return await find_run(store, made.id)
            finally:
                if lease is not None:
                    await store.release(lease)
            if lease is None:
                await asyncio.sleep(POLL_SECONDS)
            else:
                tries += 1  # a crash left that one half made


async def _store(services: Services, lease: Lease, run: Run, record: dict[str, Any], prefix: Prefix) -> Run:
    store, (first, *rest) = services.store, prefix.entries
    inherited = await _inherited(store, run, prefix)
    is_shared = trunk_of(lease.session) == trunk_of(run.session)
    known = [] if is_shared else await session_effects(services, run.app, run.session)
    seen = seen_by(run, await store.conversation(run.app, run.session))
    earlier = [entry for entry in seen if entry.run_id != run.id]
    await _copy_history(store, lease, earlier, known)
    forked = _blank(run, lease.session, services.clock())
    forked.history, forked.budget = run.history, run.budget
    forked.status, forked.due_at = "running", 0.0
    forked.facts = _facts(run, prefix)
    source = await _source(store, run, prefix.cut)
    state = await _state_at(store, source, prefix, [*earlier, *prefix.entries])
    files = [artifact.id for artifact in await store.artifacts(source.id, prefix.next)]
    files += _ARTIFACT_ID.findall(dumps([entry.data for entry in rest if entry.seq > prefix.cut]))
    forks = [*(fork for fork in first.data.get("forks", ()) if fork["seq"] <= prefix.cut), record]
    entries = [with_data(first, forked_from={"run_id": run.id, "path": record["path"]}, forks=forks), *rest]
    effects = [one for one in known if place_of(one) in inherited]
    await _copy(store, lease, run, forked, entries, files, effects, state)
    return forked


async def _state_at(store: Store, run: Run, prefix: Prefix, said: list[Entry]) -> Writes:
    """The session's state as it stood, found by taking later writes back. Format 1 kept no such history."""
    state: Writes = dict(await store.state(run.app, run.session))
    # Read second, so that it covers every write that the state shows.
    latest = int(state.get(VERSION) or 0)
    writes = [write for write in await store.overwrites(run.app, run.session) if write.version <= latest]
    seen = [version for seq, version in run.facts.get("state_seen", []) if seq <= prefix.cut]
    own = [write.version for write in writes if write.run_id == run.id and write.seq < prefix.cut]
    then, in_flight, kept = max([0, *seen, *own]), prefix.in_flight, []
    for write in writes:
        if write.version > then:
            after, (length, rest) = state.get(write.key), json.loads(write.patch)
            state[write.key] = (after or "")[:length] + rest or None
            if write.run_id == run.id and write.path in in_flight:
                kept.append((write.key, state[write.key], after))
    for key, before, after in reversed(kept):
        try:
            state[key] = merged(key, before, after, state[key])
        except StateConflict:
            state[key] = after
    state = {key: text for key, text in state.items() if key in FORKED or not key.startswith(RESERVED)}
    for entry in said:
        if entry.position is not None and entry.kind == "finished" and "to" in entry.data:
            state[SPEAKER] = dumps(entry.data["to"])
    return {key: text for key, text in state.items() if text}


async def _inherited(store: Store, run: Run, prefix: Prefix) -> set[tuple[str, str, int]]:
    """The effects that the fork takes as made, each by its run, path and attempt."""
    kept = [record for record in await effects_of(store, run) if prefix.keeps(record)]
    undone_before = {tuple(entry.data["undoes"]) for entry in prefix.entries if "undoes" in entry.data}
    undone_above = {(record.path, record.attempt) for record in await undone_since(store, run)}
    for record in kept:
        place = record.path, record.attempt
        if place in undone_above or (record.status == "undone" and place not in undone_before):
            raise CallboardError(
                f"The fork would go on as if {record.call} were done, but it has been undone. "
                f"Fork at {record.path}, or earlier."
            )
    return set(map(place_of, kept))


def _facts(run: Run, prefix: Prefix) -> Facts:
    facts = run.facts.copy()
    facts.pop("state_seen", None)
    if "displaced" in facts:
        facts["displaced"] = {path: how for path, how in facts["displaced"].items() if how[0] <= prefix.cut}
    if "undone" in facts:
        facts["undone"] = {path: seq for path, seq in facts["undone"].items() if seq <= prefix.cut}
    facts["forked_at"] = prefix.entries[-1].seq
    return facts


async def _source(store: Store, run: Run, cut: int) -> Run:
    """The run that really took the step after this entry, and so knows how things then stood."""
    while cut < run.facts.get("forked_at", 0) and (origin := await store.run(run.forked_from[-1])):
        run = origin
    return run


async def _copy_history(
    store: Store, lease: Lease, conversation: list[Entry], known: list[EffectRecord], also: str | None = None
) -> list[Run]:
    """Each earlier run of the session becomes one that holds only its part of the conversation."""
    by_run: dict[str, list[Entry]] = {}
    for entry in conversation:
        by_run.setdefault(entry.run_id, []).append(entry)
    copies = []
    for run_id, entries in (by_run or ({also: []} if also else {})).items():
        run, first = await store.run(run_id), await store.entries(run_id, "", limit=1)
        if run is not None and first:
            copy = _blank(run, lease.session, run.created_at)
            copy.status, copy.due_at = "done", None
            copy.output = run.output if run.status == "done" and run.state is None else None
            files = [artifact.id for artifact in await store.artifacts(run_id)]
            effects = [record for record in known if record.run_id == run_id and record.tries]
            entries = [with_data(first[0], copy_of=run_id), *entries]
            await _copy(store, lease, run, copy, entries, files, effects, {})
            copies.append(copy)
    return copies


def _blank(run: Run, session: str, now: float) -> Run:
    run_id = f"run_{secrets.token_hex(7)}"
    return Run(run_id, run.app, session, run.root, now, now, run.user, forked_from=[*run.forked_from, run.id])


async def _copy(
    store: Store,
    lease: Lease,
    original: Run,
    run: Run,
    entries: list[Entry],
    files: list[str],
    effects: list[EffectRecord],
    state: dict[str, str | None],
) -> None:
    # Usage stays with the run that paid for it, and so do business keys.
    first, *rest = (dataclasses.replace(e, run_id=run.id, data=without(e.data, {"usage"})) for e in entries)
    known = [(dataclasses.replace(record, run_id=run.id, claims=[]), True) for record in reversed(effects)]
    # Until its entries are in, it must not be due: after a crash it would start afresh, and repeat effects.
    await store.create(dataclasses.replace(run, status="cancelled", due_at=None, facts={}), first)
    for artifact_id in dict.fromkeys(files):
        if found := await store.artifact(original.app, original.session, artifact_id):
            await store.put_artifact(run, *found)
    run.seq = max(entry.seq for entry in entries)
    await store.commit(lease, run, Changes(rest, state, effects=known))
