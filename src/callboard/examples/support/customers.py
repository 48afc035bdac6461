"""What the desk remembers about a customer from one conversation to the next."""

from callboard import Context
from callboard.memory import LongTerm

# Code reads and writes it. In the prompt, an old order's number would tempt a small model to use it.
memory = LongTerm(tools=False, auto_recall=False)


async def remember_order(ctx: Context, order_id: str) -> None:
    if ctx.user:
        memories = memory.of(ctx)
        for older in await memories.all():
            await memories.forget(older.id)
        await memories.remember(order_id)


async def last_order(ctx: Context) -> str | None:
    """The order that a known customer last asked about."""
    remembered = await memory.of(ctx).all() if ctx.user else []
    return remembered[0].text if remembered else None
