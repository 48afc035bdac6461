"""Whether a reply is a plain yes or a plain no, in English or Chinese. In doubt it is neither."""

import itertools
import re
import unicodedata
from decimal import Decimal
from functools import lru_cache


def _phrases(text: str) -> frozenset[str]:
    return frozenset(phrase.strip() for phrase in text.replace("\n", ",").split(",")) - {""}


_ASSENT = _phrases("""
    yes, y, yeah, yea, yep, yup, aye, ok, okay, alright, all right, sure, certainly, absolutely, definitely
    of course, correct, exactly, confirm, confirmed, agree, agreed, accept, approve, approved, affirmative
    proceed, go ahead, go for it, do it, do that, do so, please do, i do, no problem, no objection
    sounds good, sounds great, sounds fine, sounds right, looks good, looks great, looks right, looks correct
    looks perfect, sounds perfect, all good, that is right, that is fine, that is acceptable
    everything looks good, everything looks great, everything looks perfect, everything looks correct
    sure thing, continue, go on, everything is correct, that works, will work, fine by me, 👍, 👌, ✅
    好, 好的, 是, 是的, 对, 对的, 行, 可以, 确认, 确定, 同意, 嗯, 要的, 当然, 没问题, 没错, 没有问题, 无误
    正确, 都没问题, 就这样, 继续, 接受, 好哒, 好滴, 好嘞, 是滴, 恩
""")
# Politeness, and the small words that only hold a sentence together.
_COURTESY = _phrases("""
    please, pls, thanks, thank you, thx, kindly, much, very, so, great, good, fine, perfect, right, lovely
    i, we, me, my, our, you, your, it, that, this, these, those, them, the, a, an, merci
    everything looks, everything is, everything sounds, everything seems, all looks, all is, all correct
    all the details, all details, that is all, that all, it all
    complete, finalize, process, look, looks, sounds
    am, is, are, be, would, will, want, like, to, with, for, and, of, on, in, as, now, go, let us, do, make
    details, above, listed, mentioned, described, help, appreciate, hi, hello, oh, well, indeed, 🙏, 😊, 🙂
    请, 谢谢, 多谢, 感谢, 麻烦, 辛苦, 你好, 您好, 你, 您, 我, 帮, 给, 把, 要, 就, 这, 那, 这个, 它
    都对, 都正确, 亲, 元, 块, 就是这个
    sir, madam, cool, a lot, thank u, that one, this one, the one, dollars, yuan
    的, 了, 吧, 啊, 呀, 哦, 哈, 啦, 一下, 办理, 办, 操作, 执行
""")
# Only these may come before an assent. In 这是我的订单, the word 是 means something else.
_LEADS = _phrases("""
    please, kindly, oh, well, great, perfect, thanks, thank you, and, so, i, we, let us, would, like, to, want
    that, this, it, is, am, that all, it all, all, everything looks, everything is, everything sounds, hi
    请, 那, 就, 我, 麻烦, 帮, 你好, 您好, 哦, 啊
""")
# These are an assent only with nothing after them but thanks.
_ALONE = _phrases("sure, correct, exactly, i do, of course, no problem, 是, 对, 好, 行, 要的")
_THANKS = _phrases("please, pls, thanks, thank you, thx, very, much, so, 谢谢, 的, 啊, 呀, 吧, 哦, 啦, 亲")
_REFUSAL = _phrases("""
    no, n, nope, nah, not, do not, never, never mind, stop, negative, decline, reject, 👎, ❌
    不, 不要, 不用, 不行, 不是, 不对, 不可以, 不同意, 不确认, 不需要, 否, 别, 算了, 拒绝, 先不
""")
# These turn or narrow a yes, so it is no help that the question has them too.
_DOUBT = _phrases("""
    but, if, unless, only, except, other, another, instead, wait, later, cannot, without, or, maybe, than
    但, 只, 没, 等, 或, 除, 另, 如果, 其他, 要是, 好像, 未, 勿
""")
_ASKS_BACK = re.compile(
    r"[?¿吗嘛么呢]|[是对]吧|(?:^|[,.;!] ?)(?:(?:ok|okay|yes|so|and) )?"
    r"(?:is|are|am|was|will|would|can|could|should|shall|does|do (?:you|i|we))\b"
)
_ONLY_SEEMS = re.compile(
    r"\b(?:i am|we are|it is) (?:ok|okay|alright|all right|good|fine)\b(?! with)"
    r"|yeah right|^[好行对]了|make sure|to be sure|确认一?下|(?:like|want) to (?:confirm|correct)"
)
# After "Cancel the order?", "go ahead with my order" is rather a no.
_UNDOES = re.compile(r"\b(?:cancel|refund|return|delet|remov|clos)|取消|退|删|注销")
_OPENING = 24  # characters of a question, in which it names its action
_SIMPLIFIED = str.maketrans(
    "確認對沒問題錯謝請幫煩這個當繼續無誤嗎麼別訂單辦", "确认对没问题错谢请帮烦这个当继续无误吗么别订单办"
)
_SHORT = {
    "n't": " not",
    "'m": " am",
    "let's": "let us",
    "'s": " is",
    "'d": " would",
    "'ll": " will",
    "'re": " are",
}
_TOKEN = re.compile(
    r"\d+(?:[.,]\d+)+|[a-z0-9]+"
    r"|[^\s.,;:!'\"()\[\]*_#~/\-–—。、“”「」【】\ufe0f\U0001f3fb-\U0001f3ff]"
)
_ENDING = re.compile(r"(?:ications?|ations?|ments?|ing|ied|ies|ed|es|s|e|y)$")
_LONGEST = 600  # characters
_LONGEST_PHRASE = 4  # tokens


def is_yes(reply: str, question: str) -> bool:
    """It assents, asks nothing back, and each word is assent, courtesy or a form of one in the question."""
    clauses, text = _clauses(reply, question), _plain(reply[:_LONGEST])
    words = [word for clause in clauses for word in clause]
    things = [phrase for phrase, kind in words if kind == "asked"]
    is_about_keeping = (
        things
        and _UNDOES.search(_plain(question)[:_OPENING])
        and not _UNDOES.search(text)
        and not re.search(r"\d", text)
    )
    return (
        any(map(_assents, clauses))
        and all(kind in ("assent", "courtesy", "asked") for _, kind in words)
        and not (_ONLY_SEEMS.search(text) or is_about_keeping)
    )


def _assents(clause: list[tuple[str, str]]) -> bool:
    rest = list(itertools.dropwhile(lambda word: word[1] != "assent" and word[0] in _LEADS, clause))
    if not rest or rest[0][1] != "assent":
        return False
    return rest[0][0] not in _ALONE or all(kind == "assent" or word in _THANKS for word, kind in rest[1:])


def is_no(reply: str, question: str) -> bool:
    kinds = {kind for clause in _clauses(reply, question) for _, kind in clause}
    return "refusal" in kinds and kinds <= {"refusal", "courtesy", "asked"}


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'").translate(_SIMPLIFIED).strip()
    text = re.sub("(?<=[好是]的)呢|(?<=可以)呢", "", text)  # here it only softens
    for short, long in _SHORT.items():
        text = text.replace(short, long)
    return re.sub(r"\s*\n\s*", ". ", re.sub(r"[^\S\n]+", " ", text))


def _clauses(reply: str, question: str) -> list[list[tuple[str, str]]]:
    """Each phrase with its kind. The longest known one wins, so that 没问题 is not read as 没."""
    if len(reply) > _LONGEST or _ASKS_BACK.search(text := _plain(reply)):
        return []
    asked, clauses = [_stem(token) for token in _TOKEN.findall(_plain(question))], []
    for clause in re.split(r"[,.;:!。](?!\d)| [-–—] ", text):
        tokens, last, words = _TOKEN.findall(clause), "", []
        while tokens:
            length, kind = _next(tokens, asked)
            # Characters from different places in a question make up a word that it does not have.
            is_piece = kind == "asked" and length == 1 and not tokens[0].isascii()
            phrase = (" " if tokens[0].isascii() else "").join(tokens[:length])
            words.append((phrase, "unknown" if is_piece and last == "piece" else kind))
            last = "piece" if is_piece else kind
            del tokens[:length]
        clauses.append(words)
    return clauses


def _next(tokens: list[str], asked: list[str]) -> tuple[int, str]:
    for length in range(min(_LONGEST_PHRASE, len(tokens)), 0, -1):
        if kind := _known().get(tuple(tokens[:length])):
            return length, kind
        stems = list(map(_stem, tokens[:length]))
        is_word = length == 1 or (length == 2 and not "".join(stems).isascii() and not _turns(tokens[:2]))
        if is_word and any(asked[at : at + length] == stems for at in range(len(asked))):
            return length, "asked"
    return 1, "unknown"


def _turns(tokens: list[str]) -> bool:
    return any(_known().get((token,)) in ("refusal", "doubt") for token in tokens)


@lru_cache(maxsize=1)
def _known() -> dict[tuple[str, ...], str]:
    kinds = {"courtesy": _COURTESY, "assent": _ASSENT, "refusal": _REFUSAL, "doubt": _DOUBT}
    return {tuple(_TOKEN.findall(phrase)): kind for kind, phrases in kinds.items() for phrase in phrases}


def _stem(token: str) -> str:
    """The same for cancel, cancelled and cancellation. A code must be exact, and a number equal."""
    if re.fullmatch(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+\.\d+", token, re.ASCII):
        return f"{Decimal(token.replace(',', '')).normalize():f}"
    if len(token) < 3 or not token.isalpha():
        return token
    return re.sub(r"(.)\1$", r"\1", _ENDING.sub("", token) if len(token) > 3 else token)
