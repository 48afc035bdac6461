"""What the procedure does. Its books are a SQLite file, where a company would call its finance system."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from pydantic import BaseModel

from callboard import Agent, Context, tool


class Receipt(BaseModel):
    total: float | None


read_receipt = Agent(
    "read_receipt",
    mode="single_turn",
    instruction="Give the total that was paid on this receipt, or null if it shows none.",
    output_schema=Receipt,
)


def _book(ctx: Context, kind: str, amount: float) -> str:
    """The key makes a second try at the same call book nothing, so each action is `repeatable`."""
    path = Path(os.environ.get("EXPENSE_BOOKS", ".callboard/books.db"))
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)  # for no other user of this machine
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS books (key PRIMARY KEY, claim, person, kind, amount)")
        row = ctx.idempotency_key, ctx.run_id, ctx.user, kind, amount
        db.execute("INSERT OR IGNORE INTO books VALUES (?, ?, ?, ?, ?)", row)
    return f"{amount:,.2f} {kind}."


@tool(repeatable=True)
def release(amount: float, ctx: Context) -> str:
    return _book(ctx, "released", amount)


@tool(repeatable=True, undo=release)
def reserve(amount: float, ctx: Context) -> str:
    return _book(ctx, "reserved", amount)


@tool(repeatable=True)
def pay(amount: float, ctx: Context) -> str:
    return _book(ctx, "paid", amount)
