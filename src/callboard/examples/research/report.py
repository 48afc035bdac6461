"""The writer words the report. Code checks its citations, and adds the table, the chart and the sources."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, Field

from callboard import Agent, Context, node
from callboard.patterns import Brief

from .evidence import Quote, backing
from .workers import Analysis, Findings, Sentence, analyses_in

_ENOUGH = 0.4  # of a statement's words must be in the notes that it cites
Heading = Annotated[str, Field(max_length=80)]


class Statement(BaseModel):
    notes: list[int] = Field(min_length=1, max_length=3)
    text: Sentence


class Section(BaseModel):
    heading: Heading
    statements: list[Statement] = Field(min_length=1, max_length=4)


class Draft(BaseModel):
    title: Heading
    sections: list[Section] = Field(min_length=2, max_length=4)


write = Agent(
    "write",
    instruction="Write a short market report from the numbered notes, in the language of the goal. "
    "Each statement gives the numbers of the notes that it rests on. Add no facts of your own.",
    output_schema=Draft,
)


class Citations:
    """Numbers the quotes in the order in which the report cites them."""

    def __init__(self) -> None:
        self._cited: dict[Quote, int] = {}

    def of(self, quotes: list[Quote]) -> str:
        return "".join(f"[{self._cited.setdefault(quote, len(self._cited) + 1)}]" for quote in quotes)

    def sources(self) -> list[str]:
        return [f'{n}. {_plain(quote.source)}: "{_plain(quote.text)}"' for quote, n in self._cited.items()]


@node
async def writer(brief: Brief, ctx: Context) -> str:
    findings, analyses = _findings_in(brief.results), analyses_in(brief.results)
    parts: list[Findings | Analysis] = [*findings, *analyses]
    notes = list(dict.fromkeys(quote for part in parts for quote in part.quotes))
    if not notes:
        return f"# {_plain(brief.text)}\n\nNothing about this was found in the documents.\n"
    owners = {quote: f"{one.name}: " for one in analyses for quote in one.quotes}
    listed = "\n".join(f"{n}. {owners.get(note, '')}{note.text}" for n, note in enumerate(notes, 1))
    draft = await ctx.call(write, f"Notes:\n{listed}\n\nGoal: {brief.text}")

    citations, said, left_out = Citations(), set(), 0
    blocks = [f"# {_plain(draft.title)}"]
    if not ctx.state["folder"]:
        blocks.append("*From fictional sample documents: every name and figure is made up.*")
    for section in draft.sections:
        sentences = []
        for statement in section.statements:
            text = _plain(re.sub(r"\s*\[\d+\]", "", statement.text))
            if not (cited := _checked(text, statement.notes, notes, owners)):
                left_out += 1
            elif text not in said:
                said.add(text)
                sentences.append(f"{text} {citations.of(cited)}")
        blocks += [f"## {_plain(section.heading)}", " ".join(sentences)] if sentences else []
    blocks += _competitors(analyses, citations)
    blocks += [f"No answer was found to: {_plain(one.question)}" for one in findings if not one.quotes]
    blocks += ["## Sources", "\n".join(citations.sources())]
    if left_out:
        blocks.append(f"*Statements left out because no source bears them out: {left_out}.*")
    return "\n\n".join(blocks) + "\n"


def _checked(text: str, numbers: list[int], notes: list[Quote], owners: dict[Quote, str]) -> list[Quote]:
    """The notes that a statement cites, or one that fits it better. None, if nothing read bears it out."""

    def fit(quotes: list[Quote]) -> float:
        return backing(
            text, [one.model_copy(update={"text": owners.get(one, "") + one.text}) for one in quotes]
        )

    cited = [notes[number - 1] for number in dict.fromkeys(numbers) if 1 <= number <= len(notes)]
    for note in list(cited):  # a note that adds nothing is no source
        if fit(others := [other for other in cited if other != note]) >= fit(cited):
            cited = others
    best = max([cited, *([note] for note in notes)], key=fit)
    return best if fit(best) >= _ENOUGH else []


def _findings_in(results: dict[str, Any]) -> list[Findings]:
    parts = (
        part for result in results.values() for part in (result if isinstance(result, list) else [result])
    )
    return [Findings(**part) for part in parts if isinstance(part, dict) and "question" in part]


def _competitors(analyses: list[Analysis], citations: Citations) -> list[str]:
    blocks = []
    for measure in dict.fromkeys(one.measure for one in analyses if one.name):
        rows = [f"| Competitor | {_plain(measure)} | What the documents say |", "|---|---|---|"]
        for one in analyses:
            if one.name and one.measure == measure:
                known = one.value is not None
                figure = f"{one.value:,.12g} {citations.of(one.quotes[:1])}" if known else "not found"
                says = " ".join(
                    f"{_plain(quote.text)} {citations.of([quote])}" for quote in one.quotes[known:]
                )
                rows.append(f"| {_plain(one.name)} | {figure} | {says or one.problem} |")
        blocks.append("\n".join(rows))
    for one in analyses:
        if not one.name:
            blocks.append(f"![{_plain(one.measure)}]({one.chart})" if one.chart else _plain(one.problem))
    return ["## Competitors compared", *blocks] if blocks else []


def _plain(text: str) -> str:
    """On one line, and unable to make a link, an image, a tag, a cell or a citation of its own."""
    return re.sub(r"[\\\[\]<>|]", r"\\\g<0>", " ".join(text.split()))
