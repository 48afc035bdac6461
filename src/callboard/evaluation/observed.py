"""What happened in a turn or a case, read from the journal."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from callboard.base.values import jsonable
from callboard.journal.entries import STEP_TYPES, Entry
from callboard.journal.views import Result
from callboard.patterns import Refined, Voted


@dataclass(frozen=True)
class Observed:
    result: Result
    tools: list[str]  # the functions that ran, and the agents that were called
    reached: list[str]  # the nodes that took the input and did not hand it back, in order
    case_data: Any = None  # of a procedure that is still under way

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


def tools_in(entries: Sequence[Entry], own_names: Mapping[tuple[str, str], str]) -> list[str]:
    """A call that was refused, or still waits for approval, never started. A renamed one is there twice."""
    tools: list[str] = []
    for entry in entries:
        if entry.kind != "started":
            continue
        if STEP_TYPES[entry.data["type"]].counted and (entry.scope or entry.data["type"] == "tool"):
            name = name_of(entry.name)
            tools += dict.fromkeys([name, own_names.get((entry.run_id, entry.path), name)])
    return tools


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
