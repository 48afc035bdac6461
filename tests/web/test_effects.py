import pytest

from callboard import Workflow, tool
from callboard.models import ModelError
from tests.effects.common import PAY, desk, lose_the_reply
from tests.effects.conftest import Bank
from tests.effects.test_new_code import flow_of


@pytest.fixture
def bank():
    return Bank()


async def test_a_customer_learns_that_a_failed_run_paid_and_only_an_admin_can_undo_it(api_for, bank):
    api = await api_for(desk([bank.tool(undo=bank.take_back)], PAY, ModelError("down")), tokens=True)
    run = await api.as_("ann").say("Refund")
    (effect,) = run["effects"]
    assert (run["status"], effect) == ("failed", {"tool": "pay", "status": "done", "time": effect["time"]})
    route = f"runs/{run['id']}/cancel"
    assert (await api.as_("ann").send("POST", route, json={"undo": True})).status_code == 403
    undone = await api.as_("root").post(route, undo=True, reason="撤回")
    assert (undone["reason"], bank.paid) == ("The run was cancelled by root: 撤回", [])
    assert (undone["effects"][0]["status"], undone["effects"][0]["result"]) == ("undone", "receipt 1")


async def test_resume_can_retry_and_a_fork_takes_a_key(api_for, bank):
    bank.fates = [lose_the_reply]
    api = await api_for(Workflow("w", [("START", bank.tool())]))
    route = f"runs/{(await api.say('A1'))['id']}"
    assert (await api.post(f"{route}/resume", retry=True))["status"] == "done"
    options = {"json": {"path": "w/pay"}, "headers": {"idempotency-key": "k"}}
    (fork_id,) = {(await api.send("POST", f"{route}/fork", **options)).json()["run"]["id"] for _ in range(2)}
    assert (await api.get(f"{route}/steps"))["forks"] == [{"run_id": fork_id, "path": "w/pay"}]


async def test_one_answer_goes_to_all_that_diverged(api_for, runner_for, bank):
    old = runner_for(flow_of(bank.tool(), "ask"))
    api = await api_for(flow_of(tool(lambda order: None, name="log"), bank.tool(), "ask"))
    diverged = [await api.runner.answer((await old.run()).requests[0].id, True) for _ in range(2)]
    await api.post(f"requests/{diverged[0].requests[0].id}/answer", value="new", all=True)
    assert [(await api.to_rest(one.run_id))[-1]["run"]["status"] for one in diverged] == ["done"] * 2
