"""Memories and documents on SQLite: FTS5 for terms, and a scan for vectors."""

import heapq
from array import array
from collections.abc import Iterable, Mapping, Sequence
from sqlite3 import Connection
from typing import Any

from callboard.core.records import Lease
from callboard.core.shelves import Passage, Shelf, Shelves
from callboard.core.values import digest, dumps
from callboard.stores.sqlite_base import SQLiteBase, check_lease, row

_SHELF = "(SELECT number FROM shelves WHERE app = ? AND kind = ? AND owner = ?)"
_PASSAGE = "id, text, at, source, terms"
_VECTORS_AT_ONCE = 4096


class SQLiteShelves(SQLiteBase, Shelves):
    async def add_passages(
        self, shelf: Shelf, passages: Sequence[Passage], lease: Lease | None = None
    ) -> list[Passage]:
        def add(db: Connection, number: int, passage: Passage) -> Passage:
            same = f"SELECT {_PASSAGE} FROM passages WHERE shelf = ?1 AND"
            sql = f"{same} id = ?2 UNION ALL {same} source = ?3 AND digest = ?4"
            known = db.execute(sql, (number, passage.id, passage.source, digest(passage.text))).fetchone()
            return Passage(*known) if known else _insert(db, number, passage)

        def work(db: Connection) -> list[Passage]:
            number = _open(db, shelf, lease)
            return [add(db, number, passage) for passage in passages]

        return await self._write(work)

    async def replace_passage(
        self, shelf: Shelf, passage_id: str, new: Passage | None, lease: Lease | None = None
    ) -> bool:
        def work(db: Connection) -> bool:
            number = _open(db, shelf, lease)
            found = remove_passages(db, "shelf = ? AND id = ?", number, passage_id)
            if found and new is not None:
                _insert(db, number, new)
            return bool(found)

        return await self._write(work)

    async def sources(self, shelf: Shelf) -> dict[str, str]:
        sql = f"SELECT source, version FROM sources WHERE shelf = {_SHELF}"
        return dict(await self._select(sql, *_key(shelf), make=row))

    async def replace_source(
        self, shelf: Shelf, source: str, version: str | None, passages: Sequence[Passage]
    ) -> None:
        def work(db: Connection) -> None:
            number, wanted = _open(db, shelf, None), {passage.id: passage for passage in passages}
            sql = "SELECT id FROM passages WHERE shelf = ? AND source = ?"
            for (passage_id,) in db.execute(sql, (number, source)).fetchall():
                if wanted.pop(passage_id, None) is None:
                    remove_passages(db, "shelf = ? AND id = ?", number, passage_id)
            for passage in wanted.values():
                _insert(db, number, passage)
            db.execute("DELETE FROM sources WHERE shelf = ? AND source = ?", (number, source))
            if version is not None:
                db.execute("INSERT INTO sources VALUES (?, ?, ?)", (number, source, version))

        await self._write(work)

    async def shelf_size(self, shelf: Shelf) -> int:
        sql = f"SELECT size FROM shelves WHERE number = {_SHELF}"
        return sum(await self._select(sql, *_key(shelf), make=int))

    async def holding(self, shelf: Shelf, queries: Sequence[Sequence[str]], limit: int) -> list[list[int]]:
        def find(db: Connection, number: int, terms: Sequence[str]) -> list[int]:
            if terms:
                sql = "SELECT rowid FROM terms WHERE terms MATCH ? ORDER BY rowid DESC LIMIT ?"
                quoted = " ".join(f'"{token}"' for token in _tokens(number, terms))
                return [found for (found,) in db.execute(sql, (quoted, limit))]
            sql = "SELECT number FROM passages WHERE shelf = ? ORDER BY number DESC LIMIT ?"
            return [found for (found,) in db.execute(sql, (number, limit))]

        def work(db: Connection) -> list[list[int]]:
            (number,) = db.execute(f"SELECT {_SHELF}", _key(shelf)).fetchone()
            return [[] if number is None else find(db, number, terms) for terms in queries]

        return await self._read(work)

    async def passages(self, shelf: Shelf, numbers: Sequence[int]) -> dict[int, Passage]:
        sql = (
            f"SELECT number, {_PASSAGE} FROM passages "
            f"WHERE number IN (SELECT value FROM json_each(?)) AND shelf = {_SHELF}"
        )
        found = await self._select(sql, dumps(numbers), *_key(shelf), make=row)
        return {number: Passage(*fields) for number, *fields in found}

    async def unembedded(self, shelf: Shelf, embedder: str) -> list[int]:
        sql = (
            f"SELECT number FROM passages WHERE shelf = {_SHELF} "
            "AND NOT EXISTS (SELECT 1 FROM vectors WHERE passage = number AND embedder = ?)"
        )
        return await self._select(sql, *_key(shelf), embedder, make=int)

    async def add_vectors(self, shelf: Shelf, embedder: str, vectors: Mapping[int, Sequence[float]]) -> None:
        sql = (
            "INSERT OR REPLACE INTO vectors "
            f"SELECT number, ?, ? FROM passages WHERE number = ? AND shelf = {_SHELF}"
        )
        rows = [(embedder, array("f", v).tobytes(), number, *_key(shelf)) for number, v in vectors.items()]
        await self._write(lambda db: db.executemany(sql, rows).rowcount)

    async def nearest(self, shelf: Shelf, embedder: str, vector: Sequence[float], limit: int) -> list[int]:
        def work(db: Connection) -> list[int]:
            found = db.execute(
                "SELECT number, vector FROM passages CROSS JOIN vectors ON passage = number "
                f"WHERE shelf = {_SHELF} AND embedder = ?",
                (*_key(shelf), embedder),
            )
            best: list[tuple[float, int]] = []
            while batch := found.fetchmany(_VECTORS_AT_ONCE):
                numbers, blobs = zip(*batch, strict=True)
                best = heapq.nlargest(limit, [*best, *zip(_products(blobs, vector), numbers, strict=True)])
            return [number for product, number in best if product > 0]

        return await self._read(work)


def remove_passages(db: Connection, where: str, *values: Any) -> int:
    found = db.execute(f"SELECT number, shelf, terms FROM passages WHERE {where}", values).fetchall()
    for number, shelf, terms in sorted(found):
        # The index keeps no copy of a row, so it has to be told what to take out.
        sql = "INSERT INTO terms (terms, rowid, tokens) VALUES ('delete', ?, ?)"
        db.execute(sql, (number, " ".join(_tokens(shelf, terms.split()))))
        db.execute("DELETE FROM vectors WHERE passage = ?", (number,))
        db.execute("DELETE FROM passages WHERE number = ?", (number,))
        db.execute("UPDATE shelves SET size = size - 1 WHERE number = ?", (shelf,))
    return len(found)


def _insert(db: Connection, shelf: int, p: Passage) -> Passage:
    sql = f"INSERT INTO passages (shelf, digest, {_PASSAGE}) VALUES (?, ?, ?, ?, ?, ?, ?)"
    number = db.execute(sql, (shelf, digest(p.text), p.id, p.text, p.at, p.source, p._terms)).lastrowid
    tokens = " ".join(_tokens(shelf, p._terms.split()))
    db.execute("INSERT INTO terms (rowid, tokens) VALUES (?, ?)", (number, tokens))
    db.execute("UPDATE shelves SET size = size + 1 WHERE number = ?", (shelf,))
    return p


def _open(db: Connection, shelf: Shelf, lease: Lease | None) -> int:
    if lease is not None:
        check_lease(db, lease)
    db.execute("INSERT OR IGNORE INTO shelves VALUES (NULL, ?, ?, ?, 0)", _key(shelf))
    return int(db.execute(f"SELECT {_SHELF}", _key(shelf)).fetchone()[0])


def _key(shelf: Shelf) -> tuple[str, str, str]:
    return shelf.app, shelf.kind, shelf.owner


def _tokens(shelf: int, terms: Iterable[str]) -> list[str]:
    """Each shelf has a vocabulary of its own, so a search neither reads nor pays for anyone else's rows."""
    return [f"{shelf}x{term}" for term in dict.fromkeys(terms)]


def _products(blobs: Sequence[bytes], vector: Sequence[float]) -> list[float]:
    try:
        import numpy
    except ImportError:  # an embeddings endpoint needs no extra, and a user has few memories
        return [sum(a * b for a, b in zip(array("f", blob), vector, strict=True)) for blob in blobs]
    matrix = numpy.frombuffer(b"".join(blobs), "f").reshape(len(blobs), -1)
    return list((matrix @ numpy.array(vector, "f")).tolist())
