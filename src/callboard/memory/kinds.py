"""How a kind of memory plugs into an agent, and the kinds that need only the conversation."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from callboard.base.errors import CallboardError
from callboard.base.options import check_count
from callboard.base.text import keywords, words
from callboard.core.context import Context
from callboard.core.node import Node
from callboard.core.state import RESERVED
from callboard.models import Model, load_model
from callboard.tools.tool import tool


class Exchange(Protocol):
    """One invocation of an agent, as its memories see it. A `name` must be used once in an invocation."""

    context: Context[Any]  # for reading: the user, the session, state
    input: str  # what the agent was asked

    async def call(self, name: str, function: Callable[[Context[Any]], Any]) -> Any:
        """Run a function as a repeatable step of the run, and return its JSON result."""

    async def generate(self, name: str, instruction: str, text: str, output_schema: Any = None) -> Any:
        """Call the agent's model as a step of the run, within its budget."""


class Memory:
    """Something that `Agent(memory=...)` takes. It is shared between runs, so it keeps nothing itself."""

    tools: Sequence[Node] = ()

    async def _before(self, exchange: Exchange) -> str:
        """Text to show the model before the current turn, for the whole invocation."""
        return ""

    async def _after(self, exchange: Exchange, said: Sequence[str], answer: str) -> None:
        """Called when the agent has its answer. `said` is what the user said during the invocation."""


@dataclass(frozen=True)
class Window(Memory):
    """Keep at most this many messages, dropping about half at a time. The current turn is kept whole."""

    messages: int = 20

    def __post_init__(self) -> None:
        check_count(self.messages, "the messages of Window")


@dataclass(frozen=True)
class Summary(Memory):
    """Keep the whole prompt under a number of tokens, by having a model summarise its older part."""

    tokens: int = 8000
    model: Model | str | None = field(default=None, repr=False, kw_only=True)  # the default is the agent's

    def __post_init__(self) -> None:
        check_count(self.tokens, "the tokens of Summary", least=200)
        vars(self)["model"] = self.model and load_model(self.model)


@dataclass(frozen=True)
class Relevant(Memory):
    """Bring back the earlier turns that share the most words with what the user has just said."""

    turns: int = 3
    within: int = field(default=400, kw_only=True)  # how many messages back to look

    def __post_init__(self) -> None:
        check_count(self.turns, "the turns of Relevant")
        check_count(self.within, "Relevant's within")

    def _choose(self, query: str, turns: Sequence[str]) -> list[int]:
        """Indexes, best first. A word counts for more the fewer turns have it."""
        wanted = set(keywords(query))
        shared = [wanted.intersection(words(text)) for text in turns]
        spread = Counter(word for found in shared for word in found)
        scores = [
            (sum(1 / spread[word] for word in sorted(found)), index) for index, found in enumerate(shared)
        ]
        return [index for score, index in sorted(scores, reverse=True)[: self.turns] if score]


SCRATCHPAD = RESERVED + "scratchpad"
_MOST_CHARACTERS = 1500
_MOST_NOTES = 20


def _write(ctx: Context, change: dict[str, str]) -> str:
    if any(len(text) > _MOST_CHARACTERS for text in change.values()):
        raise CallboardError(
            f"That is too long for the scratchpad. Keep it under {_MOST_CHARACTERS} characters."
        )
    ctx._step.marks["scratchpad"] = change
    if ctx._step.shared:  # in the session's conversation, the pad outlives the run
        ctx.state.apply(SCRATCHPAD, lambda pad: with_changes(pad, [change]), {})
    return "Saved."


@tool(repeatable=True)
def update_plan(plan: str, ctx: Context) -> str:
    """Replace your plan: the steps, and which are done."""
    return _write(ctx, {"plan": plan})


@tool(repeatable=True)
def add_note(note: str, ctx: Context) -> str:
    """Note a finding or a requirement that you must not forget."""
    return _write(ctx, {"note": note})


def with_changes(pad: dict[str, Any], changes: Iterable[dict[str, str]]) -> dict[str, Any]:
    plan, notes = pad.get("plan", ""), list(pad.get("notes", []))
    for change in changes:
        plan = change.get("plan", plan)
        notes += [change["note"]] if "note" in change else []
    return {"plan": plan, "notes": list(dict.fromkeys(notes))[-_MOST_NOTES:]}


class Scratchpad(Memory):
    """Gives the agent `update_plan` and `add_note`, and always shows it its plan and last 20 notes."""

    tools = (update_plan, add_note)
