"""Who is in a team, and which tools each member's model is offered."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard, cast

from callboard.agents.toolset import FinishTask, HandBack, HandOver, Toolset, Transfer
from callboard.base.errors import CallboardError
from callboard.core.node import Node, log, perform
from callboard.core.step import Scope
from callboard.journal.budget import Budget
from callboard.policies.guardrails import guardrails_of
from callboard.policies.remedies import Remedies
from callboard.tools.tool import ToolSource

if TYPE_CHECKING:
    from callboard.agents.agent import Agent

Listed = Mapping[Node, list[Node] | None]  # what each source of tools gave; None if it failed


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
    has_own = (
        Budget in child.policies
        or child.policies.get(Remedies, Remedies()) != Remedies()
        or any(g.on != {"tool"} for g in guardrails_of(child))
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
        *(HandOver(a, a.input_schema is not None) if _is_chat(a) else a for a in agent.sub_agents),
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
