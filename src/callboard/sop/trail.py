"""A case's audit trail: its moves, and all that people decided on the way. It is read from the journal."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from callboard.core.requests import asked_again
from callboard.journal.effects import is_under
from callboard.journal.entries import Entry, node_name
from callboard.journal.records import EffectRecord, Run
from callboard.policies.polls import SEAT
from callboard.sop.holding import GATE, made_under
from callboard.sop.reading import Json
from callboard.sop.snapshot import cause_of, trigger_of


class Transition(BaseModel):
    """One row of an audit trail. In JSON, `from_` is "from"."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True, defer_build=True)

    time: float
    from_: str | None = Field(alias="from")  # None as the case opens
    to: str | None  # None for an attempt that failed the run
    rule: str  # such as "next", "event resolved", "after 72h" or "choice billing"; or "approved", "cancelled"
    actor: str | None = None
    reason: str | None = None
    result: Any = None  # of the action
    action: str | None = None
    guard: str | None = None
    fields: dict[str, Any] = {}  # what the input, the event or the rule set
    error: str | None = None
    id: str | None = None  # the sender's, for the event
    path: str = ""  # of the procedure in its run
    is_move: bool = True  # or else it tells what happened while the case stood in its state
    values: dict[str, Any] = {}  # what was asked, answered or changed; for a move, what an approver edited


@dataclass
class _Begun:
    """A move that has no row yet."""

    case: str
    doing: Json
    edits: list[Json]


@dataclass
class _Answered:
    """A step's latest answer, which validation may yet refuse or change."""

    title: str
    row: Transition | None
    edit: Json | None = None


class Trail:
    def __init__(self, run: Run, entries: list[Entry], mail: list[Json], effects: list[EffectRecord]) -> None:
        """`effects` are needed only of a run that was cancelled."""
        self.rows: list[Transition] = []
        self._run, self._effects = run, effects
        self._cancel = {key: value for body in mail for key, value in body.get("cancel", {}).items()}
        # What was done to the run from outside, each after the entry `seq`.
        self._acts = [body["resumed"] | {"rule": "resumed"} for body in mail if "resumed" in body]
        self._acts += [fork | {"rule": "forked"} for fork in entries[0].data.get("forks", ())]
        self._answered: dict[str, _Answered] = {}  # by path
        self._states: dict[str, str] = {}  # by the path of each case
        self._ended: set[str] = set()
        self._is_cancelling = False
        self._begun: dict[str, _Begun] = {}
        self._open: dict[str, Entry] = {}  # by the path of its step, each request that has no row yet
        self._calls: dict[str, Entry] = {}  # by path, each function's latest start
        for entry in entries:
            self._read(entry)
            for act in [act for act in self._acts if act["seq"] <= entry.seq]:
                self._from_outside(act)

    def add_verdict(self, record: EffectRecord) -> None:
        """An effect that was settled from outside its run has no entry."""
        if (verdict := record.verdict) and (case := self._case_of(record.path)):
            place = sum(row.time <= verdict["at"] for row in self.rows)
            state = next((row.to for row in reversed(self.rows[:place]) if row.path == case and row.to), None)
            values = {"arguments": record.arguments, "answer": verdict["value"]}
            self._note(verdict["at"], case, "settled", verdict, action=record.tool, values=values)
            self.rows.insert(place, self.rows.pop().model_copy(update={"from_": state, "to": state}))

    def _from_outside(self, act: Json) -> None:
        path = act.get("path") or min(self._states.keys() - self._ended, key=len, default="")
        if self._case_of(path) is None:  # its case may be yet to open
            return
        self._acts.remove(act)
        edit = act.get("edit", {})
        if path == self._run.root and "input" in edit:
            self.rows[0] = self.rows[0].model_copy(update={"actor": act["by"]})
        values = {"run_id": act["run_id"], "step": path, **edit} if "edit" in act else {}
        self._note(act["at"], path, act["rule"], act, values=values)

    def _case_of(self, path: str) -> str | None:
        return max((case for case in self._states if is_under(path, case)), key=len, default=None)

    def _note(self, time: float, path: str, rule: str, who: Any, **more: Any) -> None:
        if (case := self._case_of(path)) is not None:
            row = {"from": self._states[case], "to": self._states[case], "path": case, "is_move": False}
            row |= {"actor": who.get("by") or who.get("actor"), "reason": who.get("reason")}
            self.rows.append(Transition(time=time, rule=rule, **row, **more))  # type: ignore[arg-type]

    def _read(self, entry: Entry) -> None:
        data, kind, path = entry.data, entry.kind, entry.path
        if kind in ("request", "started", "failed") and (answered := self._answered.pop(path, None)):
            self._follow_up(answered, entry)
        if data.get("type") == "move":
            self._move(entry)
        elif data.get("type") == "sop" and kind == "finished":
            self._ended.add(path)
        elif kind == "request" and "assignees" in data.get("terms", ()):  # its seats tell of it
            earlier = [request for at, request in self._open.items() if is_under(at, path)]
            self._withdraw(entry.at, earlier, {"reason": "Another request took its place."})
        elif kind == "request" and data["kind"] != GATE:
            if (other := self._open.get(path)) and other.data["id"] != data["id"]:
                self._withdraw(entry.at, [other], {"reason": "Another request took its place."})
            self._open[path] = entry
        elif kind == "escalated" and (request := self._open.get(path)):
            rule, who = ("reassigned", data) if "by" in data else ("escalated", {"by": "deadline"})
            self._about(entry.at, request, rule, who, assignee=data["assignee"])
            now: Any = request.data | {"assignee": data["assignee"]}
            self._open[path] = dataclasses.replace(request, data=now)
        elif kind == "answer" and path in self._open and (SEAT in entry.name or not _is_decision(entry)):
            request, count = self._open.pop(path), len(self.rows)
            edit = self._answer(entry, request)
            self._answered[path] = _Answered(request.data["title"], next(iter(self.rows[count:]), None), edit)
        elif kind == "started" and "input" in data:
            self._calls[path] = entry
        elif "undoes" in data and (call := self._calls.get(data["undoes"][0])):
            tool = call.data.get("tool", node_name(call.name))
            values = {"arguments": call.data.get("arguments", call.data["input"])}
            moves = [b.doing for b in self._begun.values() if is_under(call.path, b.case)]
            who = self._cancel if self._is_cancelling or not moves else moves[-1]
            self._note(entry.at, call.path, "undone", who, action=tool, values=values)
        elif kind == "started" and path.startswith("~undo"):
            self._is_cancelling = True
        elif kind == "ended" and data["status"] == "cancelled":
            self._cancelled(entry)

    def _move(self, entry: Entry) -> None:
        data, case = entry.data, entry.scope
        if "doing" in data:
            doing = data["doing"]
            self._begun.setdefault(entry.path, _Begun(case, doing, []))
            if "tick" not in doing:  # it has closed the gate, and with it the state's decision
                asked = filter(_is_decision, self._open.values())
                decisions = [request for request in asked if self._case_of(request.path) == case]
                if "choice" in doing:  # the move's own row tells of it
                    self._open = {path: e for path, e in self._open.items() if e not in decisions}
                else:
                    self._withdraw(entry.at, decisions, cause_of(doing))
        elif entry.kind == "failed":
            doing = self._begun[entry.path].doing if entry.path in self._begun else {}
            row = doing | {"from": entry.name.partition(":")[2], "to": None, "error": data["error"]["text"]}
            row |= {"rule": trigger_of(doing), "time": entry.at, "path": case}
            self.rows.append(Transition.model_validate(row))
        elif entry.kind == "finished" and "made" in (row := data["output"]):
            self._abandon(entry.at, entry.path, row, row["made"])
        elif entry.kind == "finished":
            row, begun = data["output"], self._begun.pop(entry.path, None)
            values = {"edits": begun.edits} if begun and begun.edits else {}
            self._states[case] = row["to"]
            if row["rule"] != "start" or self._run.state is None or case == self._run.root:
                self.rows.append(Transition(time=entry.at, path=case, values=values, **row))
            if late := row.get("passed_over"):
                who = {"actor": late.get("actor"), "reason": "The case had moved on when it arrived."}
                self._note(entry.at, case, "withdrawn", who, values=_told(late))

    def _abandon(self, time: float, path: str, who: Any, made: list[Json]) -> None:
        """One row for a move and the request that it waited on, and one more for each further request."""
        told = _told(self._begun.pop(path).doing) | ({"made": made} if made else {})
        requests = [request for at, request in self._open.items() if is_under(at, path)]
        if requests:
            self._withdraw(time, requests, who, **told)
        else:
            self._note(time, path, "withdrawn", who, values=told)
        self._ended |= {case for case in self._states if is_under(case, path)}
        self._begun = {at: begun for at, begun in self._begun.items() if not is_under(at, path)}

    def _withdraw(self, time: float, requests: list[Entry], who: Any, **values: Any) -> None:
        for request in requests:
            self._about(time, self._open.pop(request.path), "withdrawn", who, **values)

    def _about(self, time: float, request: Entry, rule: str, who: Any, **values: Any) -> None:
        payload = request.data["payload"]
        payload = payload if isinstance(payload, dict) else {} if payload is None else {"proposal": payload}
        shown = {name: payload[name] for name in _SHOWN if payload.get(name) is not None}
        asked: Json = {} if "tool" in payload else {"request": request.data["title"]}
        asked |= {"assignee": request.data["assignee"]} if SEAT in request.name else {}
        self._note(time, request.path, rule, who, action=payload.get("tool"), values=asked | shown | values)

    def _answer(self, entry: Entry, request: Entry) -> Json | None:
        """Gives the edit that it made, if any."""
        data, kind, payload = entry.data, request.data["kind"], request.data["payload"]
        value, time = data["value"], data["at"]
        if why := data.get("uncounted"):
            rule, answer = ("withdrawn", {}) if why == "withdrawn" else ("uncounted", {"answer": value})
            self._about(time, request, rule, {"by": data["by"], "reason": _UNCOUNTED[why]}, **answer)
        elif data.get("expired"):
            answer = {"answer": value} if data["expired"] == "default" else {}
            self._about(time, request, "expired", {"by": "deadline"}, **answer)
        elif kind not in ("approval", "correction"):
            rule = {"unknown_outcome": "settled", "diverged": "diverged"}.get(kind, "answered")
            self._about(time, request, rule, data, answer=value)
        elif isinstance(value, bool):
            self._about(time, request, "approved" if value else "rejected", data)
        else:
            edit = value["edit"] if isinstance(value, dict) and value.keys() == {"edit"} else value
            name = next((name for name in _SHOWN if name in payload), "proposal")
            self._about(time, request, "edited", data, **{name: edit, "before": payload.get(name)})
            told = {"by": data["by"], "tool": payload.get("tool"), name: edit}
            for path, begun in self._begun.items():
                begun.edits += [told] if is_under(entry.path, path) else []
            return told
        return None

    def _follow_up(self, answered: _Answered, entry: Entry) -> None:
        """A move's row lists only the edits that its action was given, as it was given them."""
        edit, problem = answered.edit, None
        if entry.kind == "request":
            asked, found, why = entry.data["title"].rpartition(_REFUSED)
            problem = why.removesuffix(")") if found and asked in answered.title else None
        if problem is not None:
            refused = {"rule": "refused", "error": problem}
            self.rows = [row.model_copy(update=refused) if row is answered.row else row for row in self.rows]
        if problem is not None or (entry.kind == "failed" and entry.path not in self._calls):
            for begun in self._begun.values():
                begun.edits = [other for other in begun.edits if other is not edit]
        elif entry.kind == "request" and edit and edit["tool"] and "edits" in (entry.data["payload"] or ()):
            now = entry.data["payload"]["arguments"]
            edit["arguments"] = {name: now.get(name, value) for name, value in edit["arguments"].items()}

    def _cancelled(self, entry: Entry) -> None:
        who = {"by": entry.data.get("by"), "reason": "The case was cancelled."}
        while self._begun:
            path = next(iter(self._begun))
            self._abandon(entry.at, path, who, made_under(path, self._effects))
        self._withdraw(entry.at, list(self._open.values()), who)
        for case in [case for case in self._states if case not in self._ended]:
            self._note(entry.at, case, "cancelled", who | {"reason": self._cancel.get("reason")})


_REFUSED = asked_again("", "").removesuffix(")")
_SHOWN = ("arguments", "proposal", "draft", "case")
_UNCOUNTED = {
    "withdrawn": "The other votes settled it.",
    "late": "It was settled when this vote arrived.",
    "repeated": "One person counts once.",
}


def _is_decision(entry: Entry) -> bool:
    return entry.name.partition("~")[0] == "decision" and entry.scope.endswith(":wait")


def _told(doing: Json) -> Json:
    """What set off a move that was never made."""
    told = {"rule": trigger_of(doing)} | {key: doing.get(key) for key in ("actor", "reason", "fields", "id")}
    return {"move": {name: value for name, value in told.items() if value}}
