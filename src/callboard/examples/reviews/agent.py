"""A model labels each review, code counts the labels, and a model sums up what people say.

Send "sample" for the bundled table, the path of your own table, or the text of one review.
To keep each review's label: callboard batch reviews:sentiment FILE --column review --out labelled.xlsx
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from callboard import Agent, CallboardError, Context, node, tool
from callboard.patterns import fan_out
from callboard.tables import read_table

SAMPLE = Path(__file__).with_name("sample.csv")
COLUMNS = ("review", "text", "comment", "评论", "评价")
QUOTED = 20  # reviews of each kind that a summary reads, so that its prompt stays small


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


@tool(repeatable=True)
def load_reviews(path: str) -> list[str]:
    faults = []
    for column in COLUMNS:
        try:
            table = read_table(SAMPLE if path == "sample" else Path(path).expanduser(), column)
        except CallboardError as fault:
            faults.append(fault)
        else:
            return [str(row[column]) for row in table if row[column]]
    raise next((fault for fault in faults if "has no column" not in str(fault)), faults[0])


@node(name="reviews")
async def root_agent(message: str, ctx: Context) -> str:
    """Tell the sentiment of one review, or sum up a table of them."""
    message = message.strip()
    if message != "sample" and not message.lower().endswith(
        (".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods")
    ):
        verdict: Verdict = await ctx.call(sentiment, message)
        return verdict.sentiment

    reviews = await ctx.call(load_reviews, message)
    if not reviews:
        return "That table holds no reviews."
    # The first goes alone, so that a model that cannot be reached fails once and not for every review.
    verdicts = [await ctx.call(sentiment, reviews[0]), *await ctx.call(label_all, reviews[1:])]
    groups: dict[str, list[str]] = {"positive": [], "negative": [], "neutral": []}
    for review, each in zip(reviews, verdicts, strict=True):
        groups.setdefault(each.sentiment if isinstance(each, Verdict) else "unread", []).append(review)

    counts = ", ".join(f"{len(group)} {kind}" for kind, group in groups.items())
    lines = [f"{'Sample data. ' if message == 'sample' else ''}Reviews: {len(reviews)} ({counts})."]
    for kind, heading, verb in (("positive", "Praise", "like"), ("negative", "Complaints", "complain about")):
        if group := groups[kind]:
            spread = group[:: 1 + (len(group) - 1) // QUOTED]
            quotes = "\n".join(f"- {review[:300]}" for review in spread)
            said = await ctx.call(summary, f"{quotes}\n\nIn one sentence, what do these customers {verb}?")
            lines.append(f"{heading}: {said.strip()}")
    return "\n".join(lines)
