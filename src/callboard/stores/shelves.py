"""What memories and documents need from a store."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from callboard.journal.records import Lease


@dataclass(frozen=True, slots=True)
class Shelf:
    """Texts that are searched together. No call on one shelf can reach another."""

    app: str
    kind: Literal["user", "session", "folder"]
    owner: str


@dataclass(frozen=True, slots=True)
class Passage:
    """One memory, or one chunk of a document."""

    id: str
    text: str
    at: float  # when it was last written
    source: str = ""  # a document's path inside its folder
    _terms: str = field(default="", repr=False)  # what finds it, with a space on each side of each term


class Shelves(Protocol):
    """Memories and documents. It only looks things up: ranking is the same code for every store.

    Each passage that is written gets a number, higher than any before it.
    A write that is given a `lease` raises `LeaseLost` if that has passed on, or its session was deleted.
    """

    @abstractmethod
    async def add_passages(
        self, shelf: Shelf, passages: Sequence[Passage], lease: Lease | None = None
    ) -> list[Passage]:
        """Add each, unless the shelf has its id or its text already. Returns what the shelf holds for it."""

    @abstractmethod
    async def replace_passage(
        self, shelf: Shelf, passage_id: str, new: Passage | None, lease: Lease | None = None
    ) -> bool:
        """Put `new`, or nothing, in a passage's place. If there is no such passage, write nothing."""

    @abstractmethod
    async def sources(self, shelf: Shelf) -> dict[str, str]:
        """The version of each source."""

    @abstractmethod
    async def replace_source(
        self, shelf: Shelf, source: str, version: str | None, passages: Sequence[Passage]
    ) -> None:
        """Make these the source's passages, leaving alone those whose ids stay. No version removes it."""

    @abstractmethod
    async def shelf_size(self, shelf: Shelf) -> int: ...

    @abstractmethod
    async def holding(self, shelf: Shelf, queries: Sequence[Sequence[str]], limit: int) -> list[list[int]]:
        """For each query, the numbers of the passages that have all of its terms, highest first."""

    @abstractmethod
    async def passages(self, shelf: Shelf, numbers: Sequence[int]) -> dict[int, Passage]: ...

    @abstractmethod
    async def unembedded(self, shelf: Shelf, embedder: str) -> list[int]:
        """The numbers of the passages that have no vector from this embedder."""

    @abstractmethod
    async def add_vectors(self, shelf: Shelf, embedder: str, vectors: Mapping[int, Sequence[float]]) -> None:
        """Vectors of passages that have gone meanwhile are dropped."""

    @abstractmethod
    async def nearest(self, shelf: Shelf, embedder: str, vector: Sequence[float], limit: int) -> list[int]:
        """The numbers of the passages whose dot product with `vector` is positive, largest first."""
