"""Looking through any node: what it is made of, and what is doubtful in it."""

import itertools
import re
from collections.abc import Iterator

from callboard.agents.agent import Agent
from callboard.core.node import Node
from callboard.core.orchestration import Orchestration
from callboard.workflow.composite import ITSELF, Composite, Outline
from callboard.workflow.source import nodes_called

_FILLER = frozenset("a all an and any about for of on or the to with 的 和 与 及 了".split())  # noqa: SIM905
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")  # a Chinese character counts as a word


def outline_of(node: Node) -> Outline:
    if isinstance(node, Composite):
        return node.outline()
    if isinstance(node, Agent):
        return _team_outline(node)
    called = nodes_called(node) if isinstance(node, Orchestration) else []
    parts = {f"{number}": part for number, part in enumerate(called)}
    return Outline(parts, [(ITSELF, key, "calls") for key in parts])


def _team_outline(agent: Agent) -> Outline:
    outline = Outline(warnings=list(_description_warnings(agent)))
    tools = [(tool, "tool") for tool in agent.tools if isinstance(tool, Node)]
    members = [(member, getattr(member, "mode", "delegates")) for member in agent.sub_agents]
    for number, (part, label) in enumerate(tools + members):
        outline.parts[f"{number}"] = part
        outline.arrows.append((ITSELF, f"{number}", label))
    return outline


def walk(root: Node) -> Iterator[tuple[Node, Outline]]:
    """Each node at or below the root, once."""
    seen, pending = {id(root): root}, [root]
    while pending:
        node = pending.pop()
        outline = outline_of(node)
        yield node, outline
        new = {id(part): part for part in outline.parts.values() if id(part) not in seen}
        seen |= new
        pending += reversed(new.values())


def _description_warnings(agent: Agent) -> Iterator[str]:
    described = [member for member in agent.sub_agents if member.description.strip()]
    for member in agent.sub_agents:
        if not member.description.strip():
            yield f"Its sub-agent {member.name} has no description, so a model has only its name to go by."
    for one, other in itertools.combinations(described, 2):
        if _are_alike(one.description, other.description):
            yield (
                f"Its sub-agents {one.name} and {other.name} have near-identical descriptions. "
                "Say what each does that the other does not."
            )


def _are_alike(*descriptions: str) -> bool:
    """Nearly all their words are shared, or most are and one has no word of its own."""
    one, other = (
        {word.removesuffix("s") for word in _WORD.findall(text.casefold()) if word not in _FILLER}
        for text in descriptions
    )
    return len(one & other) >= (0.7 if one <= other or other <= one else 0.85) * len(one | other)
