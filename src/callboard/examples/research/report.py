"""The writer words the report. Code checks its citations, and adds the table, the chart and the sources."""

import itertools
import re
from typing import Annotated

from pydantic import BaseModel, Field

from callboard import Agent, Context, node
from callboard.patterns import Brief

from .evidence import Quote, backing, sentences
from .workers import Analysis, Findings, parts_in, unread

_WHOLE = re.compile(r"[.!?。！？]\W{0,2}$")
_ENOUGH = 0.51  # most of a sentence's words must be in the notes that it cites
_MOST_UNREAD = 50
Heading = Annotated[str, Field(max_length=80)]


class Statement(BaseModel):
    notes: list[int] = Field(min_length=1, max_length=3)
    text: str = Field(max_length=500)


class Section(BaseModel):
    heading: Heading
    statements: list[Statement] = Field(min_length=1, max_length=4)


class Opening(BaseModel):
    title: Heading
    summary: Statement


_RULES = "Each statement gives the numbers of the notes that it rests on. Add no facts of your own."
write = Agent(
    "write",
    instruction=f"Write one section of a market report, in the language of the question. {_RULES}",
    output_schema=Section,
)
sum_up = Agent(
    "sum_up",
    instruction="Give a market report's title, and a summary of two sentences that meets the goal, "
    f"in the language of the goal. {_RULES}",
    output_schema=Opening,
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
    findings = [Findings(**part) for part in parts_in(brief.results, "question")]
    analyses = [Analysis(**part) for part in parts_in(brief.results, "measure")]
    parts: list[Findings | Analysis] = [*findings, *analyses]
    notes = list(dict.fromkeys(quote for part in parts for quote in part.quotes))
    if not notes:
        blocks = [f"# {_plain(brief.text)}", "Nothing about this was found in the documents."]
        return "\n\n".join(blocks + await _not_read(ctx)) + "\n"
    owners = {quote: f"{one.name}: " for one in analyses for quote in one.quotes}

    def listed(quotes: list[Quote]) -> str:
        return "".join(f"{notes.index(one) + 1}. {owners.get(one, '')}{one.text}\n" for one in quotes)

    # A call for each section, since a small model given all the notes files them under the wrong headings.
    shares = _share_out(findings)
    opening, *sections = await ctx.parallel(
        ctx.call(sum_up, f"{listed(notes)}\nGoal: {brief.text}"),
        *(ctx.call(write, f"{listed(own)}\nQuestion: {question}") for question, own in shares),
    )

    citations, left_out = Citations(), 0
    blocks = [f"# {_plain(opening.title)}"]
    if not ctx.state["folder"]:
        blocks.append("*From fictional sample documents: every name and figure is made up.*")

    def paragraph(statements: list[Statement], otherwise: list[Quote]) -> str:
        nonlocal left_out
        claims = {
            text: statement.notes
            for statement in statements
            for text in sentences(re.sub(r"\s*\[\d+\]", "", statement.text))
            if _WHOLE.search(text)
        }
        checked = {text: _checked(text, cited, notes, owners) for text, cited in claims.items()}
        kept = {text: quotes for text, quotes in checked.items() if quotes}
        left_out += len(claims) - len(kept)
        kept = kept or {quote.text: [quote] for quote in otherwise}
        return " ".join(f"{_plain(text)} {citations.of(quotes)}" for text, quotes in kept.items())

    blocks += filter(None, [paragraph([opening.summary], [])])
    for section, (_, own) in zip(sections, shares, strict=True):
        blocks += [f"## {_plain(section.heading)}", paragraph(section.statements, own)]
    blocks += _competitors(analyses, citations)
    blocks += [f"No answer was found to: {_plain(one.question)}" for one in findings if not one.quotes]
    blocks += ["## Sources", "\n".join(citations.sources())]
    if left_out:
        blocks.append(f"*Sentences left out because no source bears them out: {left_out}.*")
    return "\n\n".join(blocks + await _not_read(ctx)) + "\n"


async def _not_read(ctx: Context) -> list[str]:
    files = [f"- {_plain(name)}: {_plain(why)}" for name, why in (await ctx.call(unread)).items()]
    more = [f"- and {len(files) - _MOST_UNREAD} more"] if files[_MOST_UNREAD:] else []
    return ["## Files that were not read", "\n".join(files[:_MOST_UNREAD] + more)] if files else []


def _share_out(findings: list[Findings]) -> list[tuple[str, list[Quote]]]:
    """Each quote goes to the question whose researcher ranked it highest."""
    ranked = sorted((rank, n) for n, one in enumerate(findings) for rank in range(len(one.quotes)))
    homes = {findings[n].quotes[rank]: n for rank, n in reversed(ranked)}
    shares = [(one.question, [q for q in one.quotes if homes[q] == n]) for n, one in enumerate(findings)]
    return [share for share in shares if share[1]]


def _checked(text: str, numbers: list[int], notes: list[Quote], owners: dict[Quote, str]) -> list[Quote]:
    """The notes that a sentence cites, or others that fit better. None, if nothing read bears it out."""

    def fit(quotes: list[Quote]) -> float:
        return backing(
            text, [one.model_copy(update={"text": owners.get(one, "") + one.text}) for one in quotes]
        )

    cited = [notes[number - 1] for number in dict.fromkeys(numbers) if 1 <= number <= len(notes)]
    for note in list(cited):  # a note that adds nothing is no source
        if fit(others := [other for other in cited if other != note]) >= fit(cited):
            cited = others
    best = max([cited, *([note] for note in notes)], key=fit)
    if fit(best) < _ENOUGH:  # it may join two sentences of one document
        pairs = [[a, b] for a, b in itertools.combinations(notes, 2) if a.source == b.source]
        best = max(pairs, key=fit, default=[])
    return best if fit(best) >= _ENOUGH else []


def _competitors(analyses: list[Analysis], citations: Citations) -> list[str]:
    blocks = []
    for measure in dict.fromkeys(one.measure for one in analyses if one.name):
        rows = [f"| Competitor | {_plain(measure)} | What the documents say |", "|---|---|---|"]
        for one in (one for one in analyses if one.name and one.measure == measure):
            known = one.value is not None
            figure = f"{one.value:,.12g} {citations.of(one.quotes[:1])}" if known else "not found"
            says = " ".join(f"{_plain(quote.text)} {citations.of([quote])}" for quote in one.quotes[known:])
            rows.append(f"| {_plain(one.name)} | {figure} | {says or one.problem} |")
        blocks.append("\n".join(rows))
    for one in analyses:
        if not one.name:
            blocks.append(f"![{_plain(one.measure)}]({one.chart})" if one.chart else _plain(one.problem))
    return ["## Competitors compared", *blocks] if blocks else []


def _plain(text: str) -> str:
    """On one line, and unable to make a link, an image, a tag, a cell or a citation of its own."""
    return re.sub(r"[\\\[\]<>|]", r"\\\g<0>", " ".join(text.split()))
