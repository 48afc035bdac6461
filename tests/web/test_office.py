"""Who may vote, pass a request on, send an event and look at a case, over HTTP."""

import pytest

from callboard import SOP


@pytest.fixture
async def api(api_for):
    decide = {"title": "SECRET", "assignee": ["finance", "{manager}"], "need": "all", "reason_into": "why"}
    decide["choices"] = {"approve": "PAID", "reject": "RETURNED"}
    events = {"override": {"by": "finance", "to": "PAID"}, "scanned": {"by": "bob"}, "remark": None}
    states = {
        "NEW": {"next": {"set": {"risk": "SECRET"}, "to": "REVIEW"}},
        "REVIEW": {"decide": decide, "events": events},
        "RETURNED": {"events": {"resubmit": {"by": "requester", "fields": ["amount"], "to": "REVIEW"}}},
        "PAID": {"final": True},
        "OFF": {"final": True},
    }
    sop = SOP("claim", initial="NEW", states=states, events={"withdraw": {"by": "requester", "to": "OFF"}})
    return await api_for(sop, tokens=True)


async def opened(api):
    return await api.runner.run({"manager": "李敏", "amount": 5}, user="ann")


@pytest.mark.parametrize(
    ("event", "statuses"),
    [
        ("override", {"ann": 403, "bob": 404, "李敏": 403, "fay": 200, "root": 200}),
        ("withdraw", {"ann": 200, "bob": 404, "李敏": 403, "fay": 403, "root": 200}),
        ("scanned", {"ann": 403, "bob": 200, "李敏": 403}),
        ("remark", {"ann": 403, "bob": 404, "李敏": 200}),
        ("resubmit", {"ann": 400}),
    ],
)
async def test_an_event_is_taken_only_from_those_whom_it_names(api, event, statuses):
    for name, status in statuses.items():
        case = (await opened(api)).run_id
        reply = await api.as_(name).send("POST", f"runs/{case}/events", json={"event": event})
        assert (name, reply.status_code, len(await api.runner.audit(case)) > 2) == (
            name,
            status,
            status == 200,
        )
        assert (
            name not in ("ann", "bob") or reply.json().get("status") == "done" or "SECRET" not in reply.text
        )


async def test_a_requester_reads_the_reason_and_resubmits(api):
    case = await opened(api)
    await api.runner.answer(case.requests[0].id, False, by="fay", reason="缺发票")
    seen = (await api.as_("ann").send("GET", f"cases/{case.run_id}")).json()
    assert (seen["run"]["state"], list(seen["events"]), seen["audit"]) == (
        "RETURNED",
        ["resubmit", "withdraw"],
        [],
    )
    assert seen["data"] == {"manager": "李敏", "amount": 5, "why": "缺发票"}
    assert (await api.as_("bob").send("GET", f"cases/{case.run_id}")).status_code == 404
    body = {"event": "resubmit", "fields": {"amount": 4}, "move": seen["move"]}
    assert (await api.as_("ann").send("POST", f"runs/{case.run_id}/events", json=body)).json()[
        "state"
    ] == "REVIEW"


async def test_a_request_is_passed_on_by_whoever_has_it_and_a_voter_counts_once(api):
    finance, manager = (await opened(api)).requests

    async def post(name, request, verb, **body):
        return (await api.as_(name).send("POST", f"requests/{request.id}/{verb}", json=body)).status_code

    assert [await post(name, manager, "reassign", assignee="finance") for name in ("ann", "fay", "李敏")] == [
        403,
        403,
        200,
    ]
    assert await post("李敏", manager, "answer", value=True) == 403
    assert await post("fay", finance, "answer", value=True) == 202
    assert await post("fay", manager, "answer", value=True) in (400, 403)
    assert await post("root", finance, "reassign", assignee="李敏") == 409
    (left,) = (await api.as_("fay").send("GET", "inbox")).json()["items"]
    assert (left["can_answer"], [vote["by"] for vote in left["votes"]["cast"]]) == (False, ["fay"])


async def test_a_requester_can_withdraw_a_case_that_has_failed(api):
    case, ann = await api.runner.run({"manager": "", "amount": 5}, user="ann"), api.as_("ann")
    seen = (await ann.send("GET", f"cases/{case.run_id}")).json()
    assert (seen["run"]["status"], list(seen["events"])) == ("failed", ["withdraw"])
    assert (await ann.send("POST", f"runs/{case.run_id}/events", json={"event": "remark"})).status_code == 403
    reply = await ann.send("POST", f"runs/{case.run_id}/events", json={"event": "withdraw"})
    assert reply.json()["state"] == "OFF"


async def test_a_cancelled_case_is_in_no_state(api):
    await opened(api)
    await api.runner.cancel((await opened(api)).run_id)
    fay = api.as_("fay")
    counts = {row["state"]: row["count"] for row in (await fay.send("GET", "states")).json()["items"]}
    assert counts["REVIEW"] == len((await fay.send("GET", "cases?state=REVIEW")).json()["items"]) == 1
    assert [(row["name"], row["count"]) for row in (await fay.send("GET", "stats")).json()["states"]] == [
        ("REVIEW", 1)
    ]
    assert (await api.as_("ann").send("GET", "stats")).status_code == 403


async def test_a_voter_can_pass_on_their_second_request_but_not_to_the_requester(api):
    finance, manager = (await opened(api)).requests
    await api.runner.reassign(manager.id, "fay")
    await api.runner.answer(manager.id, True, by="fay")
    for name, status in {"ann": 400, "fay": 400, "李敏": 200}.items():
        reply = await api.as_("fay").send("POST", f"requests/{finance.id}/reassign", json={"assignee": name})
        assert (name, reply.status_code) == (name, status)
    assert (await api.runner.answer(finance.id, True, by="李敏")).state == "PAID"
