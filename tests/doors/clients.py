"""The official clients, as a front end and another agent use them."""

import contextlib
import uuid

import httpx2
import openai
from a2a import types
from a2a.client import ClientConfig, create_client

from tests.doors.shop import SECRETS


class Chat:
    def __init__(self, api, name="ann", history=(), **options):
        self.api, self.name, self.history, self.options = api, name, list(history), options
        self.client = openai.AsyncOpenAI(
            base_url=f"{api.url}/v1", api_key=SECRETS.get(name, name), http_client=api.http, max_retries=0
        )

    def back(self, messages):
        """Another branch, without the last few messages."""
        return Chat(self.api, self.name, self.history[:-messages], **self.options)

    async def say(self, text):
        self.history.append({"role": "user", "content": text})
        messages = [{"role": "system", "content": "Ignored."}, *self.history]
        reply = await self.client.chat.completions.create(
            **{"model": "shop"} | self.options, messages=messages
        )
        if self.options.get("stream"):
            self.chunks = [chunk async for chunk in reply]
            assert self.chunks[-1].choices[0].finish_reason == "stop"
            self.id, said = (
                self.chunks[0].id,
                "".join(one.choices[0].delta.content or "" for one in self.chunks),
            )
        else:
            self.id, said = reply.id, type(reply).model_validate(reply.to_dict()).choices[0].message.content
        self.history.append({"role": "assistant", "content": said})
        return said

    async def outcome(self):
        return (await self.client.chat.completions.retrieve(self.id)).choices[0].message.content


class Peer:
    def __init__(self, client):
        self.client = client

    @classmethod
    @contextlib.asynccontextmanager
    async def at(cls, url, name="ann", streaming=False):
        headers, limits = (
            {"authorization": f"Bearer {SECRETS[name]}"},
            httpx2.Limits(max_keepalive_connections=0),
        )
        async with httpx2.AsyncClient(
            headers=headers, limits=limits, timeout=60, verify=False, trust_env=False
        ) as http:
            yield cls(await create_client(url, ClientConfig(streaming=streaming, httpx_client=http)))

    async def say(self, text, task=None, **fields):
        fields = {"message_id": uuid.uuid4().hex, "task_id": task and task.id} | fields
        message = types.Message(role="ROLE_USER", parts=[types.Part(text=text)], **fields)
        self.events = [e async for e in self.client.send_message(types.SendMessageRequest(message=message))]
        return await self.get(self.events[0].task)

    async def get(self, task):
        return await self.client.get_task(types.GetTaskRequest(id=task.id))


def standing(task):
    state = types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
    return state, "".join(part.text for part in task.status.message.parts)
