"""Which of a run's files its user may have."""

import dataclasses
import re
from typing import Any

from callboard.base.values import dumps
from callboard.journal.records import Artifact, Run
from callboard.journal.store import Store
from callboard.sop.cases import requesters_fields
from callboard.stores.paging import each_run
from callboard.web.transcript import Transcript

_ID = re.compile("art_[a-s]{20}")


async def users_files(store: Store, run: Run) -> list[Artifact]:
    return (await _disclosed(store, run))[0]


async def _disclosed(store: Store, run: Run) -> tuple[list[Artifact], set[str]]:
    """Those of the run, and the ids of all that they may read through it.

    These are what they sent or were shown; and, once it is done, the rest but for what only staff had.
    """
    files, entries = await store.artifacts(run.id), await store.entries(run.id)
    events = await Transcript(store, run, is_staff=False).read(entries)
    shown: list[Any] = [events, await requesters_fields(store, run)]
    staffs: list[Any] = [run.cases.get(run.root, {}).get("case")]
    answers = {entry.data["id"]: entry.data for entry in entries if entry.kind == "answer"}
    for asked in (entry.data for entry in entries if entry.kind == "request"):
        answer: Any = answers.get(asked["id"], {})
        if asked["kind"] == "event":
            (shown if answer.get("by") == run.user else staffs).append(answer.get("value"))
        elif _ids(asked["payload"]) and answer.get("value") is not True:
            found = await store.request(asked["id"])
            (shown if found and found[0].for_user else staffs).append(asked["payload"])
    sent = await store.artifacts(run.id, dataclasses.replace(entries[0], seq=2))
    said = dumps([event for event in events if event.get("role") == "assistant"])
    made = {file.id for file in files if run.status == "done" or f"]({file.name})" in said}
    ids = _ids(shown) | {file.id for file in sent} | (made - _ids(staffs))
    return [file for file in files if file.id in ids], ids


async def is_users(store: Store, run: Run, artifact_id: str) -> bool:
    """Through this run, or another of its session."""
    if artifact_id in (await _disclosed(store, run))[1]:
        return True
    async for other in each_run(store, run.app, session=run.session):
        if other.parent is None and artifact_id in (await _disclosed(store, other))[1]:
            return True
    return False


def _ids(value: Any) -> set[str]:
    return set(_ID.findall(dumps(value)))
