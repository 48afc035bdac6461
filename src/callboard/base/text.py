"""Text in any language: from a user's bytes, and into search terms."""

import codecs
import re
import unicodedata

# These spell other scripts in plain ASCII, so a valid UTF-8 file could be taken for one of them.
_SEVEN_BIT = ("utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")
# What Windows and browsers mean by these names has more characters than Python's codec has.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"}
_PLAIN_STRETCH = re.compile(rb"(?<=[\t-~]{4})[\t-~]+(?=[\t-~]{4})")
_CONTROLS = bytes([*range(9), *range(14, 27), *range(28, 32)])  # Japanese mail needs the escape
_DECLARATION = re.compile(rb"(?i)<meta[^<>]{0,200}charset[^<>]{0,200}>")


class NotText(ValueError):
    """Why a file's bytes give no text, to be put after its name."""


def decode(data: bytes, encoding: str | None = None, errors: str = "strict") -> tuple[str, str]:
    """The text without a byte-order mark, and its encoding, which is detected unless it is given."""
    if not encoding:
        import chardet

        encoding = chardet.detect(
            _telling_part(data),
            max_bytes=len(data) + 1,  # the first character that is not ASCII may be the last
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            exclude_encodings=_SEVEN_BIT,
            prefer_superset=True,
        )["encoding"]
    if not encoding:
        raise NotText("is not text")
    try:
        codec = codecs.lookup(encoding).name
        return data.decode(_SUPERSETS.get(codec, codec), errors).lstrip("\ufeff"), encoding
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NotText(f"is not {encoding.upper().removesuffix('-SIG')} text at line {line}") from None
    except (LookupError, ValueError):
        raise NotText(f"cannot be read as {encoding!r}, which is no known encoding") from None


def _telling_part(data: bytes) -> bytes:
    """Long stretches of English would outvote a few Chinese words, and one stray byte a file of UTF-8."""
    unpadded = data.rstrip(b"\0\x1a").replace(b"\x1b[", b"[")  # and without a terminal's colours
    if len(clean := unpadded.translate(None, _CONTROLS)) >= 0.99 * len(unpadded):
        data = clean  # among the little that is kept, a few would look like binary data
    part = _PLAIN_STRETCH.sub(lambda found: b"".join(_DECLARATION.findall(found[0])) or b" ", data)
    whole = part.decode(errors="ignore")
    foreign, stray = len(whole) - len(whole.encode("ascii", "ignore")), len(part) - len(whole.encode())
    return whole.encode() if foreign > 3 * stray else part


def decode_yaml(data: bytes, encoding: str | None = None) -> str:
    """YAML's standard leaves nothing to detect: it is UTF-8, or UTF-16 with a byte-order mark."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return decode(data, encoding or ("utf-16" if is_wide else "utf-8"))[0]


def has_chinese(text: str) -> bool:
    return re.search("[\u4e00-\u9fff]", text) is not None


def loosely(label: str) -> str:
    """The same for labels that differ only in case, in width or in the space round them."""
    return unicodedata.normalize("NFKC", label).casefold().strip()


# Stores keep the terms that `words` gives, so a change below needs a migration.
_UNSPACED = (
    "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece\u1000-\u103f\u1780-\u17d3"  # Thai, Lao, Burmese, Khmer
    "\u3005\u3007\u3041-\u3096\u30a1-\u30fa\u30fc\uac00-\ud7a3"  # kana, and Hangul for its joined endings
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
)
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # \w leaves out their vowel signs
_RUNS = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[{_INDIC}]){{1,64}})")
_ACCENTS = re.compile("[\u0300-\u036f]")
_PLURAL = re.compile(r"(?<=..[^su])s$")
_TENSE = re.compile(r"(?<=...)(?:(?<=([bgmnpt]))\1)?(?:ing|(?<!e)ed)$")
_LAST_VOWEL = re.compile(r"(?<=...)(?:ie|[eiy])$")
_FILLER = """
    a about am an and any are as at be been but by can could did do does for from had has have he her him his
    how i if in is it its m me my of on or our please s she should so t that the their them there these they
    this to us was we were what when where which who why will with would you your
    的 了 是 在 我 你 您 他 她 它 们 吗 呢 吧 啊 呀 和 与 就 都 也 这 那 哪 什 么 怎 个 有 请 一 不 要
"""


def words(text: str) -> list[str]:
    """The terms of a text, in order and with repeats. Case, accents and English endings are folded away.

    Chinese has no spaces, so it gives each character and each pair of neighbours: 退款 is 退, 款 and 退款.
    """
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    found: list[str] = []
    for unspaced, word in _RUNS.findall(unicodedata.normalize("NFC", plain)):
        if word:
            found.append(_stem(word))
        else:
            found += unspaced
            found += [unspaced[i : i + 2] for i in range(len(unspaced) - 1)]
    return found


def keywords(query: str) -> list[str]:
    """The distinct terms of a query, without filler such as "the" and 的 unless it has nothing else."""
    terms = list(dict.fromkeys(words(query)))
    return [term for term in terms if not _is_filler(term)] or terms


def _is_filler(term: str) -> bool:
    return term in _FILLER_TERMS or (not term.isascii() and _FILLER_TERMS.issuperset(term))


def _stem(word: str) -> str:
    """Enough to join "ship", "ships" and "shipped", or "policy" and "policies"."""
    if len(word) <= 3 or not (word.isascii() and word.isalpha()):
        return word
    return _LAST_VOWEL.sub("", _TENSE.sub("", _PLURAL.sub("", word)))


_FILLER_TERMS = frozenset(words(_FILLER))
