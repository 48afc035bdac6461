"""How long a text is in tokens, near enough, without any model's tokenizer."""

import math

from callboard.base.values import dumps
from callboard.models import Message

_PER_MESSAGE = 4
_PER_FILE = 1500


def estimate(text: str) -> int:
    """One token for each Chinese character, and one for three and a half others. It errs on the high side."""
    wide = (len(text.encode(errors="replace")) - len(text)) // 2
    return wide + math.ceil((len(text) - wide) / 3.5)


def estimate_message(message: Message) -> int:
    calls = sum(estimate(call.name + dumps(call.arguments)) + _PER_MESSAGE for call in message.calls)
    return estimate(message.text) + calls + _PER_FILE * len(message.files) + _PER_MESSAGE


def pages(text: str, tokens: int) -> list[str]:
    """The text in pieces of at most about that many tokens: three bytes of UTF-8 are never more than one."""
    found, start = [], 0
    while start < len(text):
        piece = (
            text[start : start + 3 * tokens].encode(errors="replace")[: 3 * tokens].decode(errors="ignore")
        )
        found.append(piece or text[start])
        start += len(found[-1])
    return found or [""]
