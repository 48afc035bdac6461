"""Gating a deploy, retrying after an outage, and undoing."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from callboard.rehearsal import divergences
from callboard.runner import host_of
from callboard.stores.paging import each_run
from tests.faults.apps import World
from tests.helpers import lines
from tests.promises.waiting import STORES, roots

SHOP = """
import os
from callboard import Context, Workflow, node, tool
from tests.helpers import append

def take_back(order):
    append("ledger", f"back {order}")

@tool(once="order", undo=take_back)
def pay(order: str) -> str:
    if os.path.exists("outage"):
        raise ConnectionError("The bank is down.")
    append("ledger", f"paid {order}")
    return order

@node
async def confirm(ctx: Context, order: str) -> str:
    await ctx.ask("Ship it?", bool)
    return order

def ship(order: str) -> str:
    append("ledger", f"shipped {order}")
    return order

root_agent = Workflow("order", [("START", pay, confirm, ship)])
"""


@pytest.fixture
def shop(cli):
    """Deploys the shop with some text replaced."""

    def deploy(old="", new=""):
        (cli.folder / "shop.py").write_text(SHOP.replace(old, new), encoding="utf-8")
        shutil.rmtree(cli.folder / "__pycache__", ignore_errors=True)

    deploy()
    return deploy


def start(cli, *orders):
    return [cli("run", "shop.py", "-m", order, "--json").json for order in orders]


def rows(cli):
    with closing(sqlite3.connect(cli.folder / ".callboard/callboard.db")) as db:
        tables = ("runs", "entries", "requests", "state", "effects", "claims")
        return [db.execute(f"SELECT * FROM {table}").fetchall() for table in tables]


def test_a_deploy_is_gated_and_one_answer_settles_the_runs(cli, shop):
    runs = start(cli, "A1", "B2")
    before = rows(cli)
    assert "2 waiting runs: no errors, 0 warnings" in cli("check", "shop.py", "--waiting").out
    shop("ship", "send")
    assert "does not have: ship" in cli("check", "shop.py", "--waiting").out
    shop("pay", "charge")
    checked = cli("check", "shop.py", "--waiting", "--json")
    error, warning = checked.json
    assert checked.code == 1 and sorted(error["runs"]) == sorted(run["run_id"] for run in runs)
    assert "pay" in error["message"] and "once= keys of a tool pay" in warning["message"]
    assert rows(cli) == before
    for run in runs:
        (request,) = cli("answer", "shop.py", run["requests"][0]["id"], "yes", "--json").json["requests"]
    settled = cli("answer", "shop.py", request["id"], "same", "--all", "--json").json
    assert [result["status"] for result in settled] == ["done", "done"]
    assert sorted(lines(cli.folder / "ledger")) == ["paid A1", "paid B2", "shipped A1", "shipped B2"]


@pytest.mark.parametrize("released", sorted(STORES.glob("format-?.db")), ids=lambda path: path.name)
async def test_unchanged_code_of_any_kind_is_found_to_fit(runner_for, store, released):
    shutil.copy(released, store)
    world, found = World(), []
    for root in roots(world).values():
        host = host_of(runner_for(root))
        async for run in each_run(host.store, host.app, status="waiting"):
            found.append(await divergences(host.services, root, run))
    assert (found, world.effects) == ([[]] * 6, [])


def test_all_that_an_outage_failed_is_retried_at_once_and_can_be_undone(cli, shop):
    (cli.folder / "outage").touch()
    first, _ = start(cli, "A1", "B2")
    (cli.folder / "outage").unlink()
    assert "may or may not have taken effect" in cli("resume", "shop.py", first["run_id"]).out
    assert [run["status"] for run in cli("resume", "shop.py", "--retry", "--json").json] == ["waiting"] * 2
    undone = cli("cancel", "shop.py", first["run_id"], "--undo", "--by", "ops")
    assert 'undone: pay(order="A1")' in undone.err
    assert lines(cli.folder / "ledger") == ["paid A1", "paid B2", "back A1"]


def test_without_the_app_an_undo_is_left_for_its_worker(cli, shop):
    (run,) = start(cli, "A1")
    assert "will be undone by a worker" in cli("cancel", run["run_id"], "--undo").out
    cli("resume", "shop.py")
    assert lines(cli.folder / "ledger") == ["paid A1", "back A1"]


def test_the_check_leaves_an_older_store_as_it_is(cli, shop):
    old = shutil.copy(STORES / "format-1-paying.db", cli.folder / "old.db")
    checked = cli("check", "shop.py", "--waiting", "--store", old)
    assert checked.code == 1 and "2 runs would diverge" in checked.out
    assert old.read_bytes() == (STORES / "format-1-paying.db").read_bytes()


def test_a_key_is_freed_once_a_person_says_that_its_call_did_not_happen(cli, shop):
    (cli.folder / "outage").touch()
    (run,) = start(cli, "A1")
    (cli.folder / "outage").unlink()
    assert "did not happen" in cli("settle", "shop.py", run["run_id"], "order/pay", "fail").out
    assert start(cli, "A1")[0]["status"] == "waiting"
