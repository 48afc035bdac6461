"""A second lock on the till: whatever a model decides, money moves only if the customer asked for it.

When in doubt it says no, and the customer is told what to write to go ahead.
"""

import re
from collections.abc import Sequence

from .tables import NUMBER

_REFUND = re.compile(r"\b(refund|return|cancel)\b|\b(money|send|sending)\b.*\bback\b|退|取消|不要了|不想要")
_QUESTION = re.compile(
    r"[?？吗呢]|是否|能不能|可不可以|能否|多少|多久|怎么|怎样|如何|什么|如果|政策|规定|规则|条件|期限|流程"
    r"|^(can|could|is|are|do|does|how|what|when|why|would|will)\b|\b(if|whether|policy|rules)\b"
)
_POLITE_DEMAND = re.compile(r"\b(can|could|would|will) you (please )?(refund|cancel)\b|(帮|给)我退")
_REFUSAL = re.compile(
    r"(n['’]t|\b(dont|not|no|never)) (want |need )?(a |to )?(refund|return|cancel)|(不|别)[想要用]?退"
)
_YES = re.compile(r"(yes|ok|okay|sure|go ahead|please|好的?|是的?|确认|确定|\W)+")


def asked_for_refund(messages: Sequence[str]) -> bool:
    """The last message demands one, or completes an earlier message with a number or a yes."""
    earlier, last = (text.lower() for text in ["", "", *messages][-2:])
    if _demands(last):
        return True
    if _QUESTION.search(last) or _REFUSAL.search(last):
        return False
    if re.search(NUMBER, last):
        return _demands(earlier)
    return bool(last.strip("!. ") and _YES.fullmatch(last) and _REFUND.search(earlier))


def _demands(message: str) -> bool:
    sentences = [part.strip() for part in re.split(r"(?<=[.!?。！？\n])", message)]
    return not _REFUSAL.search(message) and any(
        _POLITE_DEMAND.search(sentence) or (_REFUND.search(sentence) and not _QUESTION.search(sentence))
        for sentence in sentences
    )
