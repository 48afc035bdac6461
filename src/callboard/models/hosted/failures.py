"""From what a provider says went wrong to a typed error that says what to do."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from callboard.base.values import one_line
from callboard.models.base import (
    AuthenticationError,
    ContextLengthError,
    ModelError,
    QuotaError,
    RateLimitError,
    RefusalError,
    UnavailableError,
)
from callboard.models.hosted.endpoint import Endpoint
from callboard.models.hosted.parts import as_written

_ADVICE: dict[type[ModelError], str] = {
    QuotaError: "Add credit or raise the quota with the provider, or use another model.",
    RateLimitError: "Set concurrency or requests_per_minute in load_model, or list a fallback model.",
    UnavailableError: "Check the address and the server, try again later, or list a fallback model.",
    ContextLengthError: "Shorten the conversation, or use a model with a larger window.",
    RefusalError: "Reword the request.",
    ModelError: "Check the model's name and its options.",
}

_SPENT = (
    r"insufficient[_ ](quota|balance|credits)|credit balance|exceeded_current_quota|arrearage|billing_"
    r"|余额不足|欠费|使用上限|per[_ -]?day|\b[TR]PD\b|daily (quota|limit)"
    r"|(spend|spending|usage)[_ ](limit|cap)|credit_balance|free allocated quota|FreeTierOnly|BillOverdue"
    r"|code\W+(1113|1304|130[89]|131[013-9]|132[01])\b"  # GLM's
)
_THROTTLED = r"error-code#(token|rate)-limit"  # Qwen's, whoever passes it on
_NO_SUCH_MODEL = (
    r"model_not_found|(unknown|invalid|unsupported|no such|not a valid)[_ ]model|supported (api )?model names"
    r"|model.{0,120}(not[_ ](found|exist)|retired|deprecated|decommissioned)"
    r"|not[_ ]found.{0,60}model|模型不存在"
)
_TOO_LONG = (
    r"context[_ ](length|window|size)|prompt is too long|input is too long|input token count|token limit"
    r"|maximum (model|prompt) length|range of input length|prompt exceeds"
    r"|reduce the length|request_too_large|超长"
)
_FILTERED = r"content[_ ](filter|policy|management)|data_?inspection|exists risk|high risk|flagged|敏感"
_BAD_KEY = r"api[_ -]?key[_ ](not valid|invalid|expired)|(invalid|incorrect)[_ ](x-)?api[_ -]?key|authenticat"
_TOO_FAST = r"rate[_ -]?limit|too many requests|resource_exhausted|throttl"
_OUR_FAULT = r"invalid_(request|prompt|argument)|not_found|permission|--jinja"


class Failure(Exception):
    """One failed attempt. It becomes a `ModelError` once no retry is left."""

    def __init__(self, kind: type[ModelError], cause: str, *, wait: float = 0, final: bool = False) -> None:
        super().__init__(cause)
        self.kind = kind
        self.body: Any = None  # in which the provider reported it
        self.is_silence = False
        self.wait = wait  # seconds, as the server asked
        self.transient = kind in (RateLimitError, UnavailableError) and not final

    def says(self, pattern: str) -> bool:
        return bool(pattern and re.search(pattern, f"{self} {self.body or ''}", re.IGNORECASE))

    def read_as(self, endpoint: Endpoint) -> None:
        """The same words mean a throttle at one provider and an empty account at another."""
        if self.says(endpoint.options.quota_errors):
            self.kind, self.transient = QuotaError, False
        elif self.says(endpoint.options.throttle_errors):
            self.kind, self.transient = RateLimitError, True

    def advice(self, endpoint: Endpoint) -> str:
        if self.kind is AuthenticationError:
            return endpoint.key_advice()
        if self.kind is ModelError and self.says("/v1/responses"):
            return f"Use openai:{endpoint.model}, which speaks that protocol."
        if self.kind is ModelError and self.says(_NO_SUCH_MODEL):
            own = f"the server's answer to GET {endpoint.url.path.rstrip('/')}/models"
            place = endpoint.model_list or own
            return f"Check the model's name, since providers retire them. The current ones are in {place}"
        return _ADVICE[self.kind]


def reported(body: Any, status: int = 0, headers: Mapping[str, str] | None = None) -> Failure:
    """The failure in an error body. `status` is 0 where the error came inside an HTTP 200."""
    body = body[0] if isinstance(body, list) and body else body
    error = (body.get("error") or body) if isinstance(body, dict) else body
    detail = error if isinstance(error, dict) else {"message": error}
    words = str(error)
    cause = as_written(detail.get("message") or detail.get("detail") or detail.get("msg") or error or "")
    if isinstance(detail.get("metadata"), dict) and detail["metadata"].get("raw"):
        cause += f": {detail['metadata']['raw']}"  # a router passes on its upstream's words here
    code = str(detail.get("code"))
    kind = _kind(status or (int(code) if re.fullmatch(r"[45]\d\d", code) else 0), words)
    lead = f"HTTP {status}" if status else "The reply holds an error"
    cause = one_line(cause, 4000)
    failure = Failure(kind, f"{lead}: {cause}" if cause else lead, wait=_wait(headers or {}, words))
    failure.body = body
    return failure


def _kind(status: int, words: str) -> type[ModelError]:
    def says(pattern: str) -> bool:
        return re.search(pattern, words, re.IGNORECASE) is not None

    if status in (0, 429) and says(_THROTTLED) and not says("free allocated"):
        return RateLimitError
    if status == 402 or says(_SPENT):
        return QuotaError
    if status == 429 or (not status and says(_TOO_FAST)):
        return RateLimitError
    if status == 401:
        return AuthenticationError
    if status == 413 or says(_TOO_LONG):
        return ContextLengthError
    if status < 500 and says(_FILTERED):
        return RefusalError
    if not status and says(_NO_SUCH_MODEL):
        return ModelError
    if status == 403 or (status < 500 and says(_BAD_KEY)):
        return AuthenticationError
    if status in (408, 409) or (status >= 500 and not says("--jinja")) or not (status or says(_OUR_FAULT)):
        return UnavailableError
    return ModelError


def _wait(headers: Mapping[str, str], words: str) -> float:
    number = r"\d+(?:\.\d+)?"
    if re.fullmatch(number, milliseconds := headers.get("retry-after-ms", "")):
        return float(milliseconds) / 1000
    if re.fullmatch(number, after := headers.get("retry-after", "")):
        return float(after)
    if delay := re.search(rf"retryDelay\W+({number})s", words):
        return float(delay[1])
    try:
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0
