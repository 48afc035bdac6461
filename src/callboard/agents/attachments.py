"""Showing a model the images and PDFs that its messages refer to."""

import contextlib
import dataclasses

from callboard.core import artifacts
from callboard.core.errors import CallboardError
from callboard.core.execution import Execution
from callboard.models import File, Message, Model, Prompt


async def with_attachments(prompt: Prompt, model: Model, execution: Execution) -> Prompt:
    """A file that the model cannot take stays a line of text, for a tool to open."""

    async def shown(message: Message) -> Message:
        files = list(message.files)
        for artifact_id in artifacts.mentioned(message.text):
            run = execution.run
            found = await execution.store.artifact(run.app, run.session, artifact_id)
            with contextlib.suppress(CallboardError):  # it is neither an image nor a PDF
                if found and model.accepts((file := File.from_bytes(found[1], found[0].name)).media_type):
                    files.append(file)
        return dataclasses.replace(message, files=tuple(files))

    if not any(message.role == "user" and artifacts.mentioned(message.text) for message in prompt.messages):
        return prompt
    messages = [await shown(message) if message.role == "user" else message for message in prompt.messages]
    return dataclasses.replace(prompt, messages=tuple(messages))
