"""How long recall takes over 100,000 memories, by text search: python benchmarks/recall.py

The memories are generated: English and Chinese sentences, with words drawn by Zipf's law. Every one has
"customer order" or 客户订单, so those are as common as words can be. Exits with 1 if a search is too slow,
or misses the old memories that were planted for it.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from callboard import Runner
from callboard.memory import LongTerm

TARGET_MS = 50
REPEATS = 9
ENGLISH = "refund delivery prefers address parcel invoice late email size blue gift store card weekend"
CHINESE = "快递 喜欢 地址 发票 商品 周末 电话 尺码 蓝色 礼物 门店 优惠 包裹 会员"
PLANTED = ["上次那双鞋我想申请退款，因为开胶了", "The customer is allergic to peanuts", "我养了一只猫"]
LONG = "你好，我上个周末在门店买的蓝色商品一直没有收到快递，订单的地址和电话都没问题，发票也没开，"
# Each query, and the planted memory that must be among its five results.
QUERIES = {
    "one Chinese word": ("退款", PLANTED[0]),
    "one character": ("猫", PLANTED[2]),
    "Chinese question": ("这个客户的订单可以申请退款吗？", PLANTED[0]),
    "English question": ("Is the customer with this order allergic to anything?", PLANTED[1]),
    "only common words": ("customer order refund delivery prefers address parcel", None),
    "only common, Chinese": ("客户订单快递喜欢地址发票", None),
    "common, never together": ("customer order 客户订单", None),
    "long message": (f"{LONG}那双鞋开胶了，我想申请退款。 {ENGLISH}", PLANTED[0]),
}


def sentences(count):
    chance = random.Random(1)
    letters, characters = "bcdfghklmnprtaeiou", [chr(code) for code in range(0x4E00, 0x5A00)]
    english = ENGLISH.split() + ["".join(chance.choices(letters, k=7)) for _ in range(20_000)]
    chinese = CHINESE.split() + ["".join(chance.choices(characters, k=2)) for _ in range(20_000)]
    zipf = list(itertools.accumulate(1 / rank for rank in range(1, len(english) + 1)))
    for number in range(count):
        drawn = chance.choices(chinese if number % 2 else english, cum_weights=zipf, k=chance.randint(6, 14))
        yield f"客户订单{''.join(drawn)}。" if number % 2 else f"The customer order {' '.join(drawn)}."


async def fill(runner, count, users):
    """The planted memories go in first, and then the users take turns."""
    memory, texts = LongTerm(), sentences(count)
    await memory.of(runner, "user0").remember(*PLANTED)
    batch = max(1, min(1000, count // users // 4))
    while any(memories := [list(itertools.islice(texts, batch)) for _ in range(users)]):
        await asyncio.gather(*(memory.of(runner, f"user{i}").remember(*m) for i, m in enumerate(memories)))


async def measure(count, users):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "store.db")
        began = time.perf_counter()
        async with Runner(abs, store=path) as runner:
            await fill(runner, count, users)
        seconds, megabytes = time.perf_counter() - began, path.stat().st_size / 1e6
        print(f"\n{count:,} memories of {users:,} user(s): written in {seconds:.0f} s, {megabytes:.0f} MB")
        print(f"{'query':24}{'median ms':>10}{'worst ms':>10}  planted")
        passed = True
        async with Runner(abs, store=path) as runner:
            memories = LongTerm().of(runner, "user0")
            for name, (query, planted) in QUERIES.items():
                times = []
                for _ in range(REPEATS):
                    began = time.perf_counter()
                    found = [memory.text for memory in await memories.recall(query)]
                    times.append(1000 * (time.perf_counter() - began))
                missed = planted not in found if planted else not found
                passed &= max(times) < TARGET_MS and not missed
                place = "MISSED" if missed else f"rank {found.index(planted) + 1}" if planted else ""
                print(f"{name:24}{statistics.median(times):10.1f}{max(times):10.1f}  {place}")
            began = time.perf_counter()
            await runner.delete_user("nobody")
            print(f"Compacting this store after a deletion: {time.perf_counter() - began:.1f} s")
        return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memories", type=int, default=100_000)
    parser.add_argument("--users", type=int, nargs="+", default=[1, 10, 1000])
    options = parser.parse_args()
    results = [asyncio.run(measure(options.memories, users)) for users in options.users]
    sys.exit(0 if all(results) else 1)
