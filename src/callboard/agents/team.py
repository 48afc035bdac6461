"""Who is in a team, and which tools each member's model is offered."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard, cast

from callboard.agents.handover import FinishTask, HandBack, HandOver, ReadResult, Transfer
from callboard.core.errors import CallboardError
from callboard.core.node import Node, log, perform
from callboard.core.step import Scope
from callboard.core.values import digest, dumps
from callboard.memory.tokens import estimate
from callboard.models import ToolSpec
from callboard.tools.source import ToolSource

if TYPE_CHECKING:
    from callboard.agents.agent import Agent

Listed = Mapping[Node, list[Node] | None]  # what each source of tools gave; None if it failed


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


@dataclass(frozen=True)
class Member:
    """An agent that can hold the conversation."""

    agent: "Agent"
    ancestors: tuple["Agent", ...]  # nearest first
    tools: Toolset
    guidance: str  # what its model is told about its place in the team


class Team:
    """An agent, and the chat agents below it, which take turns at one conversation."""

    def __init__(self, leader: "Agent", listed: Listed | None = None) -> None:
        self._leader, listed = leader, listed or {}
        self.members = {member.agent.name: member for member in _members(leader, (), listed, delegated=False)}
        self.has_chat_members = len(self.members) > 1
        # A task agent can give up only when there is a parent to take over.
        self.delegated = next(_members(leader, (), listed, delegated=True))
        tools = (tool for member in self.members.values() for tool in member.agent.tools)
        self.sources = list(dict.fromkeys(tool for tool in tools if isinstance(tool, ToolSource)))

    async def with_listed_tools(self, scope: Scope) -> "Team":
        listed: dict[Node, list[Node] | None] = {}
        for source in self.sources:
            step = scope.step(scope.unique(f"tools:{source.name}"), source.kind)
            step.inherited = step.inherited.for_helper()
            try:
                listed[source] = source.tools(await perform(source, step, {}))
            except CallboardError as error:
                if source in self._leader.tools:
                    raise
                listed[source] = None  # one specialist's outage must not silence the whole team
                log.warning("%s goes on without some tools. %s", self._leader.name, error)
        return Team(self._leader, listed)


def check_tree(agent: "Agent") -> None:
    if agent.mode == "task" and agent.sub_agents:
        raise CallboardError(
            f"{agent.name} is a task agent, and a task agent cannot have sub_agents. "
            f"Pass {agent.sub_agents[0].name} as a tool instead: tools=[{agent.sub_agents[0].name}]."
        )
    for child in filter(_is_chat, agent.sub_agents):
        if agent.mode == "single_turn":
            raise CallboardError(
                f"{agent.name} is single_turn, so it has no conversation to hand to the chat agent "
                f'{child.name}. Give {child.name} mode="single_turn".'
            )
        _check_shares_conversation(child, agent)
    if agent.router is not None:
        for label in agent.router.labels:
            target = next((child for child in agent.sub_agents if child.name == label), None)
            if target is None or list(target.parameters["properties"]) != ["request"]:
                raise CallboardError(
                    f"The router of {agent.name} has the label {label!r}, but each label must name "
                    "a sub-agent without an input_schema: a router can only pass the message on as it is."
                )
    seen: dict[str, Node] = {}
    for member in _tree(agent):
        # One specialist may serve two parents, but a chat agent must know whom to go back to.
        if member.name in seen and (seen[member.name] is not member or _is_chat(member)):
            raise CallboardError(f"The name {member.name!r} appears twice in the team of {agent.name}.")
        seen[member.name] = member


def _check_shares_conversation(child: "Agent", parent: "Agent") -> None:
    """A chat sub-agent is a speaker in its leader's invocation, and has none of its own to be limited."""
    supervision = child.supervision
    has_own = supervision is not None and (
        supervision.budget
        or any(supervision.remedies.values())
        or any(g.on != {"tool"} for g in supervision.guardrails)
    )
    if has_own or not child._history.is_default:
        raise CallboardError(
            f"{child.name} is a chat sub-agent, so it shares the conversation of {parent.name}. "
            "Put its budget, remedies, input and output guardrails, and Window, Summary or Relevant "
            f"on {parent.name}."
        )


def _tree(node: Node) -> Iterator[Node]:
    yield node
    for child in getattr(node, "sub_agents", ()):
        yield from _tree(child)


def _is_chat(node: Node) -> TypeGuard["Agent"]:
    return getattr(node, "mode", None) == "chat"


def _members(
    agent: "Agent", ancestors: tuple["Agent", ...], listed: Listed, delegated: bool
) -> Iterator[Member]:
    given = cast(tuple[Node, ...], agent.tools)
    nodes = [
        *(tool for tool in given if not isinstance(tool, ToolSource)),
        *(tool for source in given for tool in listed.get(source) or ()),
        *(tool for memory in agent._memories for tool in memory.tools),
        *(HandOver(a) if _is_chat(a) else a for a in agent.sub_agents),
    ]
    generated: list[Node] = []
    if ancestors:
        peers = [peer for peer in ancestors[0].sub_agents if _is_chat(peer) and peer is not agent]
        generated.append(Transfer(ancestors, peers))
    elif agent.mode == "task":
        generated += [FinishTask(agent._output), HandBack()] if delegated else [FinishTask(agent._output)]
    tools = Toolset(agent.name, nodes, generated)
    guidance = ""
    if agent.mode == "task":
        guidance = f"When the task is done, call {generated[0].name}. Plain text is a question to the user."
    if down := [source.name for source in given if listed.get(source, []) is None]:
        guidance = f"{guidance} Your tools from {', '.join(down)} are out of service now.".strip()
    yield Member(agent, ancestors, tools, guidance)
    for child in filter(_is_chat, agent.sub_agents):
        yield from _members(child, (agent, *ancestors), listed, delegated=False)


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
