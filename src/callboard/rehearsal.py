"""Replaying runs against the present code, with no effect, no model call and no write."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import AsyncIterator
from typing import Any, cast

from callboard.base.errors import Parked, Unwind
from callboard.core import recovery
from callboard.core.advance import advance
from callboard.core.execution import Execution, Services
from callboard.core.node import Layer, Next, Node
from callboard.core.step import Scope, Step
from callboard.journal.budget import Budget
from callboard.journal.effects import effects_of, is_under, status_of
from callboard.journal.entries import Data, Entry, EntryKind
from callboard.journal.records import Answer, Lease, Request, Run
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
_ASIDE = re.compile("~[^/]*$")  # each of several approvers is asked in one
_REFUSED = re.compile(r"\(The last answer was refused: (.*)\)$", re.DOTALL)  # see `asked_again`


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


async def refusal_of(
    services: Services, root: Node, run: Run, request: Request, answer: Answer
) -> str | None:
    """Why the run would turn an answer down, where a validator, a rule or a plan's check can tell."""
    trial = _Trial(services, run, request)
    await trial.load(root.horizon)
    trial.answers[request.id] = answer
    with contextlib.suppress(Unwind):
        await advance(trial, root)
    return trial.refusal


async def call_at(
    services: Services, root: Node, run: Run, before: list[Entry], path: str
) -> tuple[Node, Any] | None:
    """The node that code called at a path, and its whole input, found by replaying the entries before it."""
    rewound = dataclasses.replace(
        run, status="waiting", seq=before[-1].seq, budget=Budget(), cancelling=False, cases={}, resumed_at=0
    )
    catch, store = _Catch(path), cast(Store, _Rewound(services.store, run.id, before))
    rehearsal = _Rehearsal(
        dataclasses.replace(services, store=store, layers=(catch, *services.layers)), rewound
    )
    with contextlib.suppress(Unwind):
        await rehearsal.load(root.horizon)
        await advance(rehearsal, root)
    return catch.call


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
        super().__init__(quiet, lease, copy.deepcopy(run))
        run = self.run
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

    def can_wake(self, parked: Parked) -> bool:
        return False  # nothing was stored, so a second pass would get no further


class _Trial(_Rehearsal):
    def __init__(self, services: Services, run: Run, request: Request) -> None:
        super().__init__(services, run)
        self._request = request
        self.refusal: str | None = None

    def write(self, scope: str, name: str, kind: EntryKind, data: Data, shared: bool = False) -> Entry:
        entry = super().write(scope, name, kind, data, shared)
        if self._request.id in self.arrived and self.refusal is None:
            is_own = _ASIDE.sub("", entry.path) == _ASIDE.sub("", self._request.path)
            if is_own and kind == "request" and (again := _REFUSED.search(data["title"])):
                self.refusal = again[1]
            elif is_own and kind == "failed" and status_of(data["error"]) == "declined":
                self.refusal = data["error"].get("message", data["error"]["text"])
            elif kind == "finished" and data["type"] == "plan" and is_under(self._request.path, scope):
                self.refusal = data["output"].get("faults")
        return entry


class _Catch(Layer):
    def __init__(self, path: str) -> None:
        self._path = path
        self.call: tuple[Node, Any] | None = None

    def covers(self, node: Node, step: Step) -> bool:
        return step.path == self._path

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        self.call = node, input
        raise Parked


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


class _Rewound(_ReadOnly):
    """A store in which one run has only its first entries."""

    def __init__(self, store: Store, run_id: str, entries: list[Entry]) -> None:
        super().__init__(store)
        self._run_id, self._kept_seqs = run_id, {entry.seq for entry in entries}

    async def entries(self, run_id: str, scope: str | None = None, **more: Any) -> list[Entry]:
        return self._kept(await self._store.entries(run_id, scope, **more))

    async def conversation(self, app: str, session: str, after: int = 0) -> list[Entry]:
        return self._kept(await self._store.conversation(app, session, after))

    async def function_entries(self, run: Run, with_nodes: bool = False) -> list[Entry]:
        return self._kept(await self._store.function_entries(run, with_nodes))

    def _kept(self, entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry.run_id != self._run_id or entry.seq in self._kept_seqs]
