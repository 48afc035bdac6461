"""Taking one case as far as it can go.

A waiting case has one open request, its gate. Events, timers, decisions and migrations all answer that
request, by compare-and-set, so whatever races, exactly one of them moves the case.

A move whose action waits for a person is held: the case is still in its state, and waits at a gate again. The
held move goes on only by winning that gate, and is withdrawn if the case leaves or changes first.

A case that has failed has no gate. What is sent to it comes by mail, for it to read as it is resumed.
"""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

from callboard.base.errors import CallboardError, Parked
from callboard.core.function import as_node
from callboard.core.node import perform
from callboard.core.requests import Asking
from callboard.core.step import Scope, Step
from callboard.journal.entries import Entry, StepType
from callboard.journal.records import Answer
from callboard.sop import collecting, fields, guards
from callboard.sop.actions import read_by
from callboard.sop.deciding import check_keys, close_votes, decision, waits_after
from callboard.sop.holding import GATE, can_be_held, gate_of, requests_under, taking_over, withdraw
from callboard.sop.moves import Move, chosen, judge, seen, take
from callboard.sop.reading import Json
from callboard.sop.snapshot import Snapshot, trigger_of

if TYPE_CHECKING:
    from callboard.sop.procedure import SOP

_PRIVATE = ("way", "tick", "assignee")  # of what sets a move off, these stay out of its row
_NO_ANSWER: Json = {"not": {}}  # so that `answer` cannot get round what `send` checks


class Engine:
    at: Snapshot

    def __init__(self, sop: "SOP", step: Step, input: Any) -> None:
        self._sop, self._step, self._input, self._execution = sop, step, input, step.execution
        self._scope = Scope(self._execution, step.path, [], step.inherited, step)
        self._replayed = set[str]()  # the held moves that have said, since this began, what they wait for
        self._had_open = set(step.execution.open_requests)

    async def run(self) -> Snapshot:
        is_resumed = self._step.started is None and self._step.count("retry")
        try:
            await self._load()
            if is_resumed and self._execution.run.inbox:
                await self._take_mail()
            return await self._go()
        except Parked as parked:
            if self._step.is_root:
                await self._note_waits(parked)
            raise

    async def _note_waits(self, parked: Parked) -> None:
        """Who has the case, for lists that read only its snapshot."""
        ids, now = parked.requests - {self.at.request}, self._execution.now()
        requests = await requests_under(self._execution, self._step.path, ids) if ids else []
        if not (requests or self.at.waits):
            return
        waits = waits_after(self.at.waits, requests, now)
        deadlines = [self._deadline(), *(deadline for _, _, deadline, _ in waits.values())]
        self._save(waits=waits, deadline=min(filter(None, deadlines), default=None))

    async def _go(self) -> Snapshot:
        while True:
            while stale := next(filter(None, map(self._stale, self.at.held)), None):
                await self._withdraw(stale)
            if self._state.get("final"):
                return self.at
            if self.at.doing is not None:
                await self._move()
            elif self.at.gate is None and (doing := self._automatic()):
                self._check_moves()
                await self._begin(doing)
            else:
                await self._begin(await self._wait())

    @property
    def _definition(self) -> Json:
        return self._pinned(self.at.version)

    @property
    def _state(self) -> Json:
        return self._definition["states"][self.at.state]  # type: ignore[no-any-return]

    @property
    def _calendar(self) -> Json | None:
        return self._definition.get("calendar")

    @property
    def _times(self) -> dict[str, float]:
        return self.at.times(self._state, self._calendar)

    def _step_of(self, name: str, kind: StepType) -> Step:
        """Whatever is asked inside it counts working time by the case's calendar."""
        if calendar := self._calendar:
            calendar = calendar | {"scale": self.at.scale}
            self._scope.inherited = dataclasses.replace(self._step.inherited, calendar=calendar)
        return self._scope.step(name, kind)

    def _pinned(self, version: str, definition: Json | None = None) -> Json:
        note = self._step.aside(f"definition:{version}", "value")
        if definition is not None and not note.entries:
            note.write("note", output=definition)
        return note.entries[0].data["output"]  # type: ignore[no-any-return]

    def _save(self, **changes: Any) -> None:
        """It commits together with the entries written since the last `await`."""
        self.at, run = self.at.but(**changes), self._execution.run
        run.cases = run.cases | {self._step.path: dict(vars(self.at))}
        if self._step.is_root:
            run.state, run.state_since = self.at.state, self.at.since
            self._execution.partial_output = None if self._step.inherited.holds_text else self.at.case

    async def _entries(self, scope: str, after: int = 0) -> list[Entry]:
        await self._execution.journal.committed()
        return await self._execution.store.entries(self._execution.run.id, scope, after=after)

    async def _load(self) -> None:
        step, sop, execution = self._step, self._sop, self._execution
        began = next((entry.data for entry in step.entries if "version" in entry.data), None)
        if began is None:
            case = sop._open(self._input)
            self.at = Snapshot(sop.name, sop._version, sop._scale())
            step.start(sop=sop.name, version=self.at.version, scale=self.at.scale)
            self._pinned(sop._version, sop._definition)
            row = {"from": None, "to": sop._definition["initial"], "rule": "start", "fields": case}
            row["actor"] = execution.run.facts.get("by") or execution.run.user
            self.at = self.at.after(self._scope.step("0:start", Move.kind).finish(row))
        elif saved := execution.run.cases.get(step.path):
            self.at = Snapshot(**saved)
            if "held" not in saved and self.at.doing is not None and "tick" not in self.at.doing:
                self.at = self.at.but(gate=None, request=None)  # format 1 kept a gate that had closed
        else:  # a copy of a run, or a finished case that is entered again
            self.at = Snapshot(began["sop"], began["version"], began["scale"])
            for entry in await self._entries(step.path):
                self._relive(entry)
        if step.started is None:
            step.start()
        if not self._state.get("final"):
            self.at = self.at.by_the_clock(execution.now(), self._state, self._calendar)
        if self.at.waits is None and step.is_root:  # before a reminder moves their deadlines on
            requests = await requests_under(execution, step.path, execution.open_requests)
            self.at = self.at.but(waits=waits_after({}, requests, execution.now()))
        self._save()
        if self.at.doing is not None:
            # Killed before it was held, or stored in format 1: its answer must not pass a timer that is due.
            if not await self._hold(Parked([*execution.open_requests, *execution.answers])):
                await self._read_since(self.at.seq)
            self._replayed.clear()

    def _relive(self, entry: Entry) -> None:
        data, is_move = entry.data, entry.data["type"] == Move.kind
        is_new = "doing" in data or (data["type"], entry.kind) == ("wait", "started")
        if not (is_new or (is_move and entry.kind == "finished")):
            if (data["type"], entry.kind) == ("wait", "finished"):
                self.at = self.at.but(gate=None, asked=entry.path)
            return
        at, number = self.at, int(entry.name.partition(":")[0])
        if is_move and "made" in data.get("output", ()):
            self.at = (self._set_aside() if at.doing is not None else at).without(entry)
            return
        if at.doing is not None and at.move_name != entry.name:
            at = self._set_aside()
        if any(held["name"] == entry.name for held in at.held):
            at = at.resuming(entry.name)
        self.at = at = at.but(move=max(at.move, number))
        if not is_move:
            self.at = at.but(gate=number)
        elif entry.kind == "finished":
            self.at = at.after(entry)
        elif at.doing is None:
            self.at = at.beginning(data["doing"], self._leaves(data["doing"]), entry.seq - 1)

    def _set_aside(self) -> Snapshot:
        """With its move held, and due at once: a copy learns what one waits for by going on with it."""
        assert self.at.doing is not None
        return self.at.holding(self._leaves(self.at.doing), [], 0.0)

    async def _read_since(self, seq: int) -> None:
        step, entries = self._step, await self._entries(self._step.path, after=seq)
        self._scope = Scope(self._execution, step.path, entries, step.inherited, step)

    def _holds(self, way: Json, fields: Json | None = None) -> bool:
        return guards.holds(way.get("when"), self.at.case | (fields or {}), self._definition["unset"])

    def _first(self, ways: list[Json], fields: Json | None = None) -> int | None:
        return guards.first(ways, self.at.case | (fields or {}), self._definition["unset"])

    async def _take_mail(self) -> None:
        """The first thing that was sent since the case failed. A move that failed is held behind it."""
        store, run = self._execution.store, self._execution.run
        address = [self._step.path, run.resumed_at]
        sent = next((body for body in await store.mail(run.id) if body.get("failed_case") == address), None)
        if sent and not await store.keyed(run.app, sent["key"]):
            if self.at.doing is not None:
                self.at = self._set_aside()
                self._execution.fault_path = ""  # unless it is withdrawn, it stays failed
            self._open_gate()
            await self._begin(await self._close_gate(Answer(**sent["answer"]), sent["key"]))

    def _automatic(self) -> Json | None:
        """The move that needs nothing to set it off, if there is one."""
        if self.at.is_leaving or any(self.at.again):
            return None
        if collecting.wanted(self._state, self.at):
            return {"rule": "collect"}
        if (index := self._first(self._state.get("next", []))) is not None:
            return {"rule": "next", "way": index}
        return {"rule": "judge"} if "judge" in self._state else None

    def _check_moves(self) -> None:
        if (moves := self.at.automatic) >= self._definition["max_moves"]:
            self._save(automatic=0)  # whoever resumes it allows as many again
            raise CallboardError(
                f"{self.at.sop} made {moves} moves without waiting, and is in {self.at.state}. "
                "Look for a loop in its audit trail, or raise max_moves."
            )

    async def _wait(self) -> Json:
        """What the case does next: a move, one to "resume", or only look again. Until then it parks."""
        state = self._state
        self._open_gate()
        self._save(deadline=self._deadline())
        gate, asking = self._gate(), self._asking()
        while True:
            # A timer does not fire again while its own action waits.
            busy = [trigger_of(held["doing"]) for held in self.at.held]
            times = {rule: time for rule, time in self._times.items() if rule not in busy}
            if "decide" in state and asking.id in self._execution.answers:
                await close_votes(self._execution, gate, state["decide"], self._entries)
            try:
                return self._passed(asking)
            except Parked:
                waits = [Parked([asking.id], min(times.values(), default=None))]
                self._save(request=asking.id, due=waits[0].wake_at)
            ready: list[tuple[Json, float]] = [(doing, 0.0) for doing in self.at.again]
            if self._automatic():  # a timer's action has changed the case
                ready.append(({}, 0.0))
            try:
                if not (self.at.is_leaving or ready) and (decided := await self._decision(gate)):
                    ready.append(decided)
            except Parked as parked:
                waits.append(parked)
            for held in self.at.held:
                waits.append(Parked(held["requests"], held["wake_at"]))
                if self._execution.can_wake(waits[-1]):
                    # The latest counts, since going on would take a late answer along with the others.
                    answers = filter(None, map(self._execution.answers.get, held["requests"]))
                    latest = max((answer.at for answer in answers), default=held["wake_at"])
                    ready.append(({"resume": held["name"]}, latest))
            message, until = min(ready, key=lambda pair: pair[1], default=(None, self._execution.now()))
            rule = min(times, key=times.__getitem__, default=None)
            if rule is not None and times[rule] <= until:
                timer = state["timers"][rule]
                if (index := self._first(timer["ways"])) is None:  # its guard lets it pass
                    self._save(timers=self.at.timers | {rule: self._next_time(rule)})
                    continue
                message = {"rule": rule, "way": index, "actor": "timer"}
                if "field" in timer:  # dates that have passed could make it go round for ever
                    self._check_moves()
                    message |= {"automatic": True} if self.at.request not in self._had_open else {}
                if "to" not in timer["ways"][index]:
                    return message | {"tick": True}
            if message is None:
                # Each wake passes through what waits, to open its requests again and to meet changed code.
                if name := next((h["name"] for h in self.at.held if h["name"] not in self._replayed), None):
                    return {"resume": name}
                together = Parked.together(waits)
                self._save(due=together.wake_at)
                raise together
            if message.get("resume") in [held["name"] for held in self.at.held if "tick" in held["doing"]]:
                return message
            await asking.settle(message)

    def _open_gate(self) -> None:
        if self.at.gate is None:
            self._save(gate=self.at.move)
            self._gate().start(state=self.at.state)

    def _asking(self) -> Asking:
        title, payload = f"{self.at.sop} waits in {self.at.state}", gate_of(self._definition, self.at.state)
        return Asking(self._gate(), GATE, title, _NO_ANSWER, payload)

    async def _close_gate(self, answer: Answer, key: str | None = None) -> Json:
        """Gives whatever has won it, which is this answer unless another came first."""
        asking, execution = self._asking(), self._execution
        with contextlib.suppress(Parked):
            return self._passed(asking)
        await execution.journal.committed()
        await execution.store.answer(asking.id, answer, key)
        await execution.check_inbox()
        return self._passed(asking)

    def _passed(self, asking: Asking) -> Json:
        """Whatever has won the gate, which is then closed. If nothing has, it parks."""
        answer = asking.answer()
        asking.step.finish(None)
        said = {name: value for name, value in (("actor", answer.by), ("reason", answer.reason)) if value}
        message: Json = said | answer.value
        if "definition" in message:  # a migration
            self._pinned(message["version"], message.pop("definition"))
        self._save(
            gate=None,
            request=None,
            asked=self.at.asked if self.at.is_leaving else asking.step.path,
            move=self.at.move + (not message or "resume" in message),  # gates are named by it too
        )
        return message

    async def _begin(self, doing: Json) -> None:
        at = self.at
        if "resume" in doing:
            self.at = at.resuming(doing["resume"])
        elif not doing:
            self.at = at.but(again=[other for other in at.again if other])
        else:
            if doing not in at.again and any(_repeats(doing, held) for held in at.held):
                doing = doing | {"repeats": True}
            self.at = at.beginning(doing, self._leaves(doing), self._execution.run.seq)
        self._save()
        if "resume" in doing:
            await self._read_since(self.at.seq)

    def _ways(self, doing: Json) -> tuple[list[Json], Json]:
        """The transitions that a move may take, if known beforehand, and the fields that it brings."""
        state = self._state
        if "event" in doing:
            return state["events"][doing["event"]]["ways"], doing["fields"]
        if "choice" in doing:
            rule, label = state["decide"], doing["choice"]
            told = {rule["reason_into"]: doing.get("reason")} if "reason_into" in rule else {}
            return [rule["choices"][label]], chosen(rule, label) | told
        if "way" in doing:
            return state["next"] if doing["rule"] == "next" else state["timers"][doing["rule"]]["ways"], {}
        return [], {}

    def _way(self, doing: Json, case: Json) -> Json | None:
        """The one whose guard holds in this case."""
        ways, brought = self._ways(doing)
        with contextlib.suppress(guards.GuardError):
            if (index := guards.first(ways, case | brought, self._definition["unset"])) is not None:
                return ways[index]
        return None

    def _leaves(self, doing: Json) -> bool:
        if "event" in doing:
            return "repeats" not in doing and "to" in (self._way(doing, self.at.case) or ())
        return "tick" not in doing

    def _basis(self, doing: Json, case: Json) -> Any:
        """All of a case that a move, and so whoever approves it, goes by."""
        way, actions = self._way(doing, case), self._sop._actions
        if way is None or way.get("do") not in actions:
            return case
        rule = self._state["decide"] if "choice" in doing else None
        shown = rule and (seen(rule, case), fields.filled(rule["title"], case))
        given = case | doing.get("fields", {}) | way.get("set", {})
        return way, shown, read_by(as_node(actions[way["do"]]), given, way.get("input"))

    async def _hold(self, parked: Parked) -> bool:
        """Set the move aside, if it waits for a person and anything else can happen in the state."""
        at, execution, state = self.at, self._execution, self._state
        if at.undoing or not (state["events"] or state["timers"] or "collect" in state):
            return False
        requests = await requests_under(execution, f"{self._step.path}/{at.move_name}", parked.requests)
        if not can_be_held(execution, requests, parked.wake_at, state):
            return False
        assert at.doing is not None
        self._replayed.add(at.move_name)
        self.at = at.holding(self._leaves(at.doing), [request.id for request in requests], parked.wake_at)
        self._save(changed=at.changed if at.resumed or "tick" in at.doing else execution.run.seq)
        return True

    def _stale(self, held: Json) -> Json | None:
        if "stale" in held:
            return held
        doing, case = held["doing"], self.at.case
        if held["case"] == case or self._basis(doing, held["case"]) == self._basis(doing, case):
            return None
        return held | {"stale": {"actor": "timer", "reason": "A timer changed the case.", "again": {}}}

    async def _withdraw(self, held: Json) -> None:
        doing, cause = held["doing"], held["stale"]
        await self._read_since(min(held["seq"], self.at.seq))
        step = self._scope.step(held["name"], Move.kind)
        row = {"rule": "withdrawn", "actor": cause["actor"], "reason": cause["reason"]}
        row["made"] = await withdraw(step, cause["reason"])
        is_timer = doing.get("actor") == "timer" and "way" in doing
        if "again" not in cause:
            if is_timer and self.at.doing is not None:  # or it would overtake in turn what has overtaken it
                row["timers"] = {doing["rule"]: self._next_time(doing["rule"])}
        elif "event" in doing:
            later = {name: value for name, value in cause["again"].items() if name in doing["fields"]}
            row["again"] = doing | {"fields": doing["fields"] | later}
        elif not is_timer and "choice" not in doing:  # a timer is still due, and a decision is asked anew
            row["again"] = {}
        self.at = self.at.without(step.finish(row))
        self._save()

    def _deadline(self) -> float | None:
        """When the first of the state's timers that applies to this case falls."""
        times = self.at.but(timers={}).times(self._state, self._calendar)
        for rule, time in sorted(times.items(), key=lambda pair: pair[1]):
            with contextlib.suppress(guards.GuardError):
                if self._first(self._state["timers"][rule]["ways"]) is not None:
                    return time
        return None

    def _gate(self) -> Step:
        # Its entries need no reading: the answer is taken once, together with the move that it begins.
        gate = self._step_of(f"{self.at.gate}:{self.at.state}:wait", "wait")
        gate.entries = []
        return gate

    async def _decision(self, gate: Step) -> tuple[Json, float] | None:
        rule = self._state.get("decide", {})
        choices = rule.get("choices", {}).items()
        if not (legal := [label for label, way in choices if self._holds(way, chosen(rule, label))]):
            if rule and not (self._state["events"] or self._times):
                raise CallboardError(f"No choice is legal in {self.at.state}: every guard refuses this case.")
            return None
        entries = await self._entries(gate.path)
        step = Scope(self._execution, gate.path, entries, gate.inherited).step("decision", "ask")
        if not step.entries and not self.at.left:
            await check_keys(rule, legal, self.at, self._sop._actions, self._execution)
        is_anew = rule["assign"] and self.at.asked and not step.entries
        withdrawn = await self._entries(self.at.asked or "") if is_anew else []
        return await decision(step, rule, legal, self.at, withdrawn or entries)

    def _next_time(self, rule: str) -> float | None:
        """After downtime a recurring timer starts afresh, and does not make up for what it missed."""
        timer, now = self._state["timers"][rule], self._execution.now()
        if not timer["repeats"]:
            return None
        regular = self.at.time_of(timer, self._times[rule], self._calendar)
        return regular if regular and regular > now else self.at.time_of(timer, now, self._calendar)

    async def _move(self) -> None:
        doing = self.at.doing
        assert doing is not None
        step = self._step_of(self.at.move_name, Move.kind)
        if "assignee" in doing:
            step.assign(doing["assignee"])

        async def work(move: Step, scope: Scope) -> Json:
            with taking_over(scope, self.at.left.get(trigger_of(doing), [])):
                row = await self._work(doing, move, scope)
            if self.at.gate is None or row.get("stays"):
                return row
            # It was only being passed through, but had no more need to wait.
            late = await self._close_gate(Answer({}, self._execution.now()))
            return row | ({"passed_over": late} if late else {})

        try:
            await perform(Move(doing, work), step, None)
        except Parked as parked:
            if await self._hold(parked):
                return
            # Behind a timer's action, the case still accepts its next event. Answers wait their turn too.
            others = [request for held in self.at.held for request in held["requests"]]
            others += [self.at.request] if "tick" in doing and self.at.request else []
            raise Parked.together([parked, Parked(set(others) - self._execution.answers.keys())]) from None
        assert step.outcome is not None
        self.at = self.at.after(step.outcome)
        self._save()

    async def _work(self, doing: Json, move: Step, scope: Scope) -> Json:
        state, case, actions = self._state, self.at.case, self._sop._actions
        row = {"from": self.at.state, **{k: v for k, v in doing.items() if k not in _PRIVATE}}
        if "version" in doing:
            then = self._pinned(doing["version"])["states"][doing["to"]]
            return row | {"rule": "migration", "stays": True, "timers": self.at.timers_under(state, then)}
        ways, brought = self._ways(doing)
        if "event" in doing:
            row["rule"] = f"event {row.pop('event')}"
            way, said = self._event_way(doing, ways)
            row |= said
        elif "choice" in doing:
            (way,) = ways
            row |= {"rule": f"choice {row.pop('choice')}", "fields": brought}
            shown = [*seen(state["decide"], case), *fields.placeholders(state["decide"]["title"])]
            row["decided"] = {name: doing.get("assignee") for name in shown if name in case}
        elif doing["rule"] == "collect":
            passed_on = self._input if self._step.by_model else {}
            way, said = await collecting.collect(self._definition, self.at, actions, passed_on, move, scope)
            row |= said
        elif doing["rule"] == "judge":
            way, said = await judge(state["judge"], case, self._holds, actions, move, scope)
            row |= said | {"automatic": True}
        else:
            way = ways[doing["way"]]
            if doing["rule"] == "next":
                row |= {"automatic": True} | collecting.on_leaving(state, self.at)
        if "when" in way:
            row["guard"] = way["when"]
        if "undo" in way:
            self._save(undoing=True)
            await perform(self._execution.services.lent.undo, scope.step("~undo", "node"), self._step.path)
        row |= {"timer": None} if "tick" in doing else {}
        row = await take(way, row, self.at, actions, move, scope)
        return row | ({"timer": self._next_time(doing["rule"])} if "tick" in doing else {})

    def _event_way(self, doing: Json, ways: list[Json]) -> tuple[Json, Json]:
        """The sender checked the guards, but a recurring action may have changed the case since."""
        if "repeats" in doing:
            return {}, {"fields": {}, "reason": "The same event already waits for a person."}
        try:
            if (index := self._first(ways, doing["fields"])) is not None:
                return ways[index], {}
            problem = "The case changed as this event arrived, and its guard no longer holds."
        except guards.GuardError as error:
            problem = str(error)
        return {}, {"fields": {}, "error": problem}


def _repeats(doing: Json, held: Json) -> bool:
    """Whether an event is a held one sent again. Only their ids can tell two that stay in the state apart."""
    earlier = held["doing"]
    if "event" not in doing or any(doing[key] != earlier.get(key) for key in ("event", "fields")):
        return False
    return bool(held["leaves"]) or "id" not in doing or "id" not in earlier
