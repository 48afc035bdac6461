import dataclasses
import shutil

import pytest

from callboard.stores import open_store
from callboard.stores.sql.search import Search
from callboard.stores.sqlite_schema import MIGRATIONS
from callboard.testing import FakeClock
from tests.faults.apps import World
from tests.helpers import lines
from tests.promises.interface import PINNED, interface
from tests.promises.waiting import STORES, roots

ANSWERS = {"Size?": "L", "Offer?": {"edit": {"discount": 5}}, "Letter": "定稿", "Which?": 1}
# For each app: a part of its output, and the effects that were still to come.
ENDINGS = {
    "crashed": ("transferred", []),
    "forms": ("['L', {'discount': 5}, '定稿', '乙', '内容', '退款']", []),
    "talk": ("你好 / 订单号？ / 12345", []),
    "team": ("charge+reserve+refund|letter+text", ["refund"]),
    "workflow": ("close", ["pay", "close"]),
    "procedure": ("{", ["credit", "survey"]),
    "plan": ("sender_act", ["booker_act", "buyer_act", "sender_act"]),
}


def test_the_public_interface_is_the_pinned_one():
    now, pinned = set(interface()), set(lines(PINNED))
    assert sorted(pinned - now) == [], "These were promised."
    assert sorted(now - pinned) == [], "These would be new promises. See docs/contributing.md."


@pytest.mark.parametrize("app", ENDINGS)
@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
async def test_the_waiting_runs_of_every_released_format_finish(runner_for, store, version, app):
    shutil.copy(STORES / f"format-{version}.db", store)
    await finish_waiting_run(runner_for, app)


async def test_what_format_1_stored_can_be_searched(store):
    shutil.copy(STORES / "format-1.db", store)
    await search_old_runs(store)


async def search_old_runs(location):
    store = open_store(location)
    (run,), _ = await store.find_runs("forms", Search("newest", 9, text="附件.TXT 你好"))
    assert run.status == "waiting"
    for request in await store.inbox():
        app = (await store.run(request.run_id)).app
        search = Search("oldest", 9, text=request.title.split()[-1], late_at=request.deadline)
        search = dataclasses.replace(search, names=[request.assignee] if request.assignee else ())
        found, _ = await store.find_requests(app, search, for_user=request.for_user)
        assert request in [one.request for one in found]
    await store.close()


async def finish_waiting_run(runner_for, app):
    world, clock = World(), FakeClock()
    runner = runner_for(roots(world)[app], clock=clock)
    result = await runner.run(key=app)
    assert result.status == "waiting" and world.effects == []
    for _ in range(10):
        if result.requests:
            request = result.requests[0]
            by_kind = {"unknown_outcome": {"result": "transferred"}, "question": "12345"}
            result = await runner.answer(
                request.id, ANSWERS.get(request.title, by_kind.get(request.kind, True))
            )
        elif result.state == "OPEN":
            result = await runner.send(result.run_id, "resolved")
        else:
            clock.advance(days=4)
            result = await runner.resume(result.run_id)
    output, effects = ENDINGS[app]
    assert (result.status, sorted(world.effects)) == ("done", sorted(effects)) and output in str(
        result.output
    )
