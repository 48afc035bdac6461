"""Running a workflow.

Nothing here is journaled but the steps, because nothing depends on timing. A step takes its values one at a
time. Where several links meet, and at the end of a loop, values wait until nothing upstream is busy and then
go on in the order of the edges. So the nth visit of a step is the same visit in every replay.
"""

import asyncio
import enum
from collections import Counter, UserDict, defaultdict, deque
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from callboard.base.errors import CallboardError, Unrecorded
from callboard.base.values import clip
from callboard.core import recovery
from callboard.core.context import surroundings
from callboard.core.node import Node, perform
from callboard.core.parallel import Branch, Group
from callboard.core.step import Scope, Step
from callboard.core.waits import Sleep
from callboard.journal.effects import IN_DOUBT
from callboard.outline.parts import END, START
from callboard.outline.types import UNCHANGED, Event, Failure, Label, match_label, takes_by_name
from callboard.policies.effects.doubts import must_try_again
from callboard.workflow.checks import known_routes
from callboard.workflow.graph import Graph, Link, Place, Placed


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class _Token:
    """A value on its way, with those that it came from."""

    source: str
    visit: int
    value: Any
    earlier: tuple["_Token", ...]


class Schedule:
    def __init__(self, graph: Graph, nodes: Mapping[str, Node], step: Step, scope: Scope) -> None:
        self._graph, self._nodes, self._step, self._scope = graph, nodes, step, scope
        self._group = Group(step.execution)
        self._held: dict[Place, list[_Token]] = {}
        self._queues: dict[Place, deque[_Token]] = defaultdict(deque)  # the first is being worked on
        self._busy = 0
        self._by_old_name: dict[str, str] = {}
        self._visits: Counter[str] = Counter()
        self._results: list[_Token] = []
        self._leftovers: list[_Token] = []  # from steps that lead nowhere

    async def run(self, input: Any, shown: Any) -> Any:
        """`shown` is for `ctx.input`."""
        scope = self._scope
        scope.precedes = self._precedes
        if recorded := scope.unvisited:
            self._by_old_name = {scope.known_as(name): name for name in self._nodes}
            remaining = {name for name in recorded if recovery.base_of(name) in self._by_old_name}
            added = self._step.memo.get("added", self._nodes)
            recovery.check_skipped(scope, remaining, [n for n in added if scope.known_as(n) not in recorded])
        self._input = shown
        self._send(_Token(START, 1, input, ()), self._graph.leaving[START])
        self._release()
        await self._group.run()
        recovery.check_skipped(self._scope, remaining=set())
        outputs = self._by_source(self._results or self._leftovers, list(self._graph.places))
        return outputs if len(outputs) > 1 else next(iter(outputs.values()), None)

    def _precedes(self, one: str, other: str) -> bool:
        """In a loop, either can come first."""
        a, b = (self._graph.places.get(self._by_old_name.get(recovery.base_of(n), "")) for n in (one, other))
        return bool(a and b and b.upstream & a.bit and not a.upstream & b.bit)

    def _send(self, token: _Token, links: list[Link]) -> None:
        graph = self._graph
        if not links and graph.is_dead_end(token.source):
            self._leftovers.append(token)
        for link in {link.target: link for link in links}.values():
            if link.target == END:
                self._results.append(token)
                continue
            place = graph.laps.get(link) or graph.places[link.target]
            if place.gathers:
                self._busy |= place.bit
                self._held.setdefault(place, []).append(token)
            else:
                self._enqueue(place, token)

    def _release(self) -> None:
        graph = self._graph
        while place := next((place for place in self._held if not self._busy & place.upstream), None):
            tokens, name = self._held.pop(place), place.name
            sources = list(dict.fromkeys(link.source for link in graph.entering[name]))
            self._busy &= ~place.bit
            if name in graph.joins:
                self._visits[name] += 1
                joined = _Token(name, self._visits[name], self._by_source(tokens, sources), tuple(tokens))
                self._send(joined, graph.leaving[name])
            else:
                for token in sorted(tokens, key=lambda token: sources.index(token.source)):
                    self._enqueue(place.head or place, token)

    def _by_source(self, tokens: list[_Token], order: list[str]) -> dict[str, Any]:
        latest = {token.source: token.value for token in tokens}
        return {source: latest[source] for source in order if source in latest}

    def _enqueue(self, place: Place, token: _Token) -> None:
        self._busy |= place.bit
        self._queues[place].append(token)
        if len(self._queues[place]) == 1:
            self._group.add(place.index, self._visit(place, token))

    def _visit(self, place: Place, token: _Token) -> Branch:
        name = place.name
        self._visits[name] += 1
        visit, limit = self._visits[name], self._graph.steps[name].max_visits
        step = None
        if limit is None or visit <= limit:
            known = self._scope.known_as(name)
            step = self._scope.step(known if visit == 1 else f"{known}#{visit}", self._nodes[name].kind)
        timers: dict[int, Step] = {}

        async def run() -> None:
            surroundings.set(_View(self._input, token))
            value, links = await self._take(name, step, token, timers) if step else self._refuse(name, token)
            queue = self._queues[place]
            queue.popleft()
            if queue:
                self._group.add(place.index, self._visit(place, queue[0]))
            else:
                self._busy &= ~place.bit
            self._send(_Token(name, visit, value, (token,)), links)
            self._release()

        return run

    async def _take(
        self, name: str, step: Step, token: _Token, timers: dict[int, Step]
    ) -> tuple[Any, list[Link]]:
        node, on_error = self._nodes[name], self._graph.links(name, "error")
        try:
            input = self._bind(node, token)
        except CallboardError as error:
            if on_error and not step.entries:
                return Failure(name, str(error), token.value), on_error
            raise CallboardError(f"{name} cannot take what {token.source} gave it. {error}") from None
        if step.entries and not on_error:
            await recovery.reopen_branch(self._step, step, node.repeatable)
        while True:
            try:
                result = await _try(self._graph.steps[name], node, step, input, timers)
                break
            except Exception as error:
                if not (on_error and step.outcome and has_failed(step)):
                    raise
                if not await must_try_again(step, error):
                    return Failure(name, step.outcome.data["error"]["text"], token.value), on_error
        return self._follow(name, result, token.value)

    def _bind(self, node: Node, token: _Token) -> Any:
        # A copy, because a change that a function made to a shared value would be missing from a replay.
        value = deepcopy(token.value)
        if token.source in self._graph.joins and takes_by_name(node, self._graph.sources(token.source)):
            return node.bind((), value)
        return node.bind((value,), {})

    def _refuse(self, name: str, token: _Token) -> tuple[Any, list[Link]]:
        limit = self._graph.steps[name].max_visits or 0
        reason = f"{name} reached its limit of {limit} visits."
        # The error route is taken only once, since it may itself lead back here.
        if (on_error := self._graph.links(name, "error")) and self._visits[name] == limit + 1:
            return Failure(name, reason, token.value), on_error
        recovery.stop(self._step, f"{reason} Raise its max_visits, or give it an on_error.", token.value)

    def _follow(self, name: str, result: Any, input: Any) -> tuple[Any, list[Link]]:
        """What a step sends on, and along which links."""
        graph = self._graph
        taken, is_router = graph.links(name, "always"), graph.is_router(name)
        if not isinstance(result, Event):
            if not is_router:
                return result, taken
            is_label = result is None or isinstance(result, Label | enum.Enum)
            result = Event(route=result) if is_label else Event(output=result)
        labels = graph.labels(name)
        for chosen in result.route if isinstance(result.route, list) else [result.route]:
            label = match_label(chosen, labels)
            ways = graph.links(name, "default" if label is None else "route")
            found = [link for link in ways if link.label == label]
            if not found and (is_router or chosen is not None):
                route = f"the route {clip(repr(chosen), 80)}, which has no edge"
                said = "no route" if chosen is None else route
                raise CallboardError(f"{name} chose {said}. {known_routes(chosen, labels)}")
            taken += found
        return input if result.output is UNCHANGED else result.output, taken


@dataclass(frozen=True, slots=True)
class _View:
    """What `ctx.input` and `ctx.outputs` show: a step's own past, never a branch that runs beside it."""

    given: Any
    token: _Token

    def input(self) -> Any:
        return deepcopy(self.given)

    def outputs(self) -> Mapping[str, Any]:
        latest: dict[str, _Token] = {}
        seen, pending = {self.token}, [self.token]
        while pending:
            token = pending.pop()
            if token.source != START and token.visit >= latest.get(token.source, token).visit:
                latest[token.source] = token
            pending += [earlier for earlier in token.earlier if earlier not in seen]
            seen.update(token.earlier)
        return _Outputs({name: token.value for name, token in reversed(latest.items())})


class _Outputs(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"{name} has not run on the way to this step; these have: {', '.join(self)}")
        return deepcopy(self.data[name])


_BACKOFF = Sleep(stay_up=60.0)  # a caller would rather wait this long than be told to come back


async def _try(placed: Placed, node: Node, step: Step, input: Any, timers: dict[int, Step]) -> Any:
    """Every try shares the step's path, so what an earlier one finished inside it is not done again."""
    while True:
        failed = step.count("failed")
        if step.outcome is None and 0 < failed <= placed.retries:
            if failed not in timers:
                timers[failed] = step.scope.step(f"{step.name}:backoff:{failed}", _BACKOFF.kind)
            await perform(_BACKOFF, timers[failed], placed.backoff * 2 ** (failed - 1))
        try:
            if placed.timeout is None:
                return await perform(node, step, input)
            return await _in_time(placed.timeout, node, step, input)
        except Exception as error:
            has_tries = has_failed(step) and step.count("failed") <= placed.retries
            if not has_tries or isinstance(error, Unrecorded) or not await recovery.reopen(step, "run"):
                raise


def has_failed(step: Step) -> bool:
    return step.outcome is not None and step.outcome.kind == "failed"


async def _in_time(seconds: float, node: Node, step: Step, input: Any) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await perform(node, step, input)
    except TimeoutError:
        if not limit.expired():
            raise
    if step.outcome is None:
        doubt = "" if node.repeatable and "guarded" not in step.marks else f" {IN_DOUBT}."
        step.fail(TimeoutError(f"{step.name} timed out after {seconds:g} s.{doubt}"))
    return await perform(node, step, input)
