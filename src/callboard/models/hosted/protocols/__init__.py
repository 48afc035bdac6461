"""The wire formats. Each writes a request as plain JSON and reads the reply, whole or streamed."""

from callboard.models.hosted.protocols.anthropic import AnthropicExchange
from callboard.models.hosted.protocols.base import Exchange
from callboard.models.hosted.protocols.chat import ChatExchange
from callboard.models.hosted.protocols.gemini import GeminiExchange
from callboard.models.hosted.protocols.responses import ResponsesExchange

PROTOCOLS: dict[str, type[Exchange]] = {
    "anthropic": AnthropicExchange,
    "chat": ChatExchange,
    "gemini": GeminiExchange,
    "responses": ResponsesExchange,
}
