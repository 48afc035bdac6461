"""Holding what a model says against what was really read."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z])|(?<=[。！？])|\n\s*\n|\n(?=\s*[-*|#])")
# A search puts a passage's headings on its first line. The first line of a wrapped sentence is not that.
_HEADING = re.compile(r"\A(?!\|).{0,150}[^.!?。！？，,\n]\n(?![a-z\n])")
_TABLE = re.compile(r"^\|.*\n\|[-|: ]+(?:\n\|.*)+", re.MULTILINE)
_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]{3,}")  # a Chinese character counts as a word
_CHINESE = re.compile(r"[\u2e80-\u9fff]")
_FILLER = frozenset("and are for has have its that the their this was were what which with".split())  # noqa: SIM905


class Quote(BaseModel, frozen=True):
    """A sentence as a document has it. Only code makes these, from what a search returned."""

    text: str
    source: str


def heading_of(passage: dict[str, Any]) -> str:
    found = None if "page" in passage else _HEADING.match(passage["text"])
    return found[0] if found else ""


def quotes_in(passage: dict[str, Any]) -> list[Quote]:
    source = passage["source"] + (f", page {passage['page']}" if "page" in passage else "")
    body = passage["text"].removeprefix(heading_of(passage))
    body = _TABLE.sub(_rows_in_words, body)
    return [Quote(text=text, source=source) for text in sentences(body) if not _is_aside(text)]


def _rows_in_words(table: re.Match[str]) -> str:
    """A row is quoted with its columns' names, or its figures would mean nothing."""
    names, _, *rows = (re.split(r"(?<!\\)\|", line)[1:-1] for line in table[0].splitlines())
    pairs = ([(a.strip(), b.strip()) for a, b in zip(names, row, strict=False)] for row in rows)
    return "".join("\n\n" + "; ".join(f"{a}: {b}" for a, b in row if b) + "\n\n" for row in pairs)


def sentences(text: str) -> list[str]:
    return [" ".join(part.split()) for part in _SENTENCE_END.split(text) if part.strip()]


def _is_aside(sentence: str) -> bool:
    return sentence.startswith("(") and sentence.endswith(")")


def numbers(text: str) -> set[float]:
    return {float(number.replace(",", "")) for number in _NUMBER.findall(text)}


def overlap(claim: str, text: str) -> float:
    """The share of a claim's words that the text has too."""
    claimed, present = (
        {word.removesuffix("s") for word in _WORD.findall(each.casefold()) if word not in _FILLER}
        for each in (claim, text)
    )
    return len(claimed & present) / len(claimed) if claimed else 0.0


def backing(claim: str, quotes: Sequence[Quote]) -> float:
    """How well the quotes bear a claim out. Not at all, if it has a number that they lack."""
    text = " ".join(quote.text for quote in quotes)
    if not quotes or not numbers(claim) <= numbers(text):
        return 0.0
    is_translated = bool(_CHINESE.search(claim)) != bool(_CHINESE.search(text))
    # Across languages only numbers can be compared: enough for a citation, but not for a copy.
    return 0.55 if is_translated else overlap(claim, text)


def originals(copies: Iterable[str], read: Sequence[Quote]) -> list[Quote]:
    """The sentences that a model meant to copy. What it made up has none."""
    found = []
    for copy in copies:
        for part in sentences(copy):
            best = max(read, key=lambda quote: backing(part, [quote]), default=None)
            if best is not None and backing(part, [best]) >= 0.6:
                found.append(best)
    return list(dict.fromkeys(found))
