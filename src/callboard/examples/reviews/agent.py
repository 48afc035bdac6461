"""A model labels each review, code counts the labels, and a model sums up what people say.

Send "sample" for the bundled table, the text of one review, or your own table as an attachment.
To keep each review's label: callboard batch reviews:sentiment FILE --column review --out labelled.xlsx
"""

import asyncio
import tempfile
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from callboard import Agent, Artifact, CallboardError, Context, node, tool
from callboard.patterns import fan_out
from callboard.tables import read_table

SAMPLE = Path(__file__).with_name("sample.csv")
COLUMNS = ("review", "text", "comment", "评论", "评价")
QUOTED = 20  # reviews of each kind that a summary reads, so that its prompt stays small

# `callboard run` attaches a file of these kinds that its operator names. Nobody else's text is ever a path.
attach_suffixes = (".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods")


class Verdict(BaseModel):
    sentiment: Literal["positive", "negative", "neutral"]


sentiment = Agent(
    name="sentiment",
    instruction="Read the customer's review. Say whether it is positive, negative or neutral.",
    output_schema=Verdict,
)

summary = Agent(
    name="summary",
    instruction="You summarise customer reviews in one short English sentence. Use only what they say.",
)

label_all = fan_out(sentiment, concurrency=8, on_error="collect")


def reviews_in(path: Path) -> list[str]:
    faults = []
    for column in COLUMNS:
        try:
            return [str(row[column]) for row in read_table(path, column) if row[column]]
        except CallboardError as fault:
            faults.append(str(fault).replace(str(path), path.name))
    raise CallboardError(next((fault for fault in faults if "has no column" not in fault), faults[0]))


@tool(repeatable=True)
async def load_reviews(tables: list[Artifact], ctx: Context) -> list[str]:
    """Those of the attached tables, or else of the sample."""
    reviews = [] if tables else reviews_in(SAMPLE)
    for table in tables:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, table.name.replace(":", "_"))  # on Windows, C:name is outside the folder
            path.write_bytes(await ctx.read_artifact(table))
            reviews += await asyncio.to_thread(reviews_in, path)
    return reviews


@node(name="reviews")
async def root_agent(message: str, ctx: Context) -> str:
    """Tell the sentiment of one review, or sum up an attached table of them."""
    message, tables = message.strip(), await ctx.artifacts()
    if message != "sample" and not tables:
        if message.lower().endswith(attach_suffixes):
            raise CallboardError(
                f"No table is attached, and a message such as {message[-80:]!r} is never read as a path. "
                "Attach the file. On the command line, check that it exists."
            )
        verdict: Verdict = await ctx.call(sentiment, message)
        return verdict.sentiment

    reviews = await ctx.call(load_reviews, tables)
    if not reviews:
        return "That table holds no reviews."
    # The first goes alone, so that a model that cannot be reached fails once and not for every review.
    verdicts = [await ctx.call(sentiment, reviews[0]), *await ctx.call(label_all, reviews[1:])]
    groups: dict[str, list[str]] = {"positive": [], "negative": [], "neutral": []}
    for review, each in zip(reviews, verdicts, strict=True):
        groups.setdefault(each.sentiment if isinstance(each, Verdict) else "unread", []).append(review)

    counts = ", ".join(f"{len(group)} {kind}" for kind, group in groups.items())
    lines = [f"{'' if tables else 'Sample data. '}Reviews: {len(reviews)} ({counts})."]
    for kind, heading, verb in (("positive", "Praise", "like"), ("negative", "Complaints", "complain about")):
        if group := groups[kind]:
            spread = group[:: 1 + (len(group) - 1) // QUOTED]
            quotes = "\n".join(f"- {review[:300]}" for review in spread)
            said = await ctx.call(summary, f"{quotes}\n\nIn one sentence, what do these customers {verb}?")
            lines.append(f"{heading}: {said.strip()}")
    return "\n".join(lines)
