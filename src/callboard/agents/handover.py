"""The tools that Callboard gives to agents itself.

Those that pass control only write a decision into their outcome, which the loop then acts on.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from callboard.agents.shapes import Shape
from callboard.core.approval import Gate
from callboard.core.node import Node
from callboard.core.state import RESERVED
from callboard.core.step import Step
from callboard.core.values import dumps

if TYPE_CHECKING:
    from callboard.agents.agent import Agent

SPEAKER = RESERVED + "speaker"


class Control(Node):
    kind = "transfer"


class HandOver(Control):
    """A chat sub-agent, as a tool of its parent."""

    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self.name, self.description = agent.name, agent.description

    @property
    def parameters(self) -> dict[str, Any]:
        return self._agent.parameters

    def parse(self, arguments: dict[str, Any], context: Any) -> Any:
        if self._agent.input_schema is None:  # it will read the conversation, so any request will do
            return arguments.get("request", "")
        return self._agent.parse(arguments, context)

    async def needs_approval(self, step: Step, input: Any) -> Gate:
        return await self._agent.needs_approval(step, input)

    async def execute(self, step: Step, input: Any) -> str:
        return _pass_conversation(step, self.name)


class Transfer(Control):
    """How a chat sub-agent lets go of the conversation."""

    name = "transfer_to_agent"

    def __init__(self, ancestors: Sequence["Agent"], peers: Sequence["Agent"]) -> None:
        self._names = [agent.name for agent in (*ancestors, *peers)]
        self._peers = {peer.name: peer for peer in peers}
        self.description = " ".join(
            [
                f"When the user wants something that is not your job, hand back to {ancestors[0].name}.",
                *(f"Or to {peer.name}: {peer.description}" for peer in peers),
            ]
        )

    @property
    def parameters(self) -> dict[str, Any]:
        name = {"type": "string", "enum": self._names}
        return {"type": "object", "properties": {"agent_name": name}, "required": ["agent_name"]}

    def parse(self, arguments: dict[str, Any], context: Any) -> dict[str, str]:
        if arguments.get("agent_name") not in self._names:
            raise ValueError(f"agent_name must be one of {', '.join(self._names)}")
        return {"agent_name": arguments["agent_name"]}

    async def needs_approval(self, step: Step, input: dict[str, str]) -> Gate:
        # A peer's rule is about an input that this call does not have, so any rule at all means asking.
        peer = self._peers.get(input["agent_name"])
        return peer is not None and (peer.approval if isinstance(peer.approval, Gate) else True)

    async def execute(self, step: Step, input: dict[str, str]) -> str:
        return _pass_conversation(step, input["agent_name"])


class HandBack(Control):
    """How a task agent gives up. Control always goes to its caller, whatever name the model gives."""

    name = "transfer_to_agent"
    description = "Give this task up, because the user now wants something else."

    @property
    def parameters(self) -> dict[str, Any]:
        return {"type": "object", "properties": {"agent_name": {"type": "string", "default": "parent"}}}

    def parse(self, arguments: dict[str, Any], context: Any) -> dict[str, Any]:
        return {}

    async def execute(self, step: Step, input: Any) -> str:
        step.extra["gives_up"] = True
        return "Handed back."


class FinishTask(Control):
    name = "finish_task"
    description = "Finish the task, with its result."
    kind = "finish"

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    @property
    def parameters(self) -> dict[str, Any]:
        return self._shape.schema

    def parse(self, arguments: dict[str, Any], context: Any) -> Any:
        return self._shape.parse(arguments, context)

    async def execute(self, step: Step, input: Any) -> Any:
        return input


class ReadResult(Node):
    """Offered only while the prompt holds a result that was clipped."""

    name = "read_result"
    description = "Read another page of a result that was too long to show."
    kind = "page"
    repeatable = True

    @property
    def parameters(self) -> dict[str, Any]:
        fields = {"id": {"type": "string"}, "page": {"type": "integer", "minimum": 1}}
        return {"type": "object", "properties": fields, "required": ["id", "page"]}

    def parse(self, arguments: dict[str, Any], context: Any) -> tuple[str, int]:
        return str(arguments.get("id")), int(str(arguments.get("page", 1)))

    async def execute(self, step: Step, input: tuple[str, int]) -> str:
        page: str = step.caller.page(*input)
        return page


def _pass_conversation(step: Step, name: str) -> str:
    step.extra["to"] = name
    if step.shared:
        step.state_to_save = lambda: step.execution.write_state({SPEAKER: dumps(name)})
    return f"{name} now has the conversation."
