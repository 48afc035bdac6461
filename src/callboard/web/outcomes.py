"""What to call a run, and how it stands, in terms that a client can put into anyone's language."""

import re
from typing import Any

from callboard.agents.thread import text_and_files
from callboard.base.values import as_text, one_line
from callboard.core.node import Node
from callboard.journal.entries import node_name
from callboard.journal.records import EffectRecord, Request, Run
from callboard.journal.store import Store
from callboard.sop import SOP
from callboard.web.shapes import Attached, Cause, Wait

_MENTION = re.compile(r"\n\[Attached: (.*), [^,\n]*, artifact (art_[a-s]{20})\]$", re.MULTILINE)
_TITLES = ("title", "subject", "标题", "主题", "summary", "摘要", "topic", "事由")
_TITLE_LENGTH = 160


def words_and_files(message: Any) -> tuple[str, list[Attached]]:
    """A message as its writer sent it: without the lines that name its files to a model."""
    text, inline = text_and_files(message)
    files = [Attached(name=name, id=artifact_id) for name, artifact_id in _MENTION.findall(text)]
    files += [Attached(name=file["name"] or file["media_type"], id=None) for file in inline]
    return _MENTION.sub("", text), files


def title_of(root: Node, run: Run, input: Any, is_staff: bool) -> str:
    """By a field that is named as its title; or else by its message; or else by its first fields."""
    names = (*_TITLES, root._definition.get("message", "")) if isinstance(root, SOP) else _TITLES
    if is_staff and isinstance(input, dict) and (case := run.cases.get(run.root, {}).get("case")):
        input = {name: case.get(name, value) for name, value in input.items()}  # as they have been amended
    if isinstance(input, dict) and "media_type" not in input:
        named = (input[name] for name in names if isinstance(input.get(name), str) and input[name].strip())
        plain = [(name, value) for name, value in input.items() if isinstance(value, str | int | float)]
        brief = " · ".join(f"{name}: {one_line(value, 40)}" for name, value in plain[:4] if value != "")
        input = next(named, brief or input)
    text, files = words_and_files("" if input is None else input)
    return one_line(text[: 4 * _TITLE_LENGTH].strip() or ", ".join(f["name"] for f in files), _TITLE_LENGTH)


def wait_of(run: Run, requests: list[Request]) -> Wait:
    if any(request.kind == "hand_over" for request in requests):
        return "colleague"
    if requests:
        return "user" if any(request.for_user for request in requests) else "staff"
    return "event" if run.cases else "timer" if run.due_at else "other"


async def cause_of(store: Store, run: Run) -> Cause:
    """Of a run that has failed or stopped."""
    if run.status == "stopped":
        reason = run.reason or ""
        if reason.startswith("The guardrail "):
            return "blocked"
        if reason.startswith("The run used its budget") or "Budget(" in reason:
            return "budget"
        return "limit"
    failures = [entry.data["error"] for entry in await store.entries(run.id, "") if entry.kind == "failed"]
    if not failures:
        return "error"
    kind = failures[-1]["class"].rpartition(":")[2]
    if "blocked" in failures[-1] or kind in ("Blocked", "RefusalError"):
        return "blocked"
    ours: dict[str, Cause] = {"Rejected": "rejected", "Unconfirmed": "rejected", "Expired": "expired"}
    return ours.get(kind) or ("model" if node_name(failures[-1]["origin"]) == "model" else "error")


async def may_retry(store: Store, run: Run, cause: Cause, effects: list[EffectRecord]) -> bool:
    """Whether its user may resume it: no effect is open to doubt, and they have said nothing since."""
    if run.status != "failed" or cause not in ("model", "error") or run.cases or "undone" in run.facts:
        return False
    if run.cancelling or any(record.status not in ("done", "declined") for record in effects):
        return False
    latest = await store.runs(app=run.app, session=run.session, limit=1)
    return run.id in (latest[0].id, latest[0].parent)


async def confirmed(store: Store, run: Run) -> dict[str, str]:
    """By the path of a call, the last question about it that the user was asked."""
    asked = (entry for entry in await store.function_entries(run) if entry.kind == "request")
    return {e.path: as_text(e.data["title"]) for e in asked if e.data["kind"] == "confirmation"}
