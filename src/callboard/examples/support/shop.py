"""The shop's SQLite database, and the refund rules. No model has a say in anything here."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from callboard import CallboardError

from .tables import Order, ParcelEvent, Policy, read_rows

APPROVAL_ABOVE = Decimal(500)  # in the shop's currency
_MOST_GUESSES = 5  # at one customer's digits in a day, from all conversations together

Verdict = Literal["allowed", "already_refunded", "in_transit", "no_policy", "too_late", "bad_condition"]

_CONDITIONS = ["damaged", "intact", "unopened"]  # worst first
_FROM_CSV: dict[str, tuple[type[BaseModel], str]] = {
    "orders": (Order, "order_id"),
    "parcels": (ParcelEvent, ""),
    "policies": (Policy, "category"),
}
_OWN_TABLES = """
CREATE TABLE IF NOT EXISTS refunds (order_id TEXT PRIMARY KEY, amount TEXT, paid_on TEXT, key TEXT);
CREATE TABLE IF NOT EXISTS complaints (id INTEGER PRIMARY KEY, text TEXT, key TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS wrong_digits (key TEXT PRIMARY KEY, owner TEXT, day TEXT);
"""


@dataclass(frozen=True)
class Assessment:
    """Whether an order may be refunded, and under which policy."""

    order: Order
    policy: Policy | None
    verdict: Verdict


class Shop:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def order(self, number: str) -> Order | None:
        """By its own number or its parcel's, since customers mix the two up."""
        sql = "SELECT * FROM orders WHERE upper(trim(:n)) IN (order_id, tracking_no)"
        row = self._db.execute(sql, {"n": number}).fetchone()
        return Order(**row) if row else None

    def route(self, tracking_no: str) -> list[ParcelEvent]:
        sql = "SELECT * FROM parcels WHERE tracking_no = upper(trim(?)) ORDER BY rowid"
        return [ParcelEvent(**row) for row in self._db.execute(sql, [tracking_no])]

    def policies(self) -> list[Policy]:
        return [Policy(**row) for row in self._db.execute("SELECT * FROM policies ORDER BY rowid")]

    def is_refunded(self, order: Order) -> bool:
        return bool(self._db.execute("SELECT 1 FROM refunds WHERE order_id = ?", [order.order_id]).fetchone())

    def owner_if_right(self, number: str, digits: str, key: str) -> str | None:
        """Whose order it is, provided that its phone number ends in these digits."""
        if (order := self.order(number)) is None:
            return None
        whose = [order.owner, date.today().isoformat()]
        sql = "SELECT count(*) FROM wrong_digits WHERE owner = ? AND day = ?"
        if order.phone == digits != "" and self._db.execute(sql, whose).fetchone()[0] < _MOST_GUESSES:
            return order.owner
        self._db.execute("INSERT OR IGNORE INTO wrong_digits VALUES (?, ?, ?)", [key, *whose])
        return None

    def assess(self, number: str) -> Assessment | None:
        if (order := self.order(number)) is None:
            return None
        policy = next((each for each in self.policies() if each.category == order.category), None)
        verdict = "already_refunded" if self.is_refunded(order) else _judge(order, policy)
        return Assessment(order, policy, verdict)

    def refund(self, number: str, key: str) -> Assessment | None:
        """Pay if the rules allow it. The same key gets the same answer again, and no second payment."""
        if (case := self.assess(number)) is None:
            return None
        if self._db.execute("SELECT 1 FROM refunds WHERE key = ?", [key]).fetchone():
            return Assessment(case.order, case.policy, "allowed")
        if case.verdict == "allowed":
            row = [case.order.order_id, str(case.order.amount), date.today().isoformat(), key]
            self._db.execute("INSERT INTO refunds VALUES (?, ?, ?, ?)", row)
        return case

    def add_complaint(self, text: str, key: str) -> int:
        self._db.execute("INSERT OR IGNORE INTO complaints (text, key) VALUES (?, ?)", [text, key])
        return int(self._db.execute("SELECT id FROM complaints WHERE key = ?", [key]).fetchone()[0])


def _judge(order: Order, policy: Policy | None) -> Verdict:
    if order.status == "preparing":
        return "allowed"  # nothing has left the warehouse
    if order.status == "shipped" or not (order.delivered_on and order.condition):
        return "in_transit"
    if policy is None:
        return "no_policy"
    if (date.today() - order.delivered_on).days > policy.days:
        return "too_late"
    if _CONDITIONS.index(order.condition) < _CONDITIONS.index(policy.condition):
        return "bad_condition"
    return "allowed"


@contextmanager
def open_shop() -> Iterator[Shop]:
    """One transaction, so that two desks cannot both pay the same refund."""
    path = Path(os.environ.get("SUPPORT_DB") or ".callboard/shop.db")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)  # for no other user of this machine
        with closing(sqlite3.connect(path, timeout=30)) as db, db:
            db.row_factory = sqlite3.Row
            db.executescript(f"{_OWN_TABLES} BEGIN IMMEDIATE;")
            _follow_csv(db, Path(os.environ.get("SUPPORT_DATA") or Path(__file__).parent / "data"))
            yield Shop(db)
    except (OSError, sqlite3.Error) as error:
        raise CallboardError(f"Cannot use the shop's database {path} with its CSV files: {error}") from error


def _follow_csv(db: sqlite3.Connection, folder: Path) -> None:
    """Load the files again if they have changed, or the day has. Refunds and complaints stay."""
    content = b"".join((folder / f"{table}.csv").read_bytes() for table in _FROM_CSV)
    content += f"{date.today()} {[*Order.model_fields]}".encode()
    version = int(hashlib.sha256(content).hexdigest()[:7], 16)
    if db.execute("PRAGMA user_version").fetchone()[0] == version:
        return
    for table, (kind, unique) in _FROM_CSV.items():
        rows = [row.model_dump(mode="json") for row in read_rows(folder / f"{table}.csv", kind, unique)]
        columns = list(kind.model_fields)
        db.execute(f"DROP TABLE IF EXISTS {table}")
        db.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
        db.executemany(f"INSERT INTO {table} VALUES (:{', :'.join(columns)})", rows)
    db.execute(f"PRAGMA user_version = {version}")
