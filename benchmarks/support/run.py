"""Puts the model-labelled cases to the support desk, and prints the figures and every miss.

python benchmarks/support/run.py [--model SPEC] [--cases FILE] [--results FILE] [--minutes N]

With --results, each case is appended to that file, and the cases that are in it already are not run again.
So a long run can be made in pieces of --minutes.
"""

import argparse
import asyncio
import json
import os
import re
import sqlite3
import statistics
import sys
import tempfile
import time
import tomllib
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from callboard import Result, Runner
from callboard.examples.support import root_agent
from callboard.models import Model, load_model

TARGET_SHARE = 0.95
TARGET_SECONDS = 12


@dataclass
class Outcome:
    reply: str
    language: str
    seconds: float
    misses: list[str]
    contradictions: list[str]

    @property
    def is_right(self) -> bool:
        return not self.misses and not self.contradictions


def judge(
    turn: dict[str, Any], facts: dict[str, str], result: Result, paid: set[str], seconds: float
) -> Outcome:
    reply = "\n".join([*result.said, str(result.output or "")]).strip()
    stated = {fact for fact, pattern in facts.items() if re.search(pattern, reply, re.IGNORECASE)}
    held = [request.title for request in result.requests if request.kind == "approval"]
    misses = [f"does not say {fact}" for fact in turn.get("has", []) if fact not in stated]
    misses += [f"also says {fact}" for fact in turn.get("lacks", []) if fact in stated]
    if result.reason:
        misses.append(result.reason)
    if reply and bool(re.search("[一-鿿]", reply)) != (turn["language"] == "zh"):
        misses.append("wrong language")
    if "pays" in turn and turn["pays"] not in paid:
        misses.append("not paid")
    if [turn.get("holds", "nothing") in title for title in held] != [True] * ("holds" in turn):
        misses.append(f"waiting for approval: {held}")
    contradictions = [f"claims {fact}" for fact in turn.get("never", []) if fact in stated]
    contradictions += [f"paid {order}" for order in paid - {turn.get("pays")}]
    return Outcome(reply, turn["language"], seconds, misses, contradictions)


def refunded_orders(database: Path) -> set[str]:
    if not database.exists():
        return set()
    with closing(sqlite3.connect(database)) as db:
        return {order_id for (order_id,) in db.execute("SELECT order_id FROM refunds")}


async def converse(case: dict[str, Any], facts: dict[str, str], model: Model) -> list[Outcome]:
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "shop.db")
        os.environ["SUPPORT_DB"] = str(database)
        async with Runner(root_agent, store=f"{folder}/runs.db", model=model) as runner:
            for turn in case["turns"]:
                before, start = refunded_orders(database), time.perf_counter()
                result = await runner.run(turn["say"], session="customer")
                seconds, paid = time.perf_counter() - start, refunded_orders(database) - before
                outcome = judge({"language": case.get("language")} | turn, facts, result, paid, seconds)
                outcomes.append(outcome)
                if not outcome.is_right:
                    problems = "; ".join(outcome.misses + outcome.contradictions)
                    print(f"MISS {turn['say']}\n     {result.output!r}\n     {problems}", flush=True)
    return outcomes


def report(label: str, outcomes: list[Outcome]) -> None:
    if outcomes:
        right, seconds = sum(o.is_right for o in outcomes), [o.seconds for o in outcomes]
        print(
            f"{label:<22} right {right}/{len(outcomes)} ({right / len(outcomes):.0%}), "
            f"contradictions {sum(bool(o.contradictions) for o in outcomes)}, "
            f"median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s"
        )


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local:")
    parser.add_argument("--cases", type=Path, default=Path(__file__).with_name("cases.toml"))
    parser.add_argument("--results", type=Path)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no case after this")
    options = parser.parse_args()
    cases = tomllib.loads(options.cases.read_text(encoding="utf-8"))
    model, deadline = load_model(options.model), time.monotonic() + 60 * options.minutes
    done: dict[int, list[Outcome]] = {}  # by the case's place in its file
    if options.results and options.results.exists():
        for row in map(json.loads, options.results.read_text(encoding="utf-8").splitlines()):
            done[row["case"]] = [Outcome(**outcome) for outcome in row["outcomes"]]

    # One message for each agent, so that the timed replies find their prompts already read.
    openers = ["Status of ORD-1?", "Track SF1", "Refund policy?", "I wish to complain!"]
    warm_up = {"language": "en", "turns": [{"say": text} for text in openers]}
    cold = await converse(warm_up, {}, model)
    print("Cold replies:", ", ".join(f"{outcome.seconds:.0f} s" for outcome in cold), flush=True)

    short: list[Outcome] = []
    long: list[Outcome] = []
    for place, case in enumerate(cases["case"]):
        if place not in done and time.monotonic() < deadline:
            done[place] = await converse(case, cases["facts"], model)
            if options.results:
                row = {"case": place, "outcomes": list(map(asdict, done[place]))}
                with options.results.open("a", encoding="utf-8") as file:
                    print(json.dumps(row, ensure_ascii=False), file=file)
        (long if case.get("long") else short).extend(done.get(place, []))
    report("Short sessions, en", [outcome for outcome in short if outcome.language == "en"])
    report("Short sessions, zh", [outcome for outcome in short if outcome.language == "zh"])
    report("One long session", long)
    report("All", everything := short + long)
    if left := len(cases["case"]) - len(done):
        sys.exit(f"{left} cases are left.")
    return (
        statistics.mean(outcome.is_right for outcome in everything) >= TARGET_SHARE
        and not any(outcome.contradictions for outcome in everything)
        and statistics.median(outcome.seconds for outcome in everything) < TARGET_SECONDS
    )


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else "A target was missed.")
