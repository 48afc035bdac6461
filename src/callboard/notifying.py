"""`Notify`: requests, worded for people, in their chat apps and mail. Apprise speaks to the services."""

import asyncio
import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import urlencode

from callboard.base.errors import CallboardError
from callboard.base.options import Duration, check_url, require, seconds
from callboard.base.signing import sign
from callboard.base.text import has_chinese
from callboard.base.threads import call
from callboard.base.values import as_text, clip, dumps, one_line
from callboard.core.execution import Execution
from callboard.journal.entries import Data
from callboard.journal.records import Request
from callboard.journal.store import Store
from callboard.policies.notices import Follower, Notice
from callboard.stores.signing_key import signing_key

LINK = "answer"
_MOST_DETAILS, _LONGEST_DETAIL, _LONGEST_TITLE = 12, 200, 300
_MOST_REMEMBERED = 1000
_CHINESE = {
    "Approval": "审批", "Question": "提问", "Correction": "修改", "Tie-break": "裁决", "Hand-over": "转人工",
    "Unknown outcome": "结果未知", "Code changed": "代码已变更", "Request": "请求",
    "Reminder": "提醒", "Passed on to you": "已转交给您", "Closed": "已关闭",
    "Approve {call}?": "批准 {call}？",
    "Approve a repeat of {tool}? An equal call was made or tried before.":
        "批准重复执行 {tool}？此前已执行或尝试过相同的调用。",
    "Approve {tool}? An equal call was rejected before.": "批准 {tool}？相同的调用此前已被拒绝。",
    "{tool} may or may not have taken effect.": "{tool} 可能已生效，也可能未生效。",
    "A customer needs a person.": "有客户需要人工服务。",
    "Assignee": "处理人", "Due": "截止时间", "The customer has since said": "客户随后说",
    "Answer here. The link is yours alone, so do not forward it:": "在此答复。链接仅限您本人使用，请勿转发：",
    "Open it in the console:": "在控制台中打开：",
    "Approved by {by}.": "{by} 已批准。", "Rejected by {by}.": "{by} 已拒绝。",
    "Answered by {by}.": "{by} 已答复。",
    "someone": "有人", "Nobody answered before the deadline.": "截止前无人答复。",
    "It no longer needs an answer.": "已无需答复。",
    "Approve": "批准", "Reject": "拒绝", "Send": "发送", "Answer": "答复",
    "Reason (optional)": "理由（可选）",
    "Give an answer.": "请给出答复。", "Your answer is recorded.": "您的答复已记录。",
    "You are answering as {name}.": "您正以 {name} 的身份答复。",
    "This link is not valid.": "此链接无效。", "This request is closed.": "此请求已关闭。",
    "This link has expired. Answer in the console.": "此链接已过期，请在控制台中答复。",
    "This request has been passed on.": "此请求已转交他人。",
    "You cannot answer this by a link. Use the console.": "您不能通过链接答复此请求，请使用控制台。",
}  # fmt: skip
_KINDS = {
    "approval": "Approval", "question": "Question", "correction": "Correction", "tie_break": "Tie-break",
    "hand_over": "Hand-over", "unknown_outcome": "Unknown outcome", "diverged": "Code changed",
}  # fmt: skip
_EVENTS = {"opened": "", "reminded": "Reminder"}
# Chat services read mentions and links even in plain text. These look the same, and do nothing.
_INERT = str.maketrans({"<": "‹", ">": "›", "@": "＠", "*": "∗", "`": "ˋ", "~": "∼"})
_CAUTIONS = {
    "repeat": "Approve a repeat of {tool}? An equal call was made or tried before.",
    "rejected": "Approve {tool}? An equal call was rejected before.",
}
_is_unlogged = ContextVar("is_unlogged", default=False)


class Wording:
    """Gives a text in one of the console's two languages."""

    def __init__(self, language: str) -> None:
        self.language = "zh-CN" if language.lower().startswith("zh") else "en"

    def __call__(self, english: str, **values: Any) -> str:
        return (_CHINESE.get(english, english) if self.language == "zh-CN" else english).format(**values)

    def title(self, request: Request) -> str:
        """Some titles tell a terminal's user what to type."""
        title, payload = request.title, request.payload
        tool = payload.get("tool") if isinstance(payload, dict) else None
        if request.kind == "unknown_outcome":
            return self("{tool} may or may not have taken effect.", tool=tool)
        if request.kind == "hand_over":
            return self("A customer needs a person.")
        if caution := _caution_of(request):
            return self(caution, tool=tool)
        if request.kind == "approval" and title.startswith(f"Approve {tool}("):
            return self("Approve {call}?", call=title.removeprefix("Approve ").removesuffix("?"))
        return title.partition(" Put the old code back")[0]


def _caution_of(request: Request) -> str | None:
    is_call = request.kind == "approval" and isinstance(request.payload, dict) and "tool" in request.payload
    return next((text for name, text in _CAUTIONS.items() if is_call and name in request.payload), None)


def details_of(request: Request, words: Wording) -> list[tuple[str, str]]:
    """All that the answer depends on, uncut."""
    shown = request.payload
    match shown:
        case {"tool": str(), "arguments": dict(arguments)}:
            shown = arguments
        case {"state": str(), "case": dict(fields), **rest}:
            shown = fields | rest
        case {"proposal": inner} | {"draft": inner} if len(shown) == 1:
            shown = inner
    pairs = shown.items() if isinstance(shown, dict) else [] if shown is None else [(words("Request"), shown)]
    details = [(str(key), as_text(value)) for key, value in pairs if value is not None]
    details += [(words("Request"), request.title)] * bool(_caution_of(request))
    details += [(words("The customer has since said"), text) for text in request.said_since]
    if request.deadline is not None:
        details.append((words("Due"), f"{datetime.fromtimestamp(request.deadline, UTC):%Y-%m-%d %H:%M} UTC"))
    return details


def choices_of(request: Request, words: Wording) -> list[tuple[str, Any]]:
    """The answers that a button can give, each with its label."""
    if request.kind in ("approval", "correction"):
        return [(words("Approve"), True), (words("Reject"), False)]
    if request.kind == "tie_break":
        return [(as_text(one), number) for number, one in enumerate(request.payload["candidates"])]
    is_plain = request.kind not in ("unknown_outcome", "diverged")
    labels = {"approve": words("Approve"), "reject": words("Reject")}
    offered = request.schema.get("enum", ()) if is_plain else ()
    return [(labels.get(as_text(one), as_text(one)), one) for one in offered]


def takes_text(request: Request) -> bool:
    schema = request.schema
    return request.kind == "question" and schema.get("type") == "string" and "enum" not in schema


async def _events(store: Store, request: Request) -> list[Data]:
    return [entry.data for entry in await store.entries(request.run_id) if entry.data.get("id") == request.id]


async def holder_number(store: Store, request: Request) -> int:
    """It grows each time that the request changes hands, so a link stays dead if it comes back."""
    holders = (event["assignee"] for event in await _events(store, request) if "assignee" in event)
    return len(list(itertools.groupby(holders)))


class Notify(Follower):
    """For `Runner(notify=)`: tells each assignee of their requests, and again when one has closed.

    Args:
        channels: For each assignee, an Apprise URL or a list of them. "*" is for all other requests.
        console: The console's address, as the assignees reach it.
        language: "en" or "zh-CN". By default, Chinese if the request has some.
        groups: Assignees whose one mail address is shared, and who therefore get no signed link.
        link_lifetime: How long a signed link lasts, at most.
    """

    def __init__(
        self,
        channels: Mapping[str, str | Sequence[str]],
        *,
        console: str | None = None,
        language: Literal["en", "zh-CN"] | None = None,
        groups: Collection[str] = (),
        link_lifetime: Duration = "3d",
    ) -> None:
        require("notify", "apprise")
        if not (isinstance(channels, Mapping) and channels):
            raise CallboardError('Notify takes a URL for each assignee, as in {"finance": "feishu://TOKEN"}.')
        if language not in (None, "en", "zh-CN"):
            raise CallboardError(f'The language of notices is "en" or "zh-CN", not {language!r}.')
        if isinstance(groups, str) or not set(groups) <= channels.keys():
            raise CallboardError("groups= takes a list of assignees that have a URL here.")
        self._console = None if console is None else check_url(console, "console=").rstrip("/")
        self._language, self._lifetime = language, seconds(link_lifetime)
        self._channels = {name: _opened(name, urls) for name, urls in channels.items()}
        self._groups = {*groups, "*"}
        self._sent: dict[tuple[str, bool, int], None] = {}  # so that one channel's outage repeats no other

    async def __call__(self, notice: Notice) -> None:
        """From a function of yours. Such a notice links only to the console."""
        await self._deliver(notice, None, False)

    async def _deliver(self, notice: Notice, execution: Execution | None, is_closed: bool) -> None:
        request = notice.request
        name = request.assignee if request.assignee in self._channels else "*"
        if request.for_user or not (channels := self._channels.get(name or "*")):
            return
        is_chinese = has_chinese(dumps([request.title, request.payload, request.assignee]))
        words = Wording(self._language or ("zh" if is_chinese else "en"))
        event = "Closed" if is_closed else _EVENTS.get(notice.event, "Passed on to you")
        kind = _KINDS.get(request.kind, "Request")
        subject = " · ".join(filter(None, [notice.app, words(event), words(kind)]))
        lines, link = [one_line(words.title(request), _LONGEST_TITLE)], None
        if is_closed and execution:
            lines.append(await _outcome(execution.store, request, words))
        else:
            details = [(words("Assignee"), request.assignee)] if request.assignee else []
            details += details_of(request, words)
            lines += [one_line(f"{key}: {text}", _LONGEST_DETAIL) for key, text in details[:_MOST_DETAILS]]
            if execution and name not in self._groups and sum(map(_recipients, channels)) == 1:
                link = await self._link(request, execution, words)
        place = f"{self._console}/#/inbox?{urlencode({'request': request.id, 'run': request.run_id})}"
        ending = [words("Open it in the console:"), place] if self._console and not is_closed else []
        warning = words("Answer here. The link is yours alone, so do not forward it:")
        signed = [warning, link, ""] if link else []

        async def send(number: int, channel: Any) -> bool:
            if (key := (notice.id, is_closed, number)) not in self._sent:
                last = [*signed, *ending] if _recipients(channel) else ending
                if not await call(functools.partial(_send, channel, subject, lines, last)):
                    return False
                self._sent[key] = None
                if len(self._sent) > _MOST_REMEMBERED:
                    del self._sent[next(iter(self._sent))]
            return True

        results = await asyncio.gather(*itertools.starmap(send, enumerate(channels)))
        if failed := [str(one.service_name) for one, ok in zip(channels, results, strict=True) if not ok]:
            raise CallboardError(f"{' and '.join(failed)} did not take the notice for {name}")

    async def _link(self, request: Request, execution: Execution, words: Wording) -> str | None:
        if not (self._console and (choices_of(request, words) or takes_text(request))):
            return None
        store, until = execution.store, int(execution.now() + self._lifetime)
        claims = [request.id, request.assignee, await holder_number(store, request), until, words.language]
        return f"{self._console}/answer/{sign(await signing_key(store, execution.run.app), LINK, claims)}"


async def _outcome(store: Store, request: Request, words: Wording) -> str:
    answer = next((event for event in await _events(store, request) if "value" in event), None)
    if answer is None:
        return words("It no longer needs an answer.")
    if answer.get("expired"):
        return words("Nobody answered before the deadline.")
    verb = "Rejected" if answer["value"] is False else "Approved"
    verb = verb if request.kind == "approval" else "Answered"
    return one_line(words(f"{verb} by {{by}}.", by=answer["by"] or words("someone")))


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """Apprise and its HTTP client log whole URLs, and whole notices, for debugging."""
    token = _is_unlogged.set(True)
    try:
        yield
    finally:
        _is_unlogged.reset(token)


def _may_log(record: logging.LogRecord) -> bool:
    return not _is_unlogged.get() or (record.name == "apprise" and record.levelno > logging.DEBUG)


for _name in ("apprise", "urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(_may_log)


@_unlogged()
def _opened(name: str, urls: str | Sequence[str]) -> list[Any]:
    """No error shows a URL, since it holds a password or a token."""
    import apprise

    listed = urls if isinstance(urls, list | tuple) else [urls]
    asset = apprise.AppriseAsset(
        app_id="Callboard", app_desc="Callboard", image_url_mask="", image_url_logo=""
    )
    found = [apprise.Apprise.instantiate(url, asset) if isinstance(url, str) else None for url in listed]
    if any(channel is None for channel in found) or not found:
        raise CallboardError(
            f"Apprise does not understand a URL of {name!r}. They look like feishu://TOKEN, wecombot://KEY "
            "or mailtos://USER:PASSWORD@HOST?to=ADDRESS."
        )
    return found


def _recipients(channel: Any) -> int:
    """Of mail. Any other channel may be read by a group."""
    return len(channel.targets) + len(channel.cc) + len(channel.bcc) if channel.protocol == "mailto" else 0


@_unlogged()
def _send(channel: Any, subject: str, lines: list[str], links: list[str]) -> bool:
    import apprise

    text, ending = "\n".join("".join(filter(str.isprintable, line)) for line in lines), "\n".join(links)
    text = re.sub(r"(?i)(?<=\w):(?=//)|(?<=www)\.", r"[\g<0>]", text)  # ours are the only links
    text = text if _recipients(channel) else text.translate(_INERT).replace("](", "] (")
    # The links must stay, and some services count bytes.
    room = max(channel.body_maxlen - len(f"{subject}{ending}".encode()) - 20, 40)
    text = text if len(text.encode()) <= room else clip(text, room // 3)
    sender = apprise.Apprise(channel)
    return bool(sender.notify(f"{text}\n\n{ending}".strip(), subject, body_format=apprise.NotifyFormat.TEXT))
