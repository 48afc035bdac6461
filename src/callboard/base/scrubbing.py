"""Keeping the keys that URLs carry out of what is stored, logged or told to a model about an exception."""

import logging
import re
from typing import Any, TypeVar
from urllib.parse import unquote

from callboard.base.errors import CallboardError

T = TypeVar("T")
_HIDDEN = "***"
# `requests` shows a URL without its host, after "url: ".
_WORD = re.compile(r'(?:url: (?=/))?[^\s"<>，。；）]+')
_NAME = r"[^/?#:@\[]*:(?!\d+[/?#])"  # and not a host with its port. A password may hold any sign.
_USERINFO = re.compile(rf"(?<=://)(?:{_NAME}[^?#]{{0,200}}|[^/?#]*|{_NAME}[^@]{{0,200}})@")
_PARAMETER = re.compile(r"(?<=[?&#;])([\w.%\[\]-]+)=([^&#]+)")
_BARE_QUERY = re.compile(r"(?<=\?)[^=&#?]{8,}(?=[&#]|$)")
_WEBHOOK = re.compile(
    r"(?i)(?:://hooks?\.[^/?#]{1,200}/|/(?:web_?)?hooks?(?:b2)?/|/services/(?=T\w+/B)|/with/key/|/bot(?=\d+(?::|%3A)))"
    r"([^?#]+)"
)
_RANDOM_SEGMENT = re.compile(
    r"(?<=[^/]/)(?:sk-[\w-]{16,}|(?=\w*\d)(?=\w*[A-Za-z])\w{24,})(?=[/.]|$)", re.ASCII
)
_SECRET_NAME = re.compile(r"(?i)key|token|secret|sig|pass|pwd|auth|credential")
_SHORTEST_SECRET = 8


def headline(error: BaseException) -> str:
    """The error in a sentence, before scrubbing."""
    is_ours = isinstance(error, CallboardError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}".rstrip(": ")


def scrub(value: T) -> T:
    """A JSON value whose URLs have lost their logins, query values and tokens.

    What was plainly a key in one of them is also hidden wherever else it stands.
    """
    secrets: set[str] = set()
    value = _each_text(value, lambda text: _WORD.sub(lambda word: _scrub_word(word[0], secrets), text))
    if known := sorted((one for one in secrets if len(one) >= _SHORTEST_SECRET), key=len, reverse=True):
        pattern = re.compile("|".join(map(re.escape, known[:100])))
        value = _each_text(value, lambda text: pattern.sub(_HIDDEN, text))
    return value


def _each_text(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _scrub_word(word: str, secrets: set[str]) -> str:
    is_url = "://" in word or word.startswith("url: /")
    if not is_url and not ("?" in word and re.search("[./]", word.partition("?")[0])):
        return word

    def hide(secret: str) -> str:
        secrets.update([secret, unquote(secret)])
        return _HIDDEN

    def login(found: re.Match[str]) -> str:
        name, _, password = found[0][:-1].partition(":")
        return f"{hide(password or name)}@"

    def parameter(found: re.Match[str]) -> str:
        return f"{found[1]}={hide(found[2]) if _SECRET_NAME.search(found[1]) else _HIDDEN}"

    url = word.rstrip("'`)]},.;:")
    address, mark, query = _USERINFO.sub(login, url).partition("?")
    if is_url:
        if hook := _WEBHOOK.search(address):
            if re.search(r"\d|[a-z][A-Z]|[A-Z]{4}", last := max(hook[1].split("/"), key=len)):
                hide(last)
            address = address[: hook.start(1)] + _HIDDEN + address[hook.end(1) :]
        address = _RANDOM_SEGMENT.sub(_HIDDEN, address)
    query = _BARE_QUERY.sub(_HIDDEN, mark + query) if is_url else mark + query
    return _PARAMETER.sub(parameter, address + query) + word[len(url) :]


def _scrub_record(record: logging.LogRecord) -> bool:
    if (clean := scrub(message := record.getMessage())) != message:
        record.msg, record.args = clean, ()
    if record.exc_info:
        trace = logging.Formatter().formatException(record.exc_info)
        if (clean := scrub(trace)) != trace:
            record.exc_info, record.exc_text = None, clean
    return True


# A logger's filter does not see its children's records, so each is named.
LOGGERS = ("callboard", "callboard.models", "callboard.routing", "callboard.telemetry", "callboard.web")
for _name in LOGGERS:
    logging.getLogger(_name).addFilter(_scrub_record)
