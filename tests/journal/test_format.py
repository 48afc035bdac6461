"""What runs write is what `journal/entries.py` declares, and what the manual shows."""

import re
import shutil
from typing import get_args

import pytest

from callboard.base.values import dumps
from callboard.journal.entries import FORMAT, STEP_TYPES, EntryKind, StepType
from callboard.stores import open_store
from tests.faults.apps import APPS, World
from tests.helpers import ROOT, stored
from tests.manual.test_docs import run_blocks
from tests.promises.waiting import STORES

PAGE = ROOT / "docs" / "internals" / "journal.md"


async def assert_declared(store):
    entries = [entry for run in await store.runs(limit=100) for entry in await store.entries(run.id)]
    assert entries
    for entry in entries:
        assert entry.data.keys() <= FORMAT[entry.kind].__annotations__.keys(), entry
        assert (entry.data.get("type") in STEP_TYPES) == bool(entry.name), entry


def test_every_kind_and_type_is_described():
    assert (set(FORMAT), set(STEP_TYPES)) == (set(get_args(EntryKind)), set(get_args(StepType)))
    assert all(f"`{kind}`" in PAGE.read_text(encoding="utf-8") for kind in FORMAT)


@pytest.mark.parametrize("app", APPS)
async def test_a_run_writes_only_declared_keys(runner_for, app):
    runner = runner_for(APPS[app](World()))
    result = await runner.run({} if app == "procedure" else "Go")
    while result.requests:
        request = result.requests[0]
        result = await runner.answer(request.id, "12345" if request.kind == "question" else True)
    await assert_declared(stored(runner))


@pytest.mark.parametrize("released", sorted(STORES.glob("*.db")), ids=lambda path: path.name)
async def test_a_released_store_holds_only_declared_keys(store, released):
    opened = open_store(shutil.copy(released, store))
    await assert_declared(opened)
    await opened.close()


async def journal_of_the_manuals_run():
    example = await run_blocks(PAGE)
    return "\n".join(
        f"{entry.seq} {entry.path or '-':<11} {entry.kind:<8} "
        + dumps({key: value for key, value in entry.data.items() if key not in ("id", "at")})
        for entry in await stored(example.runner).entries(example.waiting.run_id)
    )


async def test_the_manual_shows_a_real_journal():
    (shown,) = re.findall(r"```text\n(.*?)\n```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert await journal_of_the_manuals_run() == shown
