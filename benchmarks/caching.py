"""How much of each request a provider's prompt cache could serve, for each kind of memory.

    python benchmarks/caching.py

It holds one conversation with a server on loopback, and counts the characters at the start of each request
(tools, then messages) that repeat the request before. The subject changes at every turn.
"""

import asyncio
import itertools
import json
import sys
import tempfile
from pathlib import Path

from callboard import Agent, Context, Runner
from callboard.memory import Documents, LongTerm, Relevant, Scratchpad, Summary, Window

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.models.server import ModelServer, chat

TURNS = 60
SUBJECTS = ["tea", "coffee", "jazz", "hiking", "sushi", "python", "cats", "rain", "chess", "cycling"]
INSTRUCTION = "Answer with care. " * 100


def pin(note: str, ctx: Context) -> str:
    """Keep a fact in mind."""
    ctx.pin(note)
    return "Pinned."


def shared_start(one, other):
    return one[: next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))]


async def repeated_share(memory=(), calls=None, turns=TURNS):
    """`calls` names a tool that the model calls once in every turn."""

    def answer(body):
        if calls and body.get("tools") and body["messages"][-1]["role"] == "user":
            return chat(calls=[(calls, {"note": f"Fact number {len(server.requests)}"})])
        return chat(f"Answer {len(server.requests)}. " + "Some words. " * 40)({})

    with ModelServer(answer) as server:
        tools = [pin] if calls == "pin" else []
        agent = Agent("a", model=server.model(), instruction=INSTRUCTION, memory=memory, tools=tools)
        async with Runner(agent, store="memory") as runner:
            for kind in memory:
                if isinstance(kind, LongTerm):
                    await kind.of(runner, "u").remember(*(f"Likes {subject}" for subject in SUBJECTS))
            for turn, subject in zip(range(turns), itertools.cycle(SUBJECTS)):
                result = await runner.run(f"{turn}: {subject}? " + "Tell me. " * 22, session="s", user="u")
                assert result.status == "done", result.reason
    # A summariser's request is no part of the conversation, and displaces nothing from a cache.
    bodies = [body for body in server.bodies if body["messages"][0]["content"].startswith(INSTRUCTION)]
    texts = [json.dumps([body.get("tools"), body["messages"]], ensure_ascii=False) for body in bodies]
    repeated, total = (
        sum(len(shared_start(*pair)) for pair in itertools.pairwise(texts)),
        sum(map(len, texts)),
    )
    return repeated / total, total // len(texts)


def kinds(folder):
    for subject, number in itertools.product(SUBJECTS, range(5)):
        (folder / f"{subject}{number}.txt").write_text(
            f"On {subject}, part {number}. " + "A line of it. " * 35
        )
    return {
        "none": {},
        "Window()": {"memory": [Window()]},
        "Summary()": {"memory": [Summary()]},
        "Relevant()": {"memory": [Relevant()]},
        "Scratchpad(), a note a turn": {"memory": [Scratchpad()], "calls": "add_note"},
        "A pin a turn": {"calls": "pin"},
        "LongTerm()": {"memory": [LongTerm()]},
        "Documents(auto_recall=True)": {"memory": [Documents(folder, auto_recall=True)]},
        "Window() and Summary()": {"memory": [Window(), Summary()]},
        "Window() and LongTerm()": {"memory": [Window(), LongTerm()]},
        "Window() and Relevant()": {"memory": [Window(), Relevant()]},
        "Window(10)": {"memory": [Window(10)]},
    }


async def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in kinds(Path(folder)).items():
            share, size = await repeated_share(**settings)
            print(f"{name:30}{share:6.1%} of {size:6,} characters a request")


if __name__ == "__main__":
    asyncio.run(main())
