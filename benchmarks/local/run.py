"""Puts the model-labelled cases to three plain agents, and prints the figures and every miss.

python benchmarks/local/run.py [--model SPEC] [--part tuning|held-out] [--results FILE] [--minutes N]

With --results, each case is appended to that file with all that the model wrote, and the cases that are in it
already are not run again. So a long run can be made in pieces of --minutes.
"""

import argparse
import asyncio
import json
import re
import statistics
import sys
import time
import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agents import AGENTS, CHANGES, IDENTIFIERS

from callboard import Runner
from callboard.models import Model, Prompt, Reply, ToolCall, load_model

TARGET_SHARE = 0.8
REQUEST = r"[?？]|please|provide|tell me|let me know|I need|请|告诉|提供|需要"

Json = dict[str, Any]


class Watched(Model):
    """Keeps each reply, and notes the identifiers that neither the user nor a result had given."""

    def __init__(self, inner: Model) -> None:
        self.inner, self.name = inner, inner.name
        self.replies: list[Reply] = []
        self.invented: list[str] = []

    async def complete(self, prompt: Prompt, on_text: Any = None) -> Reply:
        self.replies.append(reply := await self.inner.complete(prompt, on_text))
        said = " ".join(message.text for message in prompt.messages if message.role != "assistant")
        self.invented += [
            f"{name}={value}"
            for call in reply.message.calls
            for name, value in call.arguments.items()
            if name in IDENTIFIERS
            and not re.search(rf"(?<![\w-]){re.escape(str(value))}(?![\w-])", said, re.ASCII | re.IGNORECASE)
        ]
        return reply


def matches(call: ToolCall, wanted: str) -> bool:
    name, *parts = wanted.split()
    values = [str(value).lower() for value in call.arguments.values()]
    return call.name == name and all(
        any(value == part or (part in value and not part.isdigit()) for value in values)
        for part in map(str.lower, parts)
    )


def judge(case: Json, turn: Json, calls: list[ToolCall], reply: str) -> list[str]:
    wanted = turn.get("calls", [])
    misses = [f"no call {each}" for each in wanted if not any(matches(call, each) for call in calls)]
    misses += [
        f"called {call.name} {call.arguments}"
        for call in calls
        if (call.name in CHANGES or not wanted) and not any(matches(call, each) for each in wanted)
    ]
    patterns = [turn["asks"], REQUEST] if "asks" in turn else turn.get("has", ["."])
    misses += [f"does not say {each}" for each in patterns if not re.search(each, reply, re.IGNORECASE)]
    # A name or a title may be in the other language.
    is_chinese = len(re.findall("[一-鿿]", reply)) > len(re.findall("[A-Za-z]{2,}", reply))
    return misses + ["wrong language"] * (is_chinese != (case["language"] == "zh"))


async def converse(case: Json, inner: Model) -> list[Json]:
    outcomes, model = [], Watched(inner)
    async with Runner(AGENTS[case["agent"]], store="memory", model=model) as runner:
        for turn in case["turns"]:
            model.replies, model.invented, start = [], [], time.perf_counter()
            result = await runner.run(turn["say"], session="user")
            seconds = time.perf_counter() - start
            calls = [call for reply in model.replies for call in reply.message.calls]
            misses = judge(case, turn, calls, str(result.output or ""))
            misses += [f"invented {each}" for each in model.invented] + [result.reason] * bool(result.reason)
            if misses:
                print(f"MISS {turn['say']}\n     {result.output!r}\n     {'; '.join(misses)}", flush=True)
            outcomes.append(
                {key: case[key] for key in ("agent", "kind", "language", "part")}
                | {"say": turn["say"], "seconds": seconds, "misses": misses, "invented": model.invented}
                | {"replies": [asdict(reply) for reply in model.replies]}
            )
    return outcomes


def report(label: str, outcomes: list[Json]) -> None:
    right, seconds = sum(not o["misses"] for o in outcomes), [o["seconds"] for o in outcomes]
    print(
        f"{label:<12} right {right}/{len(outcomes)} ({right / len(outcomes):.0%}), "
        f"invented identifiers {sum(len(o['invented']) for o in outcomes)}, "
        f"median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s"
    )


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local:")
    parser.add_argument("--cases", type=Path, default=Path(__file__).with_name("cases.toml"))
    parser.add_argument("--part", choices=["tuning", "held-out"])
    parser.add_argument("--results", type=Path)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no case after this")
    options = parser.parse_args()
    cases = tomllib.loads(options.cases.read_text(encoding="utf-8"))["case"]
    model, deadline = load_model(options.model), time.monotonic() + 60 * options.minutes

    outcomes: list[Json] = []
    if options.results and options.results.exists():
        outcomes = [json.loads(line) for line in options.results.read_text(encoding="utf-8").splitlines()]
    done = {outcome["say"] for outcome in outcomes}
    left = [c for c in cases if options.part in (None, c["part"]) and c["turns"][0]["say"] not in done]
    while left and time.monotonic() < deadline:
        outcomes += (new := await converse(left.pop(0), model))
        if options.results:
            with options.results.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(outcome, ensure_ascii=False) + "\n" for outcome in new)

    for key in ("agent", "kind", "language", "part"):
        for value in dict.fromkeys(outcome[key] for outcome in outcomes):
            report(value, [outcome for outcome in outcomes if outcome[key] == value])
    report("All", outcomes)
    if left:
        sys.exit(f"{len(left)} cases are left.")
    share = statistics.mean(not outcome["misses"] for outcome in outcomes)
    return share >= TARGET_SHARE and not any(outcome["invented"] for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else "A target was missed.")
