"""A run, its forks and theirs: how they are linked, and what a new fork could do a second time."""

import graphlib
from collections import Counter
from typing import Any

from callboard.core.execution import Services
from callboard.core.function import Orchestration
from callboard.core.node import Node
from callboard.forking.prefix import Prefix, prefix_of
from callboard.journal.effects import effects_of, is_inherited
from callboard.journal.entries import node_name
from callboard.journal.records import EffectRecord, Run
from callboard.journal.store import Store
from callboard.journal.views import find_run
from callboard.outline.parts import MANY, Outline, call_counts, outline_of, walk_all
from callboard.policies.effects.changed_code import Steps
from callboard.policies.effects.identity import function_of, mentions_key, seems_to_act
from callboard.policies.effects.ledger import session_effects, stands
from callboard.policies.effects.relatives import family_of
from callboard.tools.tool import ToolSource

Repeat = dict[str, Any]


async def _members(store: Store, run: Run) -> list[Run]:
    """Its family, without the copies that hold only a conversation."""
    firsts = [(other, await store.entries(other.id, "", limit=1)) for other in await family_of(store, run)]
    return [other for other, [first] in firsts if "copy_of" not in first.data]


async def forks_of(store: Store, run: Run) -> list[dict[str, str]]:
    """Those made from this run itself, oldest first, each with its `run_id` and the `path` of its step."""
    found = []
    for other in await _members(store, run):
        if other.forked_from[-1:] == [run.id]:
            origin = (await store.entries(other.id, "", limit=1))[0].data["forked_from"]
            found.append({"run_id": other.id, "path": origin["path"]})
    return found


async def repeats(services: Services, root: Node, run: Run, path: str, edit: dict[str, Any]) -> list[Repeat]:
    """What the family has done, or may still do, and the fork does not take as done.

    Each has `path`, `name` and `input`; and `run_id` and `status`, unless the run itself has made the call.
    """
    store = services.store
    prefix = await prefix_of(store, root, run, path, edit)
    members = [run, *(other for other in await _members(store, run) if other.id != run.id)]
    ids, found = {member.id for member in members}, []
    # A replaced step is not taken, and neither is anything inside it.
    replaced = f"{path}/" if "output" in edit else None
    for member in members:
        for record in await effects_of(store, member, also=lambda r: _reads_key(services, r)):
            has_ended = record.run_id != member.id or (member is run and record.path in prefix.ended)
            is_kept = record.path in prefix.finished or (has_ended and prefix.keeps(record))
            is_copy = is_inherited(record, member) and member.forked_from[-1] in ids
            is_skipped = replaced is not None and record.path.startswith(replaced)
            if _counts(record) and not (is_kept or is_copy or is_skipped):
                found.append(_repeat(record, None if member is run and record.tries else member.id))
    found += await _beside(services, members, run)
    unfinished = [m for m in members if m.status not in ("done", "cancelled") and not m.cancelling]
    possible = _possible(services, root, prefix) if unfinished else []
    for member in unfinished:
        listed = {one["name"] for one in found if one.get("run_id", run.id) == member.id}
        found += [
            {"path": "", "name": name, "input": None, "run_id": member.id, "status": "possible"}
            for name in possible
            if name not in listed
        ]
    return found


def _reads_key(services: Services, record: EffectRecord) -> bool:
    """Format 1 did not record that a call had read its idempotency key."""
    node = function_of(record, services.functions) if record.tries else None
    return node is not None and mentions_key(node)


def _counts(record: EffectRecord) -> bool:
    return stands(record) and "~undo" not in record.path


def _repeat(record: EffectRecord, run_id: str | None) -> Repeat:
    repeat = {"path": record.path, "name": record.tool, "input": record.arguments}
    return repeat if run_id is None else repeat | {"run_id": run_id, "status": record.status}


async def _beside(services: Services, members: list[Run], run: Run) -> list[Repeat]:
    """Guarded calls of other runs in their sessions, which the fork will know nothing of."""
    ids, found = {member.id for member in members}, []
    for session in dict.fromkeys(member.session for member in members):
        for record in reversed(await session_effects(services, run.app, session)):
            if record.guarded and _counts(record) and record.run_id not in ids:
                other = await find_run(services.store, record.run_id)
                is_unknown = other.created_at >= run.created_at or record.status == "waiting"
                if is_unknown and not (other.forked_from or other.parent in ids):
                    found.append(_repeat(record, other.id))
    return found


def _possible(services: Services, root: Node, prefix: Prefix) -> list[str]:
    """An unfinished run may yet call any function that acts, unless the code has no further call of it."""
    most = Counter[str]()
    _count_calls(root, 1, most, ())
    made = Counter(map(node_name, prefix.finished))
    acting: list[Node] = [function for function in services.functions() if seems_to_act(function)]
    # These stand for the functions inside them, which only running them would show.
    for node, _ in walk_all(root):
        if call_counts(node) is None if isinstance(node, Orchestration) else isinstance(node, ToolSource):
            acting.append(node)
    return list(dict.fromkeys(node.name for node in acting if most.get(node.name, MANY) > made[node.name]))


def _count_calls(node: Node, times: int, most: Counter[str], above: tuple[Node, ...]) -> None:
    most[node.name] += MANY if node in above else times
    if node not in above:
        outline = outline_of(node)
        counts = call_counts(node) if isinstance(node, Orchestration) else None
        each = 1 if Steps in node.policies and not _has_loop(outline) else MANY
        for part in outline.parts.values():
            within = counts[part.name] if counts else each
            _count_calls(part, min(MANY, times * within), most, (*above, node))


def _has_loop(outline: Outline) -> bool:
    order = graphlib.TopologicalSorter[str]()
    for source, target, _ in outline.arrows:
        order.add(target, source)
    try:
        order.prepare()
    except graphlib.CycleError:
        return True
    return False
