"""How often ExampleRouter is right, and how often it declines what it should.

python benchmarks/routing.py          score it on the cases in ../shared/data/routing
python benchmarks/routing.py --fit    find the constants of its confidence, without reading any case
"""

import argparse
import asyncio
import dataclasses
import gzip
import json
import math
import random
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from callboard.models import Embedder, load_embedder
from callboard.routing import ExampleRouter

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "routing"
MODEL = "Xenova/all-MiniLM-L6-v2"
SETS = ("banking77", "clinc150", "crosswoz")


class Remembering(Embedder):
    """Embeds each text once, however many routers ask."""

    def __init__(self):
        self.name, self._model, self._known = MODEL, load_embedder(MODEL), {}

    async def embed(self, texts):
        new = [text for text in dict.fromkeys(texts) if text not in self._known]
        self._known.update(zip(new, await self._model.embed(new), strict=True))
        return [self._known[text] for text in texts]


def by_label(name, part):
    groups = defaultdict(list)
    with gzip.open(DATA / f"{name}-{part}.jsonl.gz", "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            groups[row["label"]].append(row["text"])
    return dict(groups)


def flat(groups):
    return [(text, label) for label, texts in groups.items() for text in texts]


def small_routers(examples, cases, strays, count, rng):
    """Routers of 2 to 5 labels with 3 to 5 examples each, with requests in and out of their scope."""
    for _ in range(count):
        labels = rng.sample(list(examples), min(rng.randint(2, 5), len(examples)))
        size = rng.randint(3, 5)
        inside = rng.sample(flat({label: cases[label] for label in labels}), 8)
        outside = rng.sample(strays or flat({k: v for k, v in cases.items() if k not in labels}), 4)
        taught = {label: rng.sample(examples[label], size) for label in labels}
        yield taught, inside + [(text, None) for text, _ in outside]


async def report(title, trials, embedder):
    outcomes, started = [], time.perf_counter()
    for examples, cases in trials:
        router, default = ExampleRouter(examples, embedder, threshold=0), ExampleRouter(examples).threshold
        for text, label in cases:
            choice = await router.choose(text)
            outcomes.append((label, choice.label == label, choice.confidence >= default))
    each = (time.perf_counter() - started) / len(outcomes)
    inside = [(right, sure) for label, right, sure in outcomes if label]
    declined = [not sure for label, _, sure in outcomes if not label]
    shares = (
        [right for right, _ in inside],
        [right and sure for right, sure in inside],
        [sure and not right for right, sure in inside],
        declined,
    )
    columns = "".join(f"{fmean(share):>11.1%}" if share else f"{'':>11}" for share in shares)
    print(f"{title:<44}{columns}{each * 1000:>8.1f}", flush=True)


async def score(names):
    print(f"{'':<44}{'threshold=0':>11}{'default: right':>15}{'wrong':>7}{'declined':>11}{'ms':>8}")
    for name in names:
        examples, cases = by_label(name, "examples"), by_label(name, "cases")
        first = {label: texts[:10] for label, texts in examples.items()}
        strays = [(text, None) for text in cases.get(None, [])]
        for embedder in (None, MODEL):
            how = "MiniLM" if embedder else "no embedder"
            await report(f"{name}, {len(first)} labels, {how}", [(first, flat(cases))], embedder)
            if name != "crosswoz":
                trials = small_routers(examples, cases, strays, 100, random.Random(0))
                await report(f"{name}, 2 to 5 labels, {how}", trials, embedder)


def practice(rng):
    """Trials made from the examples files alone. Labels that a router was not taught stand for strays."""
    for name in ("banking77", "clinc150"):
        examples = by_label(name, "examples")
        first = {label: texts[:10] for label, texts in examples.items()}
        rest = {label: rng.sample(texts[10:], 8) for label, texts in examples.items()}
        yield from small_routers(first, rest, [], 100, rng)
        for size in (20, len(first) * 9 // 10):
            taught = {label: first[label] for label in rng.sample(list(first), size)}
            cases = [(text, label if label in taught else None) for text, label in flat(rest)]
            inside, outside = [c for c in cases if c[1]], [c for c in cases if not c[1]]
            yield taught, inside + rng.sample(outside, min(len(outside), len(inside) // 8))


async def fit():
    for embedder in (None, Remembering()):
        trials, samples = list(practice(random.Random(0))), []
        if embedder:
            await embedder.embed([text for _, cases in trials for text, _ in cases])
        for examples, cases in trials:
            router = ExampleRouter(examples, embedder)
            for text, label in cases:
                scores, odds = await router._scores(text)
                samples.append((scores, router.labels[scores.index(max(scores))] == label))
        print("With embeddings:" if embedder else "Without:", descend(odds, samples))
        await report("The same trials, with today's constants", trials, embedder)


def descend(odds, samples):
    """Lower the log loss one constant at a time."""

    def loss(odds):
        chances = ((odds.confidence(scores), right) for scores, right in samples)
        return -fmean(math.log(max(chance if right else 1 - chance, 1e-4)) for chance, right in chances)

    least = loss(odds)
    for step in (0.02, 0.01, 0.005):
        before = math.inf
        while least < before:
            before = least
            for name in dataclasses.asdict(odds):
                for change in (step, -step):
                    tried = dataclasses.replace(odds, **{name: round(getattr(odds, name) + change, 3)})
                    if getattr(tried, name) > 0 and (value := loss(tried)) < least:
                        odds, least = tried, value
    return odds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--set", choices=SETS, action="append", help="score only this data set")
    options = parser.parse_args()
    if not DATA.is_dir():
        sys.exit(f"The data is not at {DATA}.")
    asyncio.run(fit() if options.fit else score(options.set or SETS))
