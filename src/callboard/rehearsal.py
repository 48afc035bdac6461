"""Replaying runs against the present code, with no effect, no model call and no write."""

import contextlib
import copy
import dataclasses
import itertools
import re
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

_READS = frozenset({
    "run", "entries", "conversation", "state", "request", "open_requests", "answers", "arrivals", "mail",
    "function_entries", "effects", "children", "family", "artifacts", "artifact",
})  # fmt: skip
_ASIDE = re.compile("~[^/]*$")  # each of several approvers is asked in one
_REFUSED = re.compile(r"\(The last answer was refused: (.*)\)$", re.DOTALL)  # see `asked_again`


async def divergences(services: Services, root: Node, run: Run) -> list[str]:
    """Why the run could not simply go on under this code."""
    rehearsal, top = await _prepared(services, root, run)
    if top is None:
        return [f"The run no longer comes to {run.root.rpartition('/')[0]} with the items of its child runs."]
    rehearsal.open_requests.clear()  # so that what still diverges is asked about again
    await rehearsal.play(top)
    for node, scope in rehearsal.open_scopes:
        if not any(is_under(path, scope.path) for path in rehearsal.problems):
            await _look_ahead(rehearsal, node, scope)
    return list(dict.fromkeys(rehearsal.problems.values()))


async def refusal_of(
    services: Services, root: Node, run: Run, request: Request, answer: Answer
) -> str | None:
    """Why the run would turn an answer down, where a validator, a rule or a plan's check can tell."""
    rehearsal, top = await _prepared(services, root, run)
    rehearsal.answers[request.id] = answer
    if top is not None:
        await rehearsal.play(top)
    written, taken = rehearsal.written, ("answer", request.id)
    since = itertools.dropwhile(lambda entry: (entry.kind, entry.data.get("id")) != taken, written)
    return next(filter(None, (_refusal_in(entry, request) for entry in since)), None)


def _refusal_in(entry: Entry, request: Request) -> Any:
    data, is_own = entry.data, _ASIDE.sub("", entry.path) == _ASIDE.sub("", request.path)
    if is_own and entry.kind == "request" and (again := _REFUSED.search(data["title"])):
        return again[1]
    if is_own and entry.kind == "failed" and status_of(data["error"]) == "declined":
        return data["error"].get("message", data["error"]["text"])
    if entry.kind == "finished" and data["type"] == "plan" and is_under(request.path, entry.scope):
        return data["output"].get("faults")
    return None


async def call_at(
    services: Services, root: Node, run: Run, before: list[Entry], path: str
) -> tuple[Node, Any] | None:
    """The node that code called at a path, and its whole input, found by replaying the entries before it."""
    rewound = dataclasses.replace(
        run, status="waiting", seq=before[-1].seq, budget=Budget(), cancelling=False, cases={}, resumed_at=0
    )
    catch, store = _Catch(path), cast(Store, _Rewound(services.store, run.id, before))
    services = dataclasses.replace(services, store=store, layers=(catch, *services.layers))
    rehearsal, top = await _prepared(services, root, rewound)
    await rehearsal.play(top)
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


async def _prepared(services: Services, root: Node, run: Run) -> tuple["_Rehearsal", Node | None]:
    """With the node to replay. A child run has none if its parent no longer gives it the same items."""
    if run.parent is None:
        await (rehearsal := _Rehearsal(services, run)).load(root.horizon)
        return rehearsal, root
    from callboard.cluster.child import Child, Share, find_map  # most processes never import the cluster

    class ChildRehearsal(_Rehearsal, Child):
        pass

    child = ChildRehearsal(services, run, None)
    with contextlib.suppress(Parked):  # its last act is to wake the parent, which is a write
        await child.load(root.horizon)
    share = (await child.store.entries(run.id, "", limit=1))[0].data["input"]
    found = await find_map(child.services, root, await child.parent(), share["path"], share["fingerprint"])
    return child, Share(child, root) if found else None


class _Rehearsal(Execution):
    def __init__(self, services: Services, run: Run, *more: Any) -> None:
        store, lease = cast(Store, _ReadOnly(services.store)), Lease(run.app, run.session, -1)
        stood_at = run.updated_at  # so that no timer fires
        layers = (*services.layers, _Watch())
        quiet = dataclasses.replace(
            services, store=store, clock=lambda: stood_at, layers=layers, observers=[], memo={}
        )
        super().__init__(quiet, lease, copy.deepcopy(run), *more)
        self.journal = Unwritten(store, lease, self.run, self.summary, self._announce)
        self.written: list[Entry] = []
        self.problems: dict[str, str] = {}  # by path
        self.open_scopes: list[tuple[Node, Scope]] = []  # innermost first

    async def play(self, root: Node | None) -> None:
        with contextlib.suppress(Unwind):
            await advance(self, root)

    def write(self, scope: str, name: str, kind: EntryKind, data: Data, shared: bool = False) -> Entry:
        if kind == "started" and data["type"] in ("tool", "model"):
            raise Parked  # each writes its intent first, so none is ever called
        if kind == "request" and data["kind"] == "diverged":
            self.problems[f"{scope}/{name}"] = data["title"].partition(recovery.ADVICE)[0].strip()
        elif kind == "ended" and data["status"] == "failed":
            self.problems[""] = f"It would fail: {data['reason']}"
        self.written.append(super().write(scope, name, kind, data, shared))
        return self.written[-1]

    def can_wake(self, parked: Parked) -> bool:
        return False  # nothing was stored, so a second pass would get no further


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
        return node.is_scope and isinstance(step.execution, _Rehearsal)  # and no child's look at its parent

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
