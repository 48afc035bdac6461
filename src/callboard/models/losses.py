"""What attempts cost that gave no reply: those refused, broken off, retried or given up.

No reply carries this, and a cancellation carries nothing, so it is told to whoever is watching the call.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from callboard.journal.budget import Usage
from callboard.models.messages import Reply


@dataclass
class Losses:
    on_loss: Callable[[Usage], None] = lambda _: None
    check: Callable[[], None] = lambda: None  # raises, if no more may be spent
    usage: Usage = field(default_factory=Usage)


_watchers: ContextVar[tuple[Losses, ...]] = ContextVar("losses", default=())


@contextmanager
def watching(losses: Losses) -> Iterator[Losses]:
    token = _watchers.set((*_watchers.get(), losses))
    try:
        yield losses
    finally:
        _watchers.reset(token)


def report(usage: Usage) -> None:
    for losses in _watchers.get():
        losses.usage += usage
        losses.on_loss(usage)


def before_another_attempt() -> None:
    for losses in _watchers.get():
        if losses.usage != Usage():
            losses.check()


async def included(answer: Awaitable[Reply]) -> Reply:
    """Where nobody is watching, the reply's own usage takes the losses in."""
    if _watchers.get():
        return await answer
    with watching(Losses()) as losses:
        reply = await answer
    return replace(reply, usage=reply.usage + losses.usage)
