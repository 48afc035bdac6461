"""From a file's bytes to its text. A wrong guess at the encoding would garble it silently."""

import codecs
import re

from callboard.tables.table import Unreadable

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_STRAY_ZEROS = 4  # exports from databases have the odd one
_SAMPLE = 200_000
_FIX = "Save it as CSV UTF-8, or give its encoding, such as gbk, big5, shift_jis or cp1251."


def decode(data: bytes, encoding: str | None, notes: list[str]) -> str:
    encoding = encoding or _declared(data)
    try:
        text = data.decode(encoding or "utf-8")
    except LookupError:
        raise Unreadable(f"cannot be read as {encoding!r}, which is no known encoding. {_FIX}") from None
    except UnicodeDecodeError as error:
        guess = None if encoding else _legacy(data, error.start)
        if guess is None:
            line = data.count(b"\n", 0, error.start) + 1
            raise Unreadable(f"is not {(encoding or 'UTF-8').upper()} text at line {line}. {_FIX}") from None
        text, name = guess
        notes.append(f"It is not UTF-8, and was read as {name}.")
    if text[:1000].rstrip("\0").count("\0") > _STRAY_ZEROS:
        raise Unreadable("is not a text file. Save it as CSV UTF-8 or as xlsx.")
    return text.lstrip("\ufeff").rstrip("\0\x1a")


def _declared(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 without its mark: delimiters and line ends have a zero byte, always on the same side.
    even, odd = data[:2000:2].count(0), data[1:2000:2].count(0)
    if max(even, odd) > 4 * min(even, odd) + 1:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _legacy(data: bytes, first_fault: int) -> tuple[str, str] | None:
    """GBK or Windows-1252, if the text then looks like Chinese or like a Western language."""
    start = data.rfind(b"\n", 0, first_fault) + 1
    as_utf8 = data[max(0, start - _SAMPLE) : start + _SAMPLE].decode(errors="replace")
    if len(_foreign(as_utf8)) > 3 * as_utf8.count("\ufffd"):
        return None  # it is UTF-8, and damaged
    sample = data[start : start + _SAMPLE]
    chinese = _foreign(sample.decode("gb18030", "replace"))
    common = len(chinese.encode("gb2312", "ignore")) // 2
    in_long_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample)))
    # Two accents in a row, as in "ação", pass for one Chinese character inside a word.
    in_words = len(re.findall(rb"[a-z][\x80-\xff]{2}[a-z]", sample))
    try:
        if common - in_words >= 0.7 * len(chinese):
            return data.decode("gb18030"), "GBK"
        if in_long_runs <= 0.1 * len(chinese):
            return data.decode("cp1252"), "Windows-1252"
    except UnicodeDecodeError:
        pass
    return None


def _foreign(text: str) -> str:
    return re.sub(r"[\x00-\x7f]+", "", text)
