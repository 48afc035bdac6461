"""Which part of a long conversation goes into the prompt. The journal always keeps all of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from callboard.core.checks import check_count
from callboard.core.words import keywords, words
from callboard.memory.base import Memory
from callboard.models import Model, load_model


@dataclass(frozen=True)
class Window(Memory):
    """Keep the latest messages. The current turn is kept whole, however many it has."""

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
