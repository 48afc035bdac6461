"""What happened in a turn or a case, read from the journal."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from callboard.base.errors import Blocked
from callboard.base.values import jsonable
from callboard.journal import failures
from callboard.journal.entries import STEP_TYPES, Entry
from callboard.journal.views import Result
from callboard.patterns import Refined, Voted


class Made(NamedTuple):
    """A function that ran, or an agent that was called."""

    names: list[str]  # a renamed one has two
    arguments: Any


@dataclass(frozen=True)
class Observed:
    result: Result
    calls: list[Made]
    reached: list[str]  # the nodes that took the input and did not hand it back, in order
    case_data: Any = None  # of a procedure that is still under way

    @property
    def tools(self) -> list[str]:
        return [name for call in self.calls for name in call.names]

    @property
    def output(self) -> Any:
        return answer_in(self.result.output)

    @property
    def json(self) -> Any:
        return jsonable(self.output, "The output")


def answer_in(output: Any) -> Any:
    """A vote is judged by its winner, so that the same cases serve it and a single call."""
    while isinstance(output, Voted | Refined):
        output = output.output
    return output


def name_of(step: str) -> str:
    return re.sub(r"#\d+$", "", step.rpartition("/")[2])


def calls_in(entries: Sequence[Entry], made: Mapping[tuple[str, str], tuple[str, Any]]) -> list[Made]:
    """One that a rule or a person held back never started. One that raised `Blocked` did nothing."""
    calls: dict[tuple[str, str], list[Made]] = {}
    for entry in entries:
        data, place = entry.data, (entry.run_id, entry.path)
        if entry.kind == "failed" and isinstance(failures.rebuild(data["error"]), Blocked):
            del calls.get(place, [])[-1:]
        elif entry.kind == "request" and data["kind"] == "hand_over":  # which is made by asking
            calls[place] = [Made([name_of(entry.name)], data["payload"])]
        elif (
            entry.kind == "started"
            and STEP_TYPES[data["type"]].counted
            and (entry.scope or data["type"] == "tool")
        ):
            name = name_of(entry.name)
            own, arguments = made.get(place, (name, data.get("input")))
            calls.setdefault(place, []).append(Made(list(dict.fromkeys([name, own])), arguments))
    return [call for tries in calls.values() for call in tries]


def reached_in(entries: Sequence[Entry], root: str) -> list[str]:
    reached: list[str] = []
    speaker = None
    for entry in entries:
        data, name = entry.data, name_of(entry.name)
        if "~" in entry.path:  # guardrails and remedies
            continue
        if entry.kind == "started" and data["type"] == "model":
            speaker = data["agent"]
            if speaker not in reached:  # it holds the conversation since an earlier turn
                reached.append(speaker)
        elif entry.kind == "started":
            reached.append(name)
        elif entry.kind == "finished" and "handed_back" in data:
            reached = [each for each in reached if each != name]
        elif entry.kind == "finished" and data["type"] == "transfer" and "to" in data:
            is_downward = name == data["to"]
            reached = [*(each for each in reached if is_downward or each != speaker), data["to"]]
    return [name for name in reached if name != root]
