"""The specialists. Code searches, a model picks out what matters, and code finds that in the documents."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, create_model

from callboard import Agent, CallboardError, Context, node, tool
from callboard.memory import Documents
from callboard.patterns import Brief
from callboard.toolbox import folder_search, python_sandbox

from .evidence import Quote, heading_of, numbers, originals, overlap, quotes_in

SAMPLES = Path(__file__).parent / "documents"
PASSAGE = 600  # characters
Sentence = Annotated[str, Field(max_length=300)]

CHART = """\
import json
import matplotlib.pyplot as plt

with open("figures.json", encoding="utf-8") as file:
    figures = json.load(file)
plt.rcParams["text.parse_math"] = False
figure, axes = plt.subplots(figsize=(6, 1.2 + 0.5 * len(figures["names"])), layout="constrained")
axes.bar_label(axes.barh(figures["names"], figures["values"]), padding=3)
axes.invert_yaxis()
axes.margins(x=0.12)
axes.set_title(figures["title"])
figure.savefig("chart.png", dpi=120)
"""


class Findings(BaseModel):
    question: str
    quotes: list[Quote]


class Analysis(BaseModel):
    """Of one competitor, or else a chart of several."""

    name: str = ""
    measure: str = ""
    value: float | None = None
    quotes: list[Quote] = []  # the first states the value, if there is one
    chart: str = ""  # an artifact's name
    problem: str = ""


class Picked(BaseModel):
    sentences: list[Sentence] = Field(min_length=1, max_length=4)


class Names(BaseModel):
    companies: list[Annotated[str, Field(max_length=60)]] = Field(max_length=8)


class Assessment(BaseModel):
    strength: Sentence
    weakness: Sentence


@tool(repeatable=True)
def open_folder(goal: str, ctx: Context) -> str:
    """Note the folder with the run, so that whoever answers a request later need not name it again."""
    named = os.environ.get("RESEARCH_FOLDER")
    folder = Path(named).expanduser().resolve() if named else None
    if folder and not folder.is_dir():
        raise CallboardError(f"RESEARCH_FOLDER names {folder}, which is not a folder.")
    ctx.state["folder"] = folder and str(folder)
    return goal


@tool(repeatable=True)
async def unread(ctx: Context) -> dict[str, str]:
    """The files that no search covered, and why."""
    return await Documents(ctx.state["folder"] or SAMPLES, chunk_size=PASSAGE).left_out(ctx)


search = folder_search(lambda ctx: ctx.state["folder"] or SAMPLES, limit=3, chunk_size=PASSAGE)
run_python = python_sandbox(timeout=60)

pick = Agent(
    "pick", instruction="Copy the sentences of the text that answer the question.", output_schema=Picked
)
list_names = Agent("list_names", instruction="List the companies that the text names.", output_schema=Names)
assess = Agent(
    "assess",
    instruction="Copy the sentence that gives the company's strength, and the one that gives its weakness.",
    output_schema=Assessment,
)
measure = Agent("measure", instruction="Give the number in the text that answers the question.")


def _asking(read: list[Quote], question: str) -> str:
    return f"Text: {' '.join(quote.text for quote in read)}\n\nQuestion: {question}"


@node
async def researcher(brief: Brief, ctx: Context) -> Findings:
    """Answers one question from the documents."""
    question = brief.text if brief.item is None else f"{brief.text} ({brief.item})"
    read = [quote for passage in await ctx.call(search, question) for quote in quotes_in(passage)]
    picked = (await ctx.call(pick, _asking(read, question))).sentences if read else []
    return Findings(question=question, quotes=originals(picked, read))


@node
async def scout(brief: Brief, ctx: Context) -> list[str]:
    """Lists the competitors."""
    passages = await ctx.call(search, f"{brief.text} competitors companies brands")
    read = [quote for passage in passages for quote in quotes_in(passage)]
    names = (await ctx.call(list_names, _asking(read, brief.text))).companies if read else []
    text = " ".join(quote.text for quote in read)
    return [name for name in dict.fromkeys(map(str.strip, names)) if name and name in text]


@node
async def analyst(brief: Brief, ctx: Context) -> Analysis:
    """Analyses each competitor, and finds the figure named in expects. A later task charts the figures."""
    if brief.item is None:
        return await _chart(brief, ctx)
    name, wanted = str(brief.item), brief.expects or brief.text
    passages = await ctx.call(search, f"{name} {wanted}") + await ctx.call(search, name)
    read = list(dict.fromkeys(quote for passage in passages for quote in _about(name, passage)))
    if not read:
        return Analysis(name=name, measure=wanted, problem="The documents do not mention it.")
    said = await ctx.call(assess, _asking(read, f"{brief.text} ({name})"))
    analysis = Analysis(name=name, measure=wanted, quotes=originals([said.strength, said.weakness], read))
    if found := await _figure(ctx, name, wanted, read):
        analysis.value, analysis.quotes = found[0], list(dict.fromkeys([found[1], *analysis.quotes]))
    return analysis


async def _figure(ctx: Context, name: str, wanted: str, read: list[Quote]) -> tuple[float, Quote] | None:
    """A model is asked only if the sentences about the figure hold several numbers, and must choose one."""
    stating = [quote for quote in read if overlap(wanted, quote.text) > 0.5]
    stating = stating or [quote for quote in read if overlap(wanted, quote.text) >= 0.5]
    options = {number: quote for quote in reversed(stating) for number in sorted(numbers(quote.text))}
    if len(options) < 2:
        return next(iter(options.items()), None)
    choices: Any = Literal[(*(f"{number:.12g}" for number in options), "none")]
    choose = dataclasses.replace(measure, output_schema=create_model("Figure", number=choices))
    chosen = (await ctx.call(choose, _asking(stating, f"What is the {wanted} of {name}?"))).number
    return next((pair for pair in options.items() if f"{pair[0]:.12g}" == chosen), None)


def _about(name: str, passage: dict[str, Any]) -> list[Quote]:
    """All of a passage whose file or heading has the name. Of any other, the sentences that have it."""
    is_subject = name.casefold() in f"{passage['source']} {heading_of(passage)}".casefold()
    return [quote for quote in quotes_in(passage) if is_subject or name.casefold() in quote.text.casefold()]


def parts_in(results: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Those with this key. A task's result is JSON, and a list if the task ran once for each item."""
    parts = (part for one in results.values() for part in (one if isinstance(one, list) else [one]))
    return [part for part in parts if isinstance(part, dict) and key in part]


async def _chart(brief: Brief, ctx: Context) -> Analysis:
    known = [Analysis(**one) for one in parts_in(brief.results, "measure") if one.get("value") is not None]
    known = [one for one in known if one.measure == known[0].measure]
    if not known:
        return Analysis(problem="There is no chart, because no figures were found.")
    title = known[0].measure
    figures = {"title": title, "names": [one.name for one in known], "values": [one.value for one in known]}
    data = await ctx.save_artifact("figures.json", json.dumps(figures, ensure_ascii=False))
    drawn = await ctx.call(run_python, code=CHART, files=[data.id])
    if not any(artifact["name"] == "chart.png" for artifact in drawn["artifacts"]):
        why = drawn.get("note") or drawn.get("error", "").strip().rpartition("\n")[2]
        return Analysis(problem=f"The chart could not be drawn. {why}")
    return Analysis(measure=title, chart="chart.png")
