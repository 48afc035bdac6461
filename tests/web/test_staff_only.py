"""What stays with staff, whose keys are whose, and who is named for what they did, over HTTP."""

import base64

import pytest

from callboard import SOP, Context, node, tool

END = {"final": True}


def claim(**options):
    events = {
        "check": {"fields": {"risk": "any", "report": "file | None"}},
        "go": {"by": "requester", "when": "int(risk) < 1", "to": "END"},
        "override": {"by": ["ann", "finance"], "to": "END"},
        "close": {"set": {"outcome": "paid"}, "to": "END"},
    }
    return SOP("claim", initial="A", states={"A": {"events": events}, "END": END}, **options)


async def send(api, name, case, event, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return await api.as_(name).send(
        "POST", f"runs/{case}/events", json={"event": event, **body}, headers=headers
    )


async def files_of(api, name, run_id):
    http = api.as_(name)
    listed = [file["name"] for file in (await http.send("GET", f"runs/{run_id}/artifacts")).json()["items"]]
    for file in await api.runner.artifacts(run_id):
        assert (await http.send("GET", f"runs/{run_id}/artifacts/{file.id}")).is_success == (
            file.name in listed
        )
    return listed


async def test_a_requester_gets_none_of_the_staffs_fields_or_files(api_for):
    api = await api_for(claim(shows=["outcome"]), tokens=True)
    case = (await api.runner.run({"amount": 5}, user="ann")).run_id
    report = {"name": "SECRET.txt", "content": base64.b64encode(b"x").decode()}
    assert (await send(api, "fay", case, "check", fields={"risk": "SECRET"}, files=[report])).is_success
    refusal = await send(api, "ann", case, "go")
    assert (refusal.status_code, "SECRET" in refusal.text) == (400, False)
    assert await files_of(api, "ann", case) == []
    await send(api, "fay", case, "close")
    ann = api.as_("ann")
    run = (await ann.send("GET", f"runs/{case}")).json()
    assert run["output"] == {"amount": 5, "outcome": "paid"}
    for path in (
        "runs",
        "sessions",
        f"cases/{case}",
        f"runs/{case}/stream",
        f"history?session={run['session']}",
    ):
        reply = await ann.send("GET", path)
        assert reply.is_success and "SECRET" not in reply.text, path
    assert (await ann.send("GET", "runs?q=SECRET")).json().get("items", []) == []
    assert (await files_of(api, "ann", case), await files_of(api, "fay", case)) == ([], ["SECRET.txt"])


@pytest.mark.parametrize("approved", [True, False])
async def test_a_draft_reaches_the_user_only_once_it_is_approved(api_for, approved):
    @node
    async def offer(ctx: Context, text: str):
        await ctx.save_artifact("terms.txt", "As ever")
        return bool(await ctx.approve("Release?", await ctx.save_artifact("offer.txt", "90% off")))

    api = await api_for(offer, tokens=True)
    run = await api.runner.run("hi", user="ann", files=[("own.txt", b"x")])
    assert await files_of(api, "ann", run.run_id) == ["own.txt"]
    await api.runner.answer(run.requests[0].id, approved)
    assert await files_of(api, "ann", run.run_id) == ["own.txt", "terms.txt", "offer.txt"][: 2 + approved]


async def test_no_name_or_role_counts_in_ones_own_case(api_for):
    api = await api_for(claim(), tokens=True)
    for owner, sender, status in (
        ("ann", "ann", 403),
        ("fay", "fay", 403),
        ("root", "root", 200),
        ("bob", "ann", 200),
    ):
        case = (await api.runner.run({}, user=owner)).run_id
        assert (await send(api, sender, case, "override")).status_code == status


async def test_a_key_is_its_senders_own_and_stands_for_one_body(api_for):
    api = await api_for(claim(), tokens=True)
    case = (await api.runner.run({})).run_id
    sent = [("fay", 1), ("fay", 1), ("fay", 2), ("李敏", 3)]
    replies = [await send(api, name, case, "check", "k", fields={"risk": risk}) for name, risk in sent]
    assert [reply.status_code for reply in replies] == [200, 200, 409, 200]
    rows = (await api.runner.audit(case))[1:]
    assert [(row.actor, row.id, row.fields["risk"]) for row in rows] == [("fay", "k", 1), ("李敏", "k", 3)]
    root, keyed = api.as_("root"), {"Idempotency-Key": "k"}
    forks = [
        await root.send("POST", f"runs/{case}/fork", json={"path": "claim", "input": {"n": n}}, headers=keyed)
        for n in (1, 1, 2)
    ]
    assert [reply.status_code for reply in forks] == [200, 200, 409]
    assert forks[0].json()["run"]["id"] == forks[1].json()["run"]["id"]


async def test_the_trail_names_the_admin_who_opened_resumed_and_cancelled(api_for):
    @tool(repeatable=True)
    def pay():
        raise ValueError("down")

    states = {"A": {"next": {"do": pay, "to": "END"}}, "END": END}
    api = await api_for(SOP("claim", initial="A", states=states), tokens=True, serve=False)
    root, session = api.as_("root"), (await api.runner.run({}, user="ann")).session
    case = (await root.send("POST", "runs", json={"input": {}, "session": session})).json()["id"]
    await root.send("GET", f"runs/{case}/stream")
    await root.send("POST", f"runs/{case}/resume", json={"retry": True})
    await root.send("POST", f"runs/{case}/cancel")
    named = [row.rule for row in await api.runner.audit(case) if row.actor == "root"]
    assert named == ["start", "resumed", "withdrawn", "cancelled"]
