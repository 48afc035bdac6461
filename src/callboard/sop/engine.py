"""Taking one case as far as it can go.

A waiting case has one open request, its gate. Events, timers, decisions and migrations all answer that
request, by compare-and-set, so whatever races, exactly one of them moves the case.
"""

import contextlib
from typing import TYPE_CHECKING, Any

from callboard.base.errors import CallboardError, Parked
from callboard.core.node import perform
from callboard.core.requests import Asking
from callboard.core.step import Scope, Step
from callboard.journal.entries import Entry
from callboard.sop import guards
from callboard.sop.moves import Move, chosen, decision, judge, take
from callboard.sop.reading import Json
from callboard.sop.snapshot import Snapshot

if TYPE_CHECKING:
    from callboard.sop.procedure import SOP

GATE = "event"
_NO_ANSWER: Json = {"not": {}}  # so that `answer` cannot get round what `send` checks


class Engine:
    at: Snapshot

    def __init__(self, sop: "SOP", step: Step) -> None:
        self._sop, self._step, self._execution = sop, step, step.execution
        self._scope = Scope(self._execution, step.path, [], step.inherited, step)

    async def run(self, input: Any) -> Snapshot:
        await self._load(input)
        while not self._state.get("final"):
            if self.at.doing is None:
                doing = await self._mended() or self._at_once() or await self._wait()
                self._save(doing=doing, seq=self._execution.run.seq)
            await self._move()
        return self.at

    @property
    def _definition(self) -> Json:
        return self._pinned(self.at.version).entries[0].data["output"]  # type: ignore[no-any-return]

    @property
    def _state(self) -> Json:
        return self._definition["states"][self.at.state]  # type: ignore[no-any-return]

    def _pinned(self, version: str, definition: Json | None = None) -> Step:
        note = self._step.aside(f"definition:{version}", "value")
        if definition is not None and not note.entries:
            note.write("note", output=definition)
        return note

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

    async def _load(self, input: Any) -> None:
        step, sop = self._step, self._sop
        began = next((entry.data for entry in step.entries if "version" in entry.data), None)
        if began is None:
            case = sop._open(input)
            self.at = Snapshot(sop.name, sop._version, sop._scale())
            step.start(sop=sop.name, version=self.at.version, scale=self.at.scale)
            self._pinned(sop._version, sop._definition)
            row = {"from": None, "to": sop._definition["initial"], "rule": "start", "fields": case}
            row["actor"] = self._execution.run.user
            first = self._scope.step("0:start", Move.kind).finish(row)
            self.at = self.at.after(row, first.at)
        elif saved := self._execution.run.cases.get(step.path):
            self.at = Snapshot(**saved)
        else:  # a copy of a run, or a finished case that is entered again
            self.at = Snapshot(began["sop"], began["version"], began["scale"])
            for entry in await self._entries(step.path):
                if entry.data["type"] == Move.kind and entry.kind == "finished":
                    self.at = self.at.after(entry.data["output"], entry.at).but(seq=entry.seq)
                elif "doing" in entry.data:
                    self.at = self.at.but(doing=entry.data["doing"])
                elif entry.data["type"] == "wait" and entry.kind in ("started", "finished"):
                    self.at = self.at.but(gate=self.at.move if entry.kind == "started" else None)
        if step.started is None:
            step.start()
        self._save()
        if self.at.doing is not None:
            entries = await self._entries(step.path, after=self.at.seq)
            self._scope = Scope(self._execution, step.path, entries, step.inherited, step)

    def _holds(self, way: Json, fields: Json | None = None) -> bool:
        return guards.holds(way.get("when"), self.at.case | (fields or {}), self._definition["unset"])

    def _first(self, ways: list[Json], fields: Json | None = None) -> int | None:
        return guards.first(ways, self.at.case | (fields or {}), self._definition["unset"])

    async def _mended(self) -> Json | None:
        """A case that its own definition failed has no gate, so its migration comes by mail."""
        execution = self._execution
        has_gate = self.at.request in execution.open_requests or self.at.request in execution.answers
        if has_gate or not (execution.run.inbox and self._step.count("retry")):
            return None
        here = [self._step.path, self.at.move]
        mail = await execution.store.mail(execution.run.id)
        return next((self._heard(body) for body in reversed(mail) if body.get("case") == here), None)

    def _at_once(self) -> Json | None:
        if self.at.gate is not None:
            return None
        index = self._first(self._state.get("next", []))
        if index is None and "judge" not in self._state:
            return None
        if (moves := self.at.automatic) >= self._definition["max_moves"]:
            self._save(automatic=0)  # whoever resumes it allows as many again
            raise CallboardError(
                f"{self.at.sop} made {moves} moves without waiting, and is in {self.at.state}. "
                "Look for a loop in its audit trail, or raise max_moves."
            )
        return {"rule": "judge"} if index is None else {"rule": "next", "way": index}

    async def _wait(self) -> Json:
        """What moves the case next. If nothing does yet, it parks."""
        state = self._state
        if self.at.gate is None:
            self._save(gate=self.at.move)
            self._gate().start(state=self.at.state)
        self._save(deadline=self._deadline())
        gate = self._gate()
        payload = {"state": self.at.state, "events": state["events"], "unset": self._definition["unset"]}
        asking = Asking(gate, GATE, f"{self.at.sop} waits in {self.at.state}", _NO_ANSWER, payload)
        while True:
            times = self.at.times(state)
            try:
                answer = asking.answer()
            except Parked:
                waits = [Parked([asking.id], min(times.values(), default=None))]
                self._save(request=asking.id, due=waits[0].wake_at)
            else:
                gate.finish(None)
                return self._heard({"actor": answer.by, "reason": answer.reason} | answer.value)
            message, until = None, self._execution.now()
            try:
                if decided := await self._decision(gate):
                    message, until = decided
            except Parked as parked:
                waits.append(parked)
            rule = min(times, key=times.__getitem__, default=None)
            if rule is not None and times[rule] <= until:
                index = self._first(state["timers"][rule]["ways"])
                if index is None:  # its guard lets it pass
                    self._save(timers=self.at.timers | {rule: self._next_time(rule)})
                    continue
                message = {"rule": rule, "way": index, "actor": "timer"}
                if "to" not in state["timers"][rule]["ways"][index]:
                    return message | {"tick": True}
            if message is None:
                together = Parked.together(waits)
                self._save(due=together.wake_at)
                raise together
            await asking.settle(message)

    def _deadline(self) -> float | None:
        """When the first of the state's timers that applies to this case falls."""
        for rule, time in sorted(self.at.but(timers={}).times(self._state).items(), key=lambda pair: pair[1]):
            with contextlib.suppress(guards.GuardError):
                if self._first(self._state["timers"][rule]["ways"]) is not None:
                    return time
        return None

    def _gate(self) -> Step:
        # Its entries need no reading: the answer is taken once, together with the move that it begins.
        return Step(self._scope, f"{self.at.gate}:{self.at.state}:wait", "wait", [])

    async def _decision(self, gate: Step) -> tuple[Json, float] | None:
        rule = self._state.get("decide", {})
        choices = rule.get("choices", {}).items()
        if not (legal := [label for label, way in choices if self._holds(way, chosen(rule, label))]):
            if rule and not (self._state["events"] or self.at.times(self._state)):
                raise CallboardError(f"No choice is legal in {self.at.state}: every guard refuses this case.")
            return None
        scope = Scope(self._execution, gate.path, await self._entries(gate.path), gate.inherited)
        step = scope.step("decision", "ask")
        withdrawn = await self._withdrawn() if rule["assign"] and not step.entries else []
        return await decision(step, rule, legal, self.at, withdrawn)

    async def _withdrawn(self) -> list[Entry]:
        """What the last gate holds, if the last move was an event that left the case in its state."""
        # A gate ends with the last entry before the move that it begins.
        entries = await self._entries(self._step.path, after=max(self.at.seq - 1, 0))
        ended = {entry.data["type"]: entry for entry in entries if entry.kind == "finished"}
        row = ended[Move.kind].data["output"] if ended.keys() >= {"wait", Move.kind} else {}
        if row.get("stays") and row["rule"].startswith("event "):
            return await self._entries(f"{self._step.path}/{ended['wait'].name}")
        return []

    def _next_time(self, rule: str) -> float | None:
        """After downtime a recurring timer starts afresh, and does not make up for what it missed."""
        timer, now = self._state["timers"][rule], self._execution.now()
        period = timer["seconds"] / self.at.scale
        regular = self.at.times(self._state)[rule] + period
        return None if not timer["repeats"] else regular if regular > now else now + period

    def _heard(self, message: Json) -> Json:
        if "definition" in message:
            self._pinned(message["version"], message["definition"])
        return {key: value for key, value in message.items() if key not in ("definition", "case")}

    async def _move(self) -> None:
        doing = self.at.doing
        assert doing is not None
        step = self._scope.step(f"{self.at.move}:{self.at.state}", Move.kind)
        try:
            row = await perform(Move(doing, lambda move, scope: self._work(doing, move, scope)), step, None)
        except Parked as parked:
            # While a timer's action waits for a person, the case still accepts its next event.
            request = self.at.request if "tick" in doing else None
            if request is None or request in self._execution.answers:
                raise
            raise Parked.together([parked, Parked([request])]) from None
        assert step.outcome is not None
        self.at = self.at.after(row, step.outcome.at)
        self._save()

    async def _work(self, doing: Json, move: Step, scope: Scope) -> Json:
        state, case, actions = self._state, self.at.case, self._sop._actions
        row = {"from": self.at.state, **{k: v for k, v in doing.items() if k not in ("way", "tick")}}
        if "version" in doing:
            then = self._pinned(doing["version"]).entries[0].data["output"]["states"][doing["to"]]
            return row | {"rule": "migration", "stays": True, "timers": self.at.timers_under(state, then)}
        if "event" in doing:
            way, row = self._event(row)
        elif "choice" in doing:
            label = row.pop("choice")
            way = state["decide"]["choices"][label]
            row |= {"rule": f"choice {label}", "fields": chosen(state["decide"], label)}
        elif doing["rule"] == "judge":
            way, said = await judge(state["judge"], case, self._holds, actions, move, scope)
            row |= said | {"automatic": True}
        elif doing["rule"] == "next":
            way, row["automatic"] = state["next"][doing["way"]], True
        else:
            way = state["timers"][doing["rule"]]["ways"][doing["way"]]
        if "when" in way:
            row["guard"] = way["when"]
        row = await take(way, row | ({"timer": None} if "tick" in doing else {}), case, actions, move, scope)
        return row | ({"timer": self._next_time(doing["rule"])} if "tick" in doing else {})

    def _event(self, row: Json) -> tuple[Json, Json]:
        """The sender checked the guards, but a recurring action may have changed the case since."""
        name = row.pop("event")
        ways, row["rule"] = self._state["events"][name]["ways"], f"event {name}"
        try:
            if (index := self._first(ways, row["fields"])) is not None:
                return ways[index], row
            problem = "The case changed as this event arrived, and its guard no longer holds."
        except guards.GuardError as error:
            problem = str(error)
        return {}, row | {"fields": {}, "error": problem}
