"""Replaying waiting runs against the present code, with no effect, no model call and no write."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import Any, cast

from callboard.base.errors import Parked, Unwind
from callboard.core import recovery
from callboard.core.advance import advance
from callboard.core.execution import Execution, Services
from callboard.core.node import Layer, Next, Node
from callboard.core.step import Scope, Step
from callboard.journal.effects import effects_of, is_under
from callboard.journal.entries import Data, Entry, EntryKind
from callboard.journal.records import Lease, Run
from callboard.journal.store import Store
from callboard.journal.writer import Unwritten
from callboard.policies.effects.changed_code import check_missing, home_of
from callboard.sop import SOP
from callboard.sop.cases import pinned_definition
from callboard.stores.paging import each_run

_READS = frozenset({
    "run", "entries", "conversation", "state", "request", "open_requests", "answers", "arrivals", "mail",
    "function_entries", "effects", "children", "family", "artifacts", "artifact",
})  # fmt: skip


async def waiting_runs(store: Store, app: str) -> AsyncIterator[Run]:
    async for run in each_run(store, app, status="waiting"):
        if not (run.cancelling or run.parent):
            yield run


async def divergences(services: Services, root: Node, run: Run) -> list[str]:
    """Why the run could not simply go on under this code."""
    rehearsal = _Rehearsal(services, run)
    await rehearsal.load(root.horizon)
    rehearsal.open_requests.clear()  # so that what still diverges is asked about again
    with contextlib.suppress(Unwind):
        await advance(rehearsal, root)
    for node, scope in rehearsal.open_scopes:
        if not any(is_under(path, scope.path) for path in rehearsal.problems):
            await _look_ahead(rehearsal, node, scope)
    return list(dict.fromkeys(rehearsal.problems.values()))


async def lost_keys(services: Services, app: str) -> list[str]:
    """The names of tools whose business keys the store holds, and the app no longer has."""
    names = {node.name for node in services.functions()}
    return [name for name in await services.store.claimed_tools(app) if name not in names]


async def _look_ahead(rehearsal: "_Rehearsal", node: Node, scope: Scope) -> None:
    """For what the run would only meet once its wait is over."""
    run, store = rehearsal.run, rehearsal.store
    if isinstance(node, SOP) and scope.path in run.cases:
        named = _actions_in(await pinned_definition(store, run, scope.path))
        if missing := ", ".join(sorted(named - node._actions.keys())):
            problem = (
                f"{scope.path} follows a definition with actions that this code does not have: {missing}."
            )
            rehearsal.problems[scope.path] = problem
    if scope.precedes is not None and (behind := recovery.left_behind(scope)):
        made = [home_of(r)[0] for r in await effects_of(store, run) if r.tries]
        if lost := [name for name in behind if any(is_under(path, f"{scope.path}/{name}") for path in made)]:
            problem = f"{scope.path} has not replayed these steps, which made effects: {', '.join(lost)}."
            rehearsal.problems[scope.path] = problem
            return
    with contextlib.suppress(Unwind):
        check_missing(scope)


def _actions_in(part: Any) -> set[str]:
    inside = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    own = {part["do"]} if isinstance(part, dict) and isinstance(part.get("do"), str) else set()
    return own.union(*map(_actions_in, inside))


class _Rehearsal(Execution):
    def __init__(self, services: Services, run: Run) -> None:
        store, lease = cast(Store, _ReadOnly(services.store)), Lease(run.app, run.session, -1)
        stood_at = run.updated_at  # so that no timer fires
        layers = (*services.layers, _Watch())
        quiet = dataclasses.replace(
            services, store=store, clock=lambda: stood_at, layers=layers, observers=[], memo={}
        )
        super().__init__(quiet, lease, run)
        self.journal = Unwritten(store, lease, run, self.summary, self._announce)
        self.problems: dict[str, str] = {}  # by path
        self.open_scopes: list[tuple[Node, Scope]] = []  # innermost first

    def write(self, scope: str, name: str, kind: EntryKind, data: Data, shared: bool = False) -> Entry:
        if kind == "started" and data["type"] in ("tool", "model"):
            raise Parked  # each writes its intent first, so none is ever called
        if kind == "request" and data["kind"] == "diverged":
            self.problems[f"{scope}/{name}"] = data["title"].partition(recovery.ADVICE)[0].strip()
        elif kind == "ended" and data["status"] == "failed":
            self.problems[""] = f"It would fail: {data['reason']}"
        return super().write(scope, name, kind, data, shared)


class _Watch(Layer):
    """Keeps each scope in which the run comes to wait."""

    def covers(self, node: Node, step: Step) -> bool:
        return node.is_scope

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        try:
            return await node.execute(step, input)  # `next` would drop the scope on its way out
        except Parked:
            if step.inner is not None:
                cast(_Rehearsal, step.execution).open_scopes.append((node, step.inner))
            raise


class _ReadOnly:
    def __init__(self, store: Store) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        if name not in _READS:
            raise Parked
        return getattr(self._store, name)
