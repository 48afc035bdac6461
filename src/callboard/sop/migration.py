"""Moving open cases to the definition that the code has now. Nothing does so unless it is asked to."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from callboard.base.errors import CallboardError
from callboard.core.node import Node
from callboard.journal.records import Answer, Run
from callboard.journal.store import Store
from callboard.journal.views import find_run
from callboard.sop import fields, guards
from callboard.sop.cases import CaseAccess, pinned_definition
from callboard.sop.collecting import wanted
from callboard.sop.deciding import assignment
from callboard.sop.faults import suggest
from callboard.sop.procedure import SOP
from callboard.sop.reading import Json
from callboard.sop.snapshot import Snapshot
from callboard.stores.paging import each_run

_OPEN = ("waiting", "running", "stopped", "failed")


@dataclass(frozen=True, slots=True)
class Migration:
    """What became of one case on an older definition, or in a dry run what would."""

    run_id: str
    path: str
    state: str
    to: str
    outcome: Literal["moved", "would move", "blocked"]
    note: str = ""  # why it is blocked, or what the new definition does with it at once


async def migrate_cases(
    access: CaseAccess,
    app: str,
    root: Node,
    run_ids: Sequence[str] | None = None,
    *,
    states: Mapping[str, str] | None = None,
    dry_run: bool = False,
    by: str | None = None,
) -> list[Migration]:
    from callboard.outline.parts import walk

    sops = {node.name: node for node, _ in walk(root) if isinstance(node, SOP)}
    if not sops:
        raise CallboardError(f"{root.name} has no procedure in it, so it has no cases to migrate.")
    known = [state for sop in sops.values() for state in sop._definition["states"]]
    for state in (states or {}).values():
        if state not in known:
            raise CallboardError(f"The new definition has no state {state}. {suggest(state, known)}")
    done = []
    chosen = [run_ids] if isinstance(run_ids, str) else run_ids
    # Listed first, since moving a case changes its status.
    for run_id, path, name in dict.fromkeys([case async for case in _open_cases(access.store, app, chosen)]):
        sop = root if isinstance(root, SOP) and "/" not in path else sops.get(name)
        if sop is not None and (outcome := await _one(access, run_id, path, sop, states or {}, dry_run, by)):
            done.append(outcome)
    return done


async def _open_cases(
    store: Store, app: str, run_ids: Sequence[str] | None
) -> AsyncIterator[tuple[str, str, str]]:
    async def runs() -> AsyncIterator[Run]:
        for run_id in run_ids or ():
            yield await find_run(store, run_id)
        for status in _OPEN if run_ids is None else ():
            async for run in each_run(store, app, status=status):
                yield run

    async for run in runs():
        if run.app != app:
            raise CallboardError(f"Run {run.id} belongs to the app {run.app!r}, and this is {app!r}.")
        for path, saved in run.cases.items():
            yield run.id, path, saved["sop"]


async def _one(
    access: CaseAccess,
    run_id: str,
    path: str,
    sop: SOP,
    states: Mapping[str, str],
    dry_run: bool,
    by: str | None,
) -> Migration | None:
    def is_behind(run: Run) -> bool:
        is_open = run.status in _OPEN and not run.cancelling and path in run.cases
        return is_open and run.cases[path]["version"] != sop._version

    run, gates = await access.look(run_id)
    while is_behind(run):
        if not dry_run:
            run, gates = await access.caught_up(run_id)
            if not is_behind(run):
                break
        at = Snapshot(**run.cases[path])
        to, schema = states.get(at.state, at.state), sop._definition["case"]
        added = {k: v for k, v in (fields.defaults(schema) if schema else {}).items() if k not in at.case}
        by_mail = run.status == "failed" and at.doing is None and not at.held
        if schema:  # a field may have become a date
            tidy = fields.with_iso_dates(at.case, schema, sop._definition.get("calendar"))
            added |= {name: value for name, value in tidy.items() if value != at.case[name]}
        problem = _problem(sop._definition, to, at.but(case=at.case | added, timers={}))
        is_held = any(held["doing"].get("rule") != "collect" for held in at.held)
        if not problem and not by_mail and (path not in gates or at.doing is not None or is_held):
            problem = "It is in the middle of a move. Answer its request or resume it, then migrate it."
        if problem:
            return Migration(run_id, path, at.state, to, "blocked", problem)
        old = (await pinned_definition(access.store, run, path))["states"][at.state]
        timers = at.timers_under(old, sop._definition["states"][to])
        note = _what_follows(sop._definition, to, at.but(case=at.case | added, timers=timers), access.clock())
        if dry_run:
            return Migration(run_id, path, at.state, to, "would move", note)
        message: Json = {"definition": sop._definition, "version": sop._version, "to": to, "fields": added}
        message |= {"actor": by, "reason": f"From definition {at.version} to {sop._version}."}
        if by_mail:
            await access.store.post(run_id, message | {"case": [path, at.move]})
        elif not await access.store.answer(gates[path].id, Answer(message, access.clock(), by)):
            continue  # an event or a timer got there first
        await access.advance(run, resume=by_mail)
        if by_mail and is_behind(await find_run(access.store, run_id)):
            return Migration(run_id, path, at.state, to, "blocked", "It moved on meanwhile. Try again.")
        return Migration(run_id, path, at.state, to, "moved", note)
    return None


def _problem(definition: Json, state: str, at: Snapshot) -> str | None:
    case = at.case
    if state not in definition["states"]:
        return f"The new definition has no state {state}. Say which state takes its place."
    if definition["case"] and (problem := fields.misfit(case, definition["case"], others=True)):
        return f"It does not fit the new `case`: {problem}. Give a new field a default."
    try:
        rules = definition["states"][state]
        at.times(rules, definition.get("calendar"))
        if not wanted(rules, state, at):
            leaves = guards.first(rules.get("next", ()), case, definition["unset"]) is not None
            if "decide" in rules and not leaves:
                assignment(rules["decide"]["assign"], {}, at)
    except CallboardError as error:
        return str(error)
    return None


def _what_follows(definition: Json, name: str, at: Snapshot, now: float) -> str:
    state = definition["states"][name]
    if state.get("final"):
        return "It ends."
    if missing := wanted(state, name, at):
        return f"It asks the customer for {', '.join(missing)}."
    if (index := guards.first(state.get("next", ()), at.case, definition["unset"])) is not None:
        return f"It goes on to {state['next'][index]['to']} at once."
    if "judge" in state:
        return "Its agent judges at once."
    due = [rule for rule, time in at.times(state, definition.get("calendar")).items() if time <= now]
    return f"Due at once: {', '.join(due)}." if due else ""
