"""The page behind a signed link, on which one person answers one request. It is a form with no script."""

import logging
import re
from html import escape
from typing import Any
from urllib.parse import parse_qsl

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import HTMLResponse

from callboard.base.errors import CallboardError, StoreError
from callboard.base.signing import verified
from callboard.journal.records import Request
from callboard.notifying import LINK, Wording, choices_of, details_of, holder_number, takes_text
from callboard.web.access import Caller
from callboard.web.problems import Refused, as_refusal, log
from callboard.web.service import Service, Shared

router = APIRouter(prefix="/answer")
_LINK = re.compile(r"(?<=/answer/)[^/?\s]+")
_POLICY = "default-src 'none'; style-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
_PAGE = """<!doctype html>
<html lang="{language}">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="robots" content="noindex">
<title>{app}</title>
<link rel="stylesheet" href="../static/doors/answer.css">
<main><p class="app">{app}</p>{body}</main>
</html>"""


@router.api_route("/{link}", methods=["GET", "HEAD", "POST"])
async def answer_by_link(link: str, http: HttpRequest, service: Shared) -> HTMLResponse:
    """Only a POST decides anything, since mail scanners open links."""
    claims = verified(await service.callers.signing_key(), LINK, link)
    words = Wording(claims[4] if claims else http.headers.get("accept-language", ""))
    try:
        if claims is None:
            raise Refused(403, "This link is not valid.")
        request, name = await _open_request(service, *claims[:4]), claims[1]
        if http.method != "POST":
            return _page(service, words, _form(request, name, words, {}))
        fields = dict(parse_qsl((await http.body()).decode(errors="replace")))
        try:
            label, value = _chosen(request, fields, words)
            reason = fields.get("reason", "").strip() or None
            await service.try_answer(request, value, name, reason)
            run = await service.host.answer(request.id, value, name, reason)
        except StoreError:
            raise
        except CallboardError as error:
            await _open_request(service, *claims[:4])
            problem = as_refusal(error).detail or str(as_refusal(error))
            return _page(service, words, _form(request, name, words, fields, problem), 400)
    except Refused as refusal:
        return _page(service, words, f"<h1>{escape(words(str(refusal)))}</h1>", refusal.status)
    log.info("%s answered %s of %s, by a link", name, request.id, run.id)
    service.host.start(run)
    return _page(service, words, f"<h1>{words('Your answer is recorded.')}</h1><p>{escape(label)}</p>")


async def _open_request(service: Service, request_id: str, name: str, holder: int, until: float) -> Request:
    if service.now() >= until:
        raise Refused(410, "This link has expired. Answer in the console.")
    try:
        request, run, is_open = await service.request(request_id)
    except Refused:  # it has been deleted
        is_open = False
    if not is_open:
        raise Refused(410, "This request is closed.")
    if request.deadline is not None and request.deadline <= service.now():
        raise Refused(410, "This link has expired. Answer in the console.")
    if request.assignee != name or await holder_number(service.store, request) != holder:
        raise Refused(410, "This request has been passed on.")
    if service.callers.is_role(name) or Caller(name, ["approver"]).refusal(request, run):
        raise Refused(403, "You cannot answer this by a link. Use the console.")
    return request


def _chosen(request: Request, fields: dict[str, str], words: Wording) -> tuple[str, Any]:
    if takes_text(request) and (text := fields.get("text", "").strip()):
        return text, text
    for number, choice in enumerate(choices_of(request, words)):
        if fields.get("choice") == str(number):
            return choice
    raise CallboardError(words("Give an answer."))


def _form(request: Request, name: str, words: Wording, typed: dict[str, str], problem: str = "") -> str:
    rows = "".join(
        f"<dt>{escape(key)}</dt><dd>{escape(text)}</dd>" for key, text in details_of(request, words)
    )
    buttons = "".join(
        f'<button name="choice" value="{number}"{" class=first" * (value is True)}>{escape(label)}</button>'
        for number, (label, value) in enumerate(choices_of(request, words))
    )
    label, field = ("Answer", "text") if takes_text(request) else ("Reason (optional)", "reason")
    return (
        f"<h1>{escape(words.title(request))}</h1><dl>{rows}</dl>"
        + f'<p role="alert">{escape(problem)}</p>' * bool(problem)
        + f'<form method="post"><label>{words(label)}<textarea name="{field}" rows="2">'
        + f"{escape(typed.get(field, ''))}</textarea></label>"
        + f"<div>{buttons or '<button class=first>' + words('Send') + '</button>'}</div></form>"
        + f'<p class="app">{escape(words("You are answering as {name}.", name=name))}</p>'
    )


def _page(service: Service, words: Wording, body: str, status: int = 200) -> HTMLResponse:
    page = _PAGE.format(language=words.language, app=escape(service.app), body=body)
    return HTMLResponse(page, status, {"content-security-policy": _POLICY})


def _hide_links(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(_LINK.sub("***", one) if isinstance(one, str) else one for one in record.args)
    return True


for _name in ("uvicorn.access", log.name):
    logging.getLogger(_name).addFilter(_hide_links)
