"""Finding email addresses, phone numbers, card numbers and Chinese ID numbers in text."""

import re
from collections.abc import Iterable

# Full-width forms to ASCII, one character for one, so that positions in the text stay the same.
HALF_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: 0x20, 0xA0: 0x20}

# Digits inside a code, such as ORD-20260901-001 or SF1234567890, are no number of a person's.
_BEFORE = r"(?<![0-9A-Za-z])(?<![0-9A-Za-z]-)(?<![0-9]\.)"
_AFTER_LABEL = r"(?:(?i:(?<=tel)|(?<=tel-)|(?<=phone)|(?<=card)|(?<=\bid)))"
_AFTER = r"(?![0-9A-Za-z]|-[0-9])"


def _number(body: str) -> re.Pattern[str]:
    return re.compile(f"(?:{_BEFORE}|{_AFTER_LABEL})(?:{body}){_AFTER}", re.ASCII)


# In this order, since an ID number can pass for a card's, and an address can hold a phone number.
_PATTERNS = {
    "email": re.compile(
        r"[A-Za-z0-9._%+-]{1,64}@[A-Za-z0-9-]{1,63}(?:\.[A-Za-z0-9-]{1,63}){0,8}\.[A-Za-z]{2,24}"
    ),
    "china_id": _number(r"[1-8]\d{5} ?(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01]) ?\d{3}[\dXx]"),
    "card": _number(r"\d{13,19}|\d{4}(?:[ -]\d{4}){3}(?:[ -]\d{3})?|\d{4}[ -]\d{6}[ -]\d{4,5}"),
    "phone": _number(
        r"(?:(?:\+|00)?86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4}"  # Chinese mobile
        r"|\+\d{1,3}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d){6,12}"  # international
        r"|(?:\(0\d{2,3}\) ?|0\d{2,3}[ -])\d{3,4}[ -]?\d{4}|0\d{9,11}"  # with an area code
        r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"  # North American
    ),
}
KINDS = tuple(_PATTERNS)


def redacted(text: str, kinds: Iterable[str]) -> str:
    for kind in (kind for kind in KINDS if kind in kinds):
        pieces, end = [], 0
        for found in _PATTERNS[kind].finditer(text.translate(HALF_WIDTH)):
            if kind != "card" or _is_card(found[0]):
                pieces += [text[end : found.start()], f"[{kind}]"]
                end = found.end()
        text = "".join(pieces) + text[end:]
    return text


def _is_card(number: str) -> bool:
    """Written in a card's groups, or with a right Luhn digit. Other long numbers are left alone."""
    if not number.isdigit():
        return True
    digits = [int(digit) for digit in reversed(number)]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
