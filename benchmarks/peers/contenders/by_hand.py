"""The floors: a bare loop that stores and checks nothing."""

import json
from contextlib import asynccontextmanager

from harness import INSTRUCTION, fetch, main, variant

SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
TOOLS = [
    {"type": "function", "function": {"name": "fetch", "description": fetch.__doc__, "parameters": SCHEMA}}
]


@asynccontextmanager
async def on_openai(url):
    from openai import AsyncOpenAI

    async def complete(**body):
        return (await client.chat.completions.create(**body)).choices[0].message.model_dump(exclude_none=True)

    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        yield complete


@asynccontextmanager
async def on_aiohttp(url):
    import aiohttp

    async def complete(**body):
        async with session.post(f"{url}/chat/completions", json=body) as response:
            return (await response.json())["choices"][0]["message"]

    async with aiohttp.ClientSession() as session:
        yield complete


@asynccontextmanager
async def agent(url, path):
    async def ask(text):
        messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}]
        while (message := await complete(model="bench", messages=messages, tools=TOOLS)).get("tool_calls"):
            messages.append(message)
            for call in message["tool_calls"]:
                result = await fetch(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return message["content"]

    async with {"openai": on_openai, "aiohttp": on_aiohttp}[variant()](url) as complete:
        yield ask


main(agent=agent)
