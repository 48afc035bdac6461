"""Tool calls on an endpoint that has none, but can hold its output to a JSON schema."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from callboard.models import constrained
from callboard.models.base import OnText
from callboard.models.messages import Message, Prompt, Reply


async def complete(
    chat: Callable[[Prompt, OnText | None], Awaitable[Reply]], prompt: Prompt, on_text: OnText | None
) -> Reply:
    output, shown = "", ""

    def show(text: str) -> None:
        nonlocal shown
        if on_text and len(text) > len(shown):
            on_text(text[len(shown) :])
            shown = text

    def on_output(piece: str) -> None:
        nonlocal output
        output += piece
        show(constrained.text_so_far(prompt, output))

    reply = await chat(_without_tools(prompt), on_output if on_text else None)
    message = constrained.read_answer(prompt, reply.message.text)
    show(message.text)
    return replace(reply, message=replace(message, reasoning=reply.message.reasoning))


def _without_tools(prompt: Prompt) -> Prompt:
    messages = [
        Message("user" if turn["role"] == "user" else "assistant", turn["content"])
        for turn in constrained.chat_messages(prompt)
    ]
    messages[-1] = replace(messages[-1], files=tuple(file for each in prompt.messages for file in each.files))
    return Prompt(
        constrained.system_text(prompt), tuple(messages), (), constrained.answer_schema(prompt), prompt.stop
    )
