"""Moving open cases to the definition that the code has now. Nothing does so unless it is asked to."""

import functools
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from callboard.base.errors import CallboardError
from callboard.core.node import Node
from callboard.journal.records import Answer, Run
from callboard.journal.store import Store
from callboard.journal.views import find_run
from callboard.outline.parts import walk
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
    sops = {node.name: node for node, _ in walk(root) if isinstance(node, SOP)}
    if not sops:
        raise CallboardError(f"{root.name} has no procedure in it, so it has no cases to migrate.")
    known = [state for sop in sops.values() for state in sop._definition["states"]]
    new_names = dict(states or {})
    for state in new_names.values():
        if state not in known:
            raise CallboardError(f"The new definition has no state {state}. {suggest(state, known)}")
    done, cases = [], dict[tuple[str, str], str]()  # listed first, since moving a case changes its status
    async for run in _runs(access.store, app, [run_ids] if isinstance(run_ids, str) else run_ids):
        if run.app != app:
            raise CallboardError(f"Run {run.id} belongs to the app {run.app!r}, and this is {app!r}.")
        cases |= {(run.id, path): saved["sop"] for path, saved in run.cases.items()}
    for (run_id, path), name in cases.items():
        sop = root if isinstance(root, SOP) and "/" not in path else sops.get(name)
        if sop is not None and (outcome := await _one(access, run_id, path, sop, new_names, dry_run, by)):
            done.append(outcome)
    return done


async def _runs(store: Store, app: str, run_ids: Sequence[str] | None) -> AsyncIterator[Run]:
    for run_id in run_ids or ():
        yield await find_run(store, run_id)
    for status in _OPEN if run_ids is None else ():
        async for run in each_run(store, app, status=status):
            yield run


async def _one(
    access: CaseAccess, run_id: str, path: str, sop: SOP, states: Json, dry_run: bool, by: str | None
) -> Migration | None:
    def is_behind(run: Run) -> bool:
        is_open = run.status in _OPEN and not run.cancelling and path in run.cases
        return is_open and run.cases[path]["version"] != sop._version

    definition, (run, gates) = sop._definition, await access.look(run_id)
    while is_behind(run):
        if not dry_run:
            run, gates = await access.caught_up(run_id)
            if not is_behind(run):
                break
        at = Snapshot(**run.cases[path])
        to, added = states.get(at.state, at.state), {}
        outcome = functools.partial(Migration, run_id, path, at.state, to)
        if schema := definition["case"]:
            tidy = fields.with_iso_dates(at.case, schema, definition.get("calendar"))  # one may now be a date
            added = {name: value for name, value in fields.defaults(schema).items() if name not in at.case}
            added |= {name: value for name, value in tidy.items() if value != at.case[name]}
        old = (await pinned_definition(access.store, run, path))["states"][at.state]
        try:
            note = _what_follows(definition, at.but(state=to, case=at.case | added), old, access.clock())
        except CallboardError as error:
            return outcome("blocked", str(error))
        by_mail = run.status == "failed" and at.doing is None and not at.held
        is_held = any(held["doing"].get("rule") != "collect" for held in at.held)
        if not by_mail and (path not in gates or at.doing is not None or is_held):
            problem = "It is in the middle of a move. Answer its request or resume it, then migrate it."
            return outcome("blocked", problem)
        if dry_run:
            return outcome("would move", note)
        message: Json = {"definition": definition, "version": sop._version, "to": to, "fields": added}
        message |= {"actor": by, "reason": f"From definition {at.version} to {sop._version}."}
        answer = Answer(message, access.clock(), by)
        if by_mail:
            if await access.mail(run, path, answer):
                return outcome("moved", note)
            return outcome("blocked", "It moved on meanwhile. Try again.")
        if await access.store.answer(gates[path].id, answer):  # or else an event or a timer got there first
            await access.advance(run)
            return outcome("moved", note)
    return None


def _what_follows(definition: Json, at: Snapshot, old: Json, now: float) -> str:
    """What a definition does at once with a case whose state was `old`. Raises if it cannot take the case."""
    if (state := definition["states"].get(at.state)) is None:
        raise CallboardError(f"The new definition has no state {at.state}. Say which state takes its place.")
    if definition["case"] and (problem := fields.misfit(at.case, definition["case"], others=True)):
        raise CallboardError(f"It does not fit the new `case`: {problem}. Give a new field a default.")
    if state.get("final"):
        return "It ends."
    calendar = definition.get("calendar")
    at.but(timers={}).times(state, calendar)  # each timer can be set
    if missing := wanted(state, at):
        return f"It asks the customer for {', '.join(missing)}."
    if (index := guards.first(state.get("next", ()), at.case, definition["unset"])) is not None:
        return f"It goes on to {state['next'][index]['to']} at once."
    if "judge" in state:
        return "Its agent judges at once."
    if "decide" in state:
        assignment(state["decide"]["assign"], {}, at)
    times = at.but(timers=at.timers_under(old, state)).times(state, calendar)
    due = [rule for rule, time in times.items() if time <= now]
    notes = [f"Due at once: {', '.join(due)}."] if due else []
    if "decide" in old and "decide" in state:
        notes.append("Its decision starts again, so any votes are dropped and the deadline is new.")
    return " ".join(notes)
