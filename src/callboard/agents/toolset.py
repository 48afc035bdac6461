"""The tools that a model is offered, with those that Callboard adds itself.

Those that pass control only write a decision into their outcome, which the loop then acts on.
"""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import PydanticUserError, create_model

from callboard.base.errors import CallboardError
from callboard.base.signature import schema_of
from callboard.base.values import adapter, digest, dumps
from callboard.core.node import Node
from callboard.core.state import RESERVED
from callboard.core.step import Step
from callboard.journal.entries import StepType
from callboard.memory.tokens import estimate
from callboard.models import ToolSpec
from callboard.policies.approval import Approval, Need


class Shape:
    """A type with fields is used as it is. Any other is wrapped, as in `{"result": ...}`."""

    def __init__(self, annotation: Any, key: str, what: str) -> None:
        try:
            if isinstance(annotation, dict):
                raise TypeError("it is a dict")
            self.own_schema = schema_of(annotation)
        except (PydanticUserError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise CallboardError(f"{what} must be a type, such as a Pydantic model ({cause}).") from None
        self.key = None if "properties" in self.own_schema else key
        fields: dict[str, Any] = {key: annotation}
        self._type = create_model(key, **fields) if self.key else annotation
        self.schema = schema_of(self._type) if self.key else self.own_schema

    def parse(self, arguments: dict[str, Any], context: Any = None) -> Any:
        value = adapter(self._type).validate_json(dumps(arguments), context=context)
        return getattr(value, self.key) if self.key else value

    def checked(self, arguments: dict[str, Any], context: Any) -> Any:
        """As the model wrote it, since the loop converts it, and a validator must not do so twice."""
        self.parse(arguments, context)
        return arguments[self.key] if self.key else arguments


SPEAKER = RESERVED + "speaker"


class Control(Node):
    kind: StepType = "transfer"


class HandOver(Control):
    """A chat sub-agent, as a tool of its parent."""

    def __init__(self, agent: Node, takes_fields: bool) -> None:
        self._agent, self._takes_fields = agent, takes_fields
        self.policies = {Approval: approval} if (approval := agent.policy(Approval)) else {}
        self.name, self.description = agent.name, agent.description

    @property
    def parameters(self) -> dict[str, Any]:
        return self._agent.parameters

    def parse(self, arguments: dict[str, Any], context: Any) -> Any:
        if not self._takes_fields:  # it will read the conversation, so any request will do
            return arguments.get("request", "")
        return self._agent.parse(arguments, context)

    async def execute(self, step: Step, input: Any) -> str:
        return _pass_conversation(step, self.name)


class Transfer(Control):
    """How a chat sub-agent lets go of the conversation."""

    name = "transfer_to_agent"

    def __init__(self, ancestors: Sequence[Node], peers: Sequence[Node]) -> None:
        self._names = [agent.name for agent in (*ancestors, *peers)]
        self._approvals = {peer.name: peer.policy(Approval) for peer in peers}
        self.policies = {Approval: Approval(self._need)}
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

    async def _need(self, step: Step, input: dict[str, str]) -> Need:
        # A peer's rule is about an input that this call does not have, so any rule at all means asking.
        approval = self._approvals.get(input["agent_name"])
        return approval is not None and (approval.rule if isinstance(approval.rule, Need) else True)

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
        step.marks["gives_up"] = True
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
        return self._shape.checked(arguments, context)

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
    step.marks["to"] = name
    if step.shared:
        step.state_to_save = lambda: step.execution.write_state({SPEAKER: dumps(name)})
    return f"{name} now has the conversation."


class Toolset:
    """Nodes under names that every provider accepts."""

    def __init__(self, owner: str, nodes: list[Node], generated: list[Node]) -> None:
        self._by_wire_name: dict[str, Node] = {}
        for node in nodes:
            if self._by_wire_name.setdefault(wire_name(node), node) is not node or nodes.count(node) > 1:
                raise CallboardError(f"{owner} has two tools or sub-agents named {node.name!r}. Rename one.")
        reader = ReadResult()
        for node in [*generated, reader]:
            while node.name in self._by_wire_name:  # the user's own tool keeps the name
                node.name += "_"
            self._by_wire_name[node.name] = node
        specs = [
            ToolSpec(name, _description(name, n), n.parameters) for name, n in self._by_wire_name.items()
        ]
        self.specs, self.reader = tuple(specs[:-1]), specs[-1]
        self.tokens = sum(estimate(spec.name + spec.description + dumps(spec.parameters)) for spec in specs)

    def wire_name(self, name: str) -> str:
        return next((wire for wire, node in self._by_wire_name.items() if node.name == name), name)

    def find(self, name: str) -> Node | None:
        """By the name that the model was given, or else by the node's own."""
        nodes = self._by_wire_name
        return nodes.get(name) or next((node for node in nodes.values() if node.name == name), None)


def wire_name(node: Node) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", node.name):
        return node.name
    # The hash keeps 退款 and 售后 apart, and does not depend on their order.
    readable = re.sub(r"[^A-Za-z0-9]+", "_", node.name).strip("_")[:40]
    return "_".join(
        filter(None, ["agent" if node.kind != "tool" else "tool", readable, digest(node.name, length=6)])
    )


def _description(wire_name: str, node: Node) -> str:
    return node.description if wire_name == node.name else f"{node.name}: {node.description}".rstrip(": ")
