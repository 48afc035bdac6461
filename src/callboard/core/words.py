"""Text as search terms, in any language. Stores keep these terms, so a change here needs a migration."""

import re
import unicodedata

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
