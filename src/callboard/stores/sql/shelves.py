"""Memories and documents: the database's own index for terms, and a scan for vectors."""

import heapq
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from callboard.base.values import digest
from callboard.journal.records import Lease
from callboard.stores.shelves import Passage, Shelf
from callboard.stores.sql.base import Base, Database, batches, column, marks, row
from callboard.stores.sql.leases import check_lease

_SHELF = "(SELECT number FROM shelves WHERE app = ? AND kind = ? AND owner = ?)"
_PASSAGE = "id, text, at, source, terms"
_AT_ONCE = 4096


class SQLShelves(Base):
    @abstractmethod
    def _index(self, db: Database, passage: int, tokens: list[str]) -> None: ...

    @abstractmethod
    def _unindex(self, db: Database, passage: int, tokens: list[str]) -> None: ...

    @abstractmethod
    def _having(self, db: Database, tokens: list[str], limit: int) -> list[int]:
        """The passages that have all of the tokens, highest first."""

    async def add_passages(
        self, shelf: Shelf, passages: Sequence[Passage], lease: Lease | None = None
    ) -> list[Passage]:
        def add(db: Database, number: int, passage: Passage) -> Passage:
            same = f"SELECT {_PASSAGE} FROM passages WHERE shelf = ? AND"
            sql = f"{same} id = ? UNION ALL {same} source = ? AND digest = ?"
            known = db.execute(
                sql, (number, passage.id, number, passage.source, digest(passage.text))
            ).fetchall()
            return Passage(*known[0]) if known else self._insert(db, number, passage)

        def work(db: Database) -> list[Passage]:
            number = _open(db, shelf, lease)
            return [add(db, number, passage) for passage in passages]

        return await self._write(work)

    async def replace_passage(
        self, shelf: Shelf, passage_id: str, new: Passage | None, lease: Lease | None = None
    ) -> bool:
        def work(db: Database) -> bool:
            number = _open(db, shelf, lease)
            found = self._remove_passages(db, number, passage_id)
            if found and new is not None:
                self._insert(db, number, new)
            return bool(found)

        return await self._write(work)

    async def sources(self, shelf: Shelf) -> dict[str, str]:
        sql = f"SELECT source, version FROM sources WHERE shelf = {_SHELF}"
        return dict(await self._select(sql, *_key(shelf), make=row))

    async def replace_source(
        self, shelf: Shelf, source: str, version: str | None, passages: Sequence[Passage]
    ) -> None:
        def work(db: Database) -> None:
            number, wanted = _open(db, shelf, None), {passage.id: passage for passage in passages}
            for passage_id in column(
                db, "SELECT id FROM passages WHERE shelf = ? AND source = ?", number, source
            ):
                if wanted.pop(passage_id, None) is None:
                    self._remove_passages(db, number, passage_id)
            for passage in wanted.values():
                self._insert(db, number, passage)
            db.execute("DELETE FROM sources WHERE shelf = ? AND source = ?", (number, source))
            if version is not None:
                db.execute("INSERT INTO sources VALUES (?, ?, ?)", (number, source, version))

        await self._write(work)

    async def shelf_size(self, shelf: Shelf) -> int:
        sql = f"SELECT size FROM shelves WHERE number = {_SHELF}"
        return sum(await self._select(sql, *_key(shelf), make=int))

    async def holding(self, shelf: Shelf, queries: Sequence[Sequence[str]], limit: int) -> list[list[int]]:
        def find(db: Database, number: int, terms: Sequence[str]) -> list[int]:
            if terms:
                return self._having(db, tokens_of(number, terms), limit)
            return column(
                db, "SELECT number FROM passages WHERE shelf = ? ORDER BY number DESC LIMIT ?", number, limit
            )

        def work(db: Database) -> list[list[int]]:
            (number,) = column(db, f"SELECT {_SHELF}", *_key(shelf))
            return [[] if number is None else find(db, number, terms) for terms in queries]

        return await self._read(work)

    async def passages(self, shelf: Shelf, numbers: Sequence[int]) -> dict[int, Passage]:
        found = []
        for batch in batches(numbers, _AT_ONCE):
            # The + keeps a database from walking the whole shelf.
            where = f"number IN {marks(batch)} AND +shelf = {_SHELF}"
            sql = f"SELECT number, {_PASSAGE} FROM passages WHERE {where}"
            found += await self._select(sql, *batch, *_key(shelf), make=row)
        return {number: Passage(*fields) for number, *fields in found}

    async def unembedded(self, shelf: Shelf, embedder: str) -> list[int]:
        sql = (
            f"SELECT number FROM passages WHERE shelf = {_SHELF} "
            "AND NOT EXISTS (SELECT 1 FROM vectors WHERE passage = number AND embedder = ?)"
        )
        return await self._select(sql, *_key(shelf), embedder, make=int)

    async def add_vectors(self, shelf: Shelf, embedder: str, vectors: Mapping[int, Sequence[float]]) -> None:
        def work(db: Database) -> None:
            sql = (
                "INSERT INTO vectors SELECT number, ?, ? FROM passages WHERE number = ? AND shelf = ? "
                "ON CONFLICT (passage, embedder) DO UPDATE SET vector = excluded.vector"
            )
            for number in column(
                db, f"SELECT number FROM shelves WHERE number = {_SHELF} /* FOR UPDATE */", *_key(shelf)
            ):
                for passage, vector in vectors.items():
                    db.execute(sql, (embedder, array("f", vector).tobytes(), passage, number))

        await self._write(work)

    async def nearest(self, shelf: Shelf, embedder: str, vector: Sequence[float], limit: int) -> list[int]:
        def work(db: Database) -> list[int]:
            found = db.execute(
                "SELECT number, vector FROM passages CROSS JOIN vectors ON passage = number "
                f"WHERE shelf = {_SHELF} AND embedder = ?",
                (*_key(shelf), embedder),
            )
            best: list[tuple[float, int]] = []
            while batch := found.fetchmany(_AT_ONCE):
                numbers, blobs = zip(*batch, strict=True)
                best = heapq.nlargest(limit, [*best, *zip(_products(blobs, vector), numbers, strict=True)])
            return [number for product, number in best if product > 0]

        return await self._read(work)

    def _insert(self, db: Database, shelf: int, p: Passage) -> Passage:
        sql = (
            f"INSERT INTO passages (shelf, digest, {_PASSAGE}) VALUES (?, ?, ?, ?, ?, ?, ?) RETURNING number"
        )
        (number,) = column(db, sql, shelf, digest(p.text), p.id, p.text, p.at, p.source, p._terms)
        self._index(db, number, tokens_of(shelf, p._terms.split()))
        db.execute("UPDATE shelves SET size = size + 1 WHERE number = ?", (shelf,))
        return p

    def _remove_passages(self, db: Database, shelf: int, *only_id: str) -> int:
        sql = (
            f"DELETE FROM passages WHERE shelf = ? {'AND id = ?' if only_id else ''} RETURNING number, terms"
        )
        found: list[Any] = db.execute(sql, (shelf, *only_id)).fetchall()
        for number, terms in sorted(found):
            self._unindex(db, number, tokens_of(shelf, terms.split()))
            db.execute("DELETE FROM vectors WHERE passage = ?", (number,))
        db.execute("UPDATE shelves SET size = size - ? WHERE number = ?", (len(found), shelf))
        return len(found)


def _open(db: Database, shelf: Shelf, lease: Lease | None) -> int:
    """The shelf's number. Its row stays locked, so it has one writer at a time."""
    if lease is not None:
        check_lease(db, lease)
    sql = (
        "INSERT INTO shelves (app, kind, owner, size) VALUES (?, ?, ?, 0) "
        "ON CONFLICT (app, kind, owner) DO UPDATE SET size = shelves.size RETURNING number"
    )
    return int(column(db, sql, *_key(shelf))[0])


def _key(shelf: Shelf) -> tuple[str, str, str]:
    return shelf.app, shelf.kind, shelf.owner


def tokens_of(shelf: int, terms: Iterable[str]) -> list[str]:
    """Each shelf has a vocabulary of its own, so a search neither reads nor pays for anyone else's rows."""
    return [f"{shelf}x{term}" for term in dict.fromkeys(terms)]


def _products(blobs: Sequence[bytes], vector: Sequence[float]) -> list[float]:
    try:
        import numpy
    except ImportError:  # an embeddings endpoint needs no extra, and a user has few memories
        return [sum(a * b for a, b in zip(array("f", blob), vector, strict=True)) for blob in blobs]
    matrix = numpy.frombuffer(b"".join(blobs), "f").reshape(len(blobs), -1)
    return list((matrix @ numpy.array(vector, "f")).tolist())
