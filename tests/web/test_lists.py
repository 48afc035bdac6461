"""Searching, error codes, a customer's retry, and a new budget, over HTTP."""

from callboard import Agent, Budget, tool
from callboard.models import ModelError
from callboard.testing import ScriptedModel, call
from tests.web.served import desk, tickets


async def refusal(reply):
    reply = await reply
    return reply.status_code, reply.json()["code"]


async def test_only_staff_search_and_customers_questions_are_listed_apart(api_for):
    api = await api_for(desk(), tokens=True)
    ann, fay = api.as_("ann"), api.as_("fay")
    asked, refund = await ann.say("order"), await ann.say("refund")
    assert (asked["waits_for"], refund["waits_for"]) == ("user", "staff")
    assert [request["run_id"] for request in (await fay.get("inbox"))["items"]] == [refund["id"]]
    assert [one["title"] for one in (await fay.get("inbox", for_user=True))["items"]] == ["Number?"]
    await ann.say("订单 A17", session=asked["session"])
    assert [run["id"] for run in (await fay.get("runs", q="a17 订"))["items"]] == [asked["id"]]
    assert (await fay.get("costs", q="a17"))["runs"] == 1

    answer = f"requests/{(await fay.get('inbox'))['items'][0]['id']}/answer"
    assert [
        await refusal(ann.send("GET", "runs", params={"q": "reason"})),
        await refusal(api.send("GET", "runs")),
        await refusal(fay.send("GET", "runs", params={"cursor": "run_1"})),
        await refusal(fay.send("GET", "inbox", params={"sort": "up"})),
        await refusal(ann.send("POST", "runs", json={"input": "x", "session": "theirs"})),
        await refusal(ann.send("POST", "runs", json={"input": "yes", "reply_to": "req_0"})),
        await refusal(fay.send("POST", answer, json={"value": {"edit": {"amount": "all"}}})),
    ] == [
        (403, "forbidden"),
        (401, "unauthorized"),
        (400, "refused"),
        (422, "bad_request"),
        (404, "no_session"),
        (409, "stale_question"),
        (400, "bad_answer"),
    ]
    await fay.post(answer, value=True)
    assert await refusal(fay.send("POST", answer, json={"value": 7})) == (409, "request_closed")


async def test_a_customer_may_retry_only_their_latest_run_and_never_past_a_doubt(api_for):
    @tool(once=False)
    def pay() -> str:
        raise TimeoutError("The bank hung up.")

    def script(prompt):
        return call("pay") if prompt.messages[-1].text == "pay" else ModelError("Down.")

    api = await api_for(Agent("till", model=ScriptedModel(script), tools=[pay]), tokens=True)
    ann = api.as_("ann")
    doubtful, first = await ann.say("pay"), await ann.say("hello")
    assert (first["cause"], first["can_retry"], first["reason"]) == ("model", True, None)
    assert "budget" not in first and not doubtful["can_retry"]
    second = await ann.say("forget it", session=first["session"])
    for run in (doubtful, first):
        assert await refusal(ann.send("POST", f"runs/{run['id']}/retry")) == (409, "not_retryable")
    assert (await ann.send("POST", f"runs/{second['id']}/retry")).status_code == 202


async def test_a_new_budget_changes_only_the_limits_that_it_names(api_for):
    api = await api_for(desk(approval=False), runner={"budget": Budget(model_calls=0, tool_calls=0)})
    run = await api.say("refund")
    for budget, status in [({"model_calls": 5}, "stopped"), ({"tool_calls": None}, "done")]:
        assert run["cause"] == "budget"
        await api.post(f"runs/{run['id']}/resume", budget=budget)
        run = (await api.to_rest(run["id"]))[-1]["run"]
        assert run["status"] == status


async def test_a_case_is_listed_under_its_title_and_not_once_cancelled(api_for):
    api = await api_for(tickets())
    kept, gone = [await api.say({"title": title}) for title in ("打印机坏了", "打错了")]
    await api.post(f"runs/{gone['id']}/cancel")
    found = await api.get("cases", state="OPEN", q="打")
    assert [(case["id"], case["title"]) for case in found["items"]] == [(kept["id"], "打印机坏了")]
