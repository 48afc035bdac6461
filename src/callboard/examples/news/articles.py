"""Finding an article, and the checks that code can make on what a model wrote about it."""

import re
from pathlib import Path

import chardet

SAMPLES = Path(__file__).parent / "samples"
SUFFIXES = (".txt", ".md")
_ENGLISH = re.compile(r"\b(?:the|of|and|to|is|that|with|for|has|it|by|from|were|are|on|at)\b", re.IGNORECASE)
_NUMBER = re.compile(r"\d+(?:[.,\u202f\u00a0]\d+)*")
_SHORTEST = 60


def read_article(source: str, attached: list[bytes]) -> str:
    """The text of the attached files or of a bundled sample, or else `source` itself. It is never a path."""
    source, samples = source.strip(), {path.stem: path for path in sorted(SAMPLES.glob("*.txt"))}
    if attached:
        text = "\n\n".join(map(_decode, attached))
    elif source in samples:
        text = samples[source].read_text(encoding="utf-8")
    elif source.lower().endswith(SUFFIXES) and "\n" not in source:
        raise ValueError(
            f"No article is attached, and a message such as {source[-80:]!r} is never read as a path. "
            "Attach the file. On the command line, check that it exists."
        )
    elif re.fullmatch(r"https?://\S+", source):
        raise ValueError("This example does not fetch web pages. Paste the article, or attach a .txt file.")
    else:
        text = source
    if len(text.strip().encode()) < _SHORTEST:
        raise ValueError(
            "That is too short for an article. Paste one, attach a .txt or .md file, "
            f"or try a sample: {', '.join(samples)}."
        )
    return text.strip()


def _decode(content: bytes) -> str:
    if not (encoding := chardet.detect(content, prefer_superset=True)["encoding"]):
        raise ValueError("The file is not text. Save it as a .txt file.")
    return content.decode(encoding, "replace")


def is_english(text: str) -> bool:
    """Mostly ASCII, with a fair share of the commonest English words."""
    is_ascii = sum(map(str.isascii, text)) > 0.95 * len(text)
    return is_ascii and len(_ENGLISH.findall(text)) >= len(text.split()) / 10


def missing_numbers(original: str, translation: str) -> list[str]:
    """Numbers up to 12 are let off, since they may rightly become a word or a month."""
    kept = set(map(_digits, _NUMBER.findall(translation)))
    numbers = dict.fromkeys(_NUMBER.findall(original))
    return [number for number in numbers if _digits(number) not in kept and float(_digits(number)) > 12]


def _digits(number: str) -> str:
    return re.sub(r"\D", "", number)
