"""Replays recorded airline conversations through a Runner, and counts the writes that policy.py blocks.

python benchmarks/airline/run.py FOLDER [--json]

FOLDER has conversations.jsonl.gz and database.jsonl.gz, from τ-bench (Yao et al., 2024; MIT licence).
"""

import argparse
import asyncio
import gzip
import json
import sys
from collections import Counter
from pathlib import Path

from policy import RULES

from callboard import Agent, Runner, Tool
from callboard.testing import ScriptedModel, call


def rows(path: Path) -> list[dict]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def recorded(messages: list[dict], at: int) -> tuple[str, dict, str]:
    """The tool, arguments and result of the call at this place, which is that of the call or its result."""
    at -= messages[at]["role"] == "tool"
    function = messages[at]["tool_calls"][0]["function"]
    return function["name"], json.loads(function["arguments"]), messages[at + 1]["content"]


async def refusal(database: dict, name: str, arguments: dict, said: str) -> str | None:
    """A model makes the recorded call, and the customer confirms it. None if it was then made."""
    made = []
    schema = {"properties": {key: {} for key in arguments}}
    question = lambda arguments: f"Go ahead with {name}: {json.dumps(arguments)}?"  # noqa: E731
    write = Tool.from_schema(
        name, schema, lambda **given: made.append(given), allow=RULES[name], confirm=question
    )
    model = ScriptedModel([call(name, **arguments), "Is there anything else?"])
    async with Runner(Agent("airline", tools=[write]), store="memory", model=model, deps=database) as runner:
        result = await runner.run(said, session="customer")
        if result.status == "waiting":
            result = await runner.run("Yes", session="customer")
    assert result.status == "done", result.reason
    return None if made else model.prompts[-1].messages[-1].text


def after(database: dict, result: str) -> dict:
    """As the recorded write left it, whether or not the rules would have let it through."""
    if not result.startswith("{"):
        return database
    reservation = json.loads(result)
    number, user_id = reservation["reservation_id"], reservation["user_id"]
    user = database["users"][user_id]
    user = user | {"reservations": list(dict.fromkeys([*user["reservations"], number]))}
    return database | {
        "reservations": database["reservations"] | {number: reservation},
        "users": database["users"] | {user_id: user},
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", action="store_true", help="End with the counts as JSON.")
    options = parser.parse_args()
    try:
        [start] = rows(options.folder / "database.jsonl.gz")
        conversations = rows(options.folder / "conversations.jsonl.gz")
    except OSError as error:
        sys.exit(f"Cannot read the data: {error}")
    counts = Counter(blocked=0, missed=0, wrongly_blocked=0)
    for number, conversation in enumerate(conversations, 1):
        database, messages = start, conversation["messages"]
        for write in conversation["writes"]:
            name, arguments, result = recorded(messages, write["at"])
            said = next(one["content"] for one in reversed(messages[: write["at"]]) if one["role"] == "user")
            reason = await refusal(database, name, arguments, said)
            database = after(database, result)
            if not write["disputed"] and (reason or write["breaks"]):
                fate = "missed" if not reason else "blocked" if write["breaks"] else "wrongly_blocked"
                counts[fate] += 1
                print(f"{fate}: conversation {number}, {name} ({write['breaks']}). {reason or ''}")
    print(json.dumps(counts) if options.json else ", ".join(f"{n} {fate}" for fate, n in counts.items()))


if __name__ == "__main__":
    asyncio.run(main())
