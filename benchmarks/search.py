"""How long the API takes to search and sort a full store.

    python benchmarks/search.py [--runs 100000] [--requests 10000] [--store FILE]

It serves the store with the real command, and times whole HTTP requests. Each figure is the slowest of five,
the first among them, and is set against the same request at a hundredth of the size. The runs are written
through the store's own interface: conversations of four, half in Chinese, each run with a message and a
reply. Every second run is a case too. With --store, the file is built if it is missing, and is kept.
The file is read once beforehand, so that it is in the system's cache, as that of a store in use is.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from web import served

from callboard.journal.budget import Usage
from callboard.journal.entries import Entry
from callboard.journal.records import Changes, Request, Run
from callboard.stores import open_store

TARGET = 0.3
TALK = [
    (
        "你好，我上周买的{item}到现在还没有收到，订单号是 {order}，麻烦帮我查一下，不行就退款。",
        "订单 {order}（{item}）已发货，顺丰速运正在派送，预计明天送达。如仍需退款，请告诉我。",
        ["电水壶", "咖啡机", "台灯", "耳机"],
    ),
    (
        "Hello, the {item} that I ordered last week has not come. It is order {order}. Can I have a refund?",
        "Order {order} ({item}) has shipped, and should be with you tomorrow. Tell me if you want a refund.",
        ["kettle", "coffee machine", "lamp", "headset"],
    ),
]
SCHEMA = {"anyOf": [{"type": "boolean"}, {"type": "object", "properties": {"edit": {"type": "object"}}}]}


async def fill(path: Path, runs: int, requests: int) -> None:
    store, chance, every = open_store(path), random.Random(0), runs // requests

    async def write(number: int) -> None:
        asked, told, items = TALK[number // 4 % 2]
        facts = {"item": chance.choice(items), "order": f"ORD-{number:07}"}
        message = asked.format(**facts) + " 包装破损" * (number == 0)  # which a search has to go furthest for
        run = Run(f"run_{number:014x}", "root_agent", f"ses_{number // 4:014x}", "root_agent", number, number)
        run.user = f"user{number // 20}"
        await store.create(run, Entry(run.id, 1, "", "", "input", number, {"input": message}))
        run = replace(run, status="done", due_at=None, output=told.format(**facts))
        run.usage, opened = Usage(2, 1, 900, 60, cost=chance.random() / 100), []
        if number % 2 == 0:
            run.state, run.state_since = chance.choice(["NEW", "REVIEW", "PAID"]), number
            run.cases = {run.root: {"case": facts, "deadline": chance.choice([None, 4e9, number])}}
        if number % every == 0:
            arguments = {"order_id": facts["order"], "amount": chance.randrange(10, 5000)}
            payload, title = {"tool": "refund", "arguments": arguments}, f"Approve refund({arguments})?"
            terms = {
                "deadline": 4e9 - number if number else 1.0,
                "assignee": "finance" if number else "local",
            }
            opened = [
                Request(f"req_{number}", "approval", title, payload, SCHEMA, run.id, "p", number, **terms)
            ]
            run.status = "waiting"
        lease = await store.acquire(run.app, run.session, "benchmark", 600, lambda _: False)
        await store.commit(lease, run, Changes(opened=opened, is_last=True))

    async def converse(first: int) -> None:
        for number in range(first, min(runs, first + 4)):
            await write(number)

    for start in range(0, runs, 2000):
        await asyncio.gather(*map(converse, range(start, min(runs, start + 2000), 4)))
    await store.close()


SEARCHES = {  # each with how many rows it must give, where that is the same at every size
    "Runs, a rare Chinese word": ("runs", {"q": "破损"}, 1),
    "Runs, part of an order number": ("runs", {"q": "d-0000007"}, 1),
    "Runs, no match": ("runs", {"q": "nowhere"}, 0),
    "Runs, two common words": ("runs", {"q": "kettle refund"}, 50),
    "Runs, a common word, by cost": ("runs", {"q": "退款", "sort": "cost"}, 50),
    "Runs, a status and no match": ("runs", {"q": "没有这个词", "status": "done"}, 0),
    "Runs, mine": ("runs", {"mine": True}, 1),
    "Cases, a rare word": ("cases", {"q": "破损", "sort": "newest"}, 1),
    "Cases, overdue, by deadline": ("cases", {"overdue": True, "sort": "deadline"}, None),
    "Inbox, a word of the conversation": ("inbox", {"q": "破损"}, 1),
    "Inbox, no match": ("inbox", {"q": "nowhere"}, 0),
    "Inbox, two words, by amount": ("inbox", {"q": "咖啡机 退款", "sort": "amount"}, None),
    "Inbox, mine and overdue": ("inbox", {"mine": True, "overdue": True}, 1),
}


def measure(path: Path) -> dict[str, float]:
    found = dict.fromkeys(SEARCHES, 0.0)
    with path.open("rb") as file:
        while file.read(2**22):
            pass
    with served(path) as http:
        for name, (route, query, count) in SEARCHES.items():
            for _ in range(5):
                began = time.perf_counter()
                items = http.get(route, params=query).raise_for_status().json()["items"]
                found[name] = max(found[name], time.perf_counter() - began)
            assert items if count is None else len(items) == count, (name, len(items))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--store", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small, full = Path(folder, "small.db"), given.store or Path(folder, "full.db")
        asyncio.run(fill(small, max(1000, given.runs // 100), max(100, given.requests // 100)))
        if not full.exists():
            asyncio.run(fill(full, given.runs, given.requests))
        base, times = measure(small), measure(full)
    print(
        f"{given.runs:,} runs, {given.requests:,} open requests. The target is under {TARGET * 1000:.0f} ms."
    )
    for name, seconds in times.items():
        print(f"{name:<36}{seconds * 1000:6.0f} ms  {seconds / base[name]:5.1f} times that at a hundredth")
    sys.exit(max(times.values()) >= TARGET)


if __name__ == "__main__":
    main()
