"""The remedy that asks a model to make the best of unfinished work."""

from dataclasses import dataclass
from typing import Any

from callboard.agents.agent import Agent
from callboard.agents.loop import Invocation
from callboard.core.node import Node, perform
from callboard.core.remedies import Incident, WrapUp
from callboard.core.screening import screen_output
from callboard.core.step import Step
from callboard.core.values import canonical, digest


@dataclass(frozen=True)
class LastAnswer(WrapUp):
    """One more model call, without tools, to answer from the work so far. The budget keeps it back."""

    instruction: str = "You must stop now. Answer from what you have so far, and say what is left undone."

    async def _give(self, node: Node, step: Step, input: Any, incident: Incident) -> Any:
        name = f"last:{digest(incident.reason, step.execution.resumed_at, length=6)}"
        if isinstance(node, Agent):
            return await Invocation(node, step, await step.enter(), input).last_answer(name, self.instruction)
        schema = None if node.output_type in (Any, str) else node.output_type
        writer = Agent("last_answer", instruction=self.instruction, output_schema=schema)
        brief = {
            "input": canonical(node.unbind(input)),
            "work_so_far": incident.output,
            "problem": incident.reason,
        }
        answer = await perform(writer, step.aside(name, writer.kind, helper=True), brief)
        return await screen_output(
            node.supervision.guardrails if node.supervision else (), node, step, answer
        )
