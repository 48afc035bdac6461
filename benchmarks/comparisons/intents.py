"""Four ways to tell a bank customer's intent, all taught with the same examples from BANKING77."""

import dataclasses
import gzip
import json
import os
import random
import re
from pathlib import Path

from callboard import Agent, tool
from callboard.models import load_model
from callboard.patterns import route, vote
from callboard.routing import ExampleRouter

DATA = Path(__file__).resolve().parents[3] / "shared" / "data" / "routing"
LABELS, EXAMPLES_EACH = 8, 3
TEMPERATURE = 0.8  # of the voters. At 0 they would all give the single call's answer


def rows(part: str) -> list[tuple[str, str]]:
    with gzip.open(DATA / f"banking77-{part}.jsonl.gz", "rt", encoding="utf-8") as lines:
        found = list(map(json.loads, lines))
    return [(" ".join(row["text"].split()), re.sub(r"\W", "", row["label"]).lower()) for row in found]


def cases(key: str, size: int) -> list[dict[str, str]]:
    """Test requests with these labels. A larger sample starts with the smaller one."""
    chosen = [{"input": text, key: label} for text, label in rows("cases") if label in examples]
    random.Random(key).shuffle(chosen)
    return chosen[:size]


def branch(label: str):
    return tool(lambda: label, name=label, repeatable=True, reply="{result}")


_random, _taught = random.Random(0), rows("examples")
examples = {
    label: _random.sample([text for text, its in _taught if its == label], EXAMPLES_EACH)
    for label in _random.sample(sorted({label for _, label in _taught}), LABELS)
}
_branches = [branch(label) for label in examples]
# As example turns under a grammar, which is what a small model follows best.
_turns = [f"{text} -> {label} {{}}" for label, texts in examples.items() for text in texts]
_random.shuffle(_turns)
_model = os.environ.get("CALLBOARD_MODEL") or "local:"

model_router = Agent(
    name="model_router",
    model=load_model(_model, temperature=0),
    instruction="Pass each message of a bank's customer to the function that fits it best. "
    "Answer only with a function call.\n\n" + "\n".join(_turns),
    sub_agents=_branches,
)
example_router = route(ExampleRouter(examples, threshold=0), _branches, name="example_router")
one_call = dataclasses.replace(model_router, name="one_call")
_voter = dataclasses.replace(model_router, name="voter", model=load_model(_model, temperature=TEMPERATURE))
vote_of_3 = vote(_voter, n=3, name="vote_of_3")
