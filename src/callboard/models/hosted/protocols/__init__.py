"""The wire formats. Each writes a request as plain JSON and reads the reply, whole or streamed."""

from callboard.models.hosted.protocols.base import Exchange
from callboard.models.hosted.protocols.chat import ChatExchange

PROTOCOLS: dict[str, type[Exchange]] = {
    "chat": ChatExchange,
}
