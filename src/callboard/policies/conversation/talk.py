"""What code says to the user, and what they reply. Both pass the guardrails, and join the conversation."""

import dataclasses
from typing import Any

from callboard.core.node import Layer, Next, Node
from callboard.core.step import Step
from callboard.core.waits import Ask
from callboard.journal.entries import Note, node_name
from callboard.policies.guardrails import screen_or_stop, screen_sent

_MOST_SAID = 50


async def screened(step: Step, text: str) -> str:
    """As the user may be shown it."""
    text = await screen_or_stop(step.inherited.guardrails, "output", step, text)
    await step.inherited.cleared()
    return str(text)


def note(step: Step, label: str, data: Note) -> Step | None:
    """Add a message beside a step, unless this is a replay."""
    message = step.aside(label, "message")
    if message.entries:
        return None
    message.write("note", shared="role" in data, **data)
    return message


def heard(answer: str | list[Any]) -> Note:
    """A user's answer as their message. One that is not text is a list of texts and files."""
    if isinstance(answer, str):
        return {"role": "user", "output": answer}
    files = [part for part in answer if isinstance(part, dict) and "media_type" in part]
    text = "\n".join(part for part in answer if isinstance(part, str))
    return {"role": "user", "output": text, "files": files}


async def show(message: Step | None) -> None:
    """Pass a message on to whoever follows the run, once it is on disk."""
    if message is not None:
        await message.execution.journal.committed()
        data = message.entries[0].data
        speaker = data.get("by") or node_name(message.scope.path or message.execution.run.root)
        message.execution.say("text", message.path, data["output"], speaker)


def keep_for_result(step: Step, text: str) -> None:
    run = step.execution.run
    run.learn(said=[*run.facts.get("said", ()), text][-_MOST_SAID:])


async def tell(step: Step, text: str, marks: Note | None = None) -> None:
    """Say something at once, while the work goes on."""
    if not step.aside("say", "message").entries:
        text = await screened(step, text)
        keep_for_result(step, text)
        await show(note(step, "say", {"role": "assistant", "output": text, **(marks or {})}))


class Say(Node):
    """`ctx.say`. Its input is the text."""

    name = "say"
    kind = "message"
    repeatable = True

    def identity(self, input: str) -> None:
        return None

    async def execute(self, step: Step, input: str) -> None:
        step.write("note", output=None)  # so that code may add and drop these freely
        await tell(step, input)


class UserExchange(Layer):
    """A question to the user counts as output, and their answer as input."""

    def covers(self, node: Node, step: Step) -> bool:
        return isinstance(node, Ask) and node.for_user and node.screens

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        assert isinstance(node, Ask)
        title, tries = await screened(step, node.title), step.count("retry")
        note(step, f"question:{tries}", {"role": "assistant", "output": title, "inner": True})
        answer = await next(dataclasses.replace(node, title=title), step, input)
        answer = await screen_sent(step.inherited.guardrails, step, answer)
        note(step, f"heard:{tries}", heard(answer) | {"aside": True})
        return answer
