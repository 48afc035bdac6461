from typing import Literal

from callboard import Agent, Event, Join, Workflow
from callboard.journal.budget import Usage
from callboard.models import Message, ModelError, Reply
from callboard.patterns import orchestrate, route
from callboard.sop import SOP
from callboard.testing import FakeClock, ScriptedModel, call
from tests.patterns.orchestrate.team import manager_saying, plan, results, task
from tests.web.served import desk, said, tickets


def way_taken(graph):
    names = {node["id"]: node["name"] for node in graph["nodes"]}
    return {f"{names[edge['source']]}>{names[edge['target']]}" for edge in graph["edges"] if edge["taken"]}


async def test_a_step_gives_its_exact_prompt_reply_and_thought(api_for):
    usage = Usage(input_tokens=7, output_tokens=3, cost=0.25)
    model = ScriptedModel(["One.", Reply(Message("assistant", "Two.", reasoning="想一想"), usage)])
    api = await api_for(Agent("desk", model=model, instruction="Count."))
    run = await api.say("next", session=(await api.say("start"))["session"])
    tree = await api.get(f"runs/{run['id']}/steps")
    assert [(s["name"], s["parent"]) for s in tree["steps"]] == [
        ("desk", -1),
        ("input", 0),
        ("turn:1/model", 0),
    ]
    assert {"agent": "desk", "input_tokens": 7, "cost": 0.25}.items() <= tree["steps"][2].items()
    step = await api.get(f"runs/{run['id']}/step", path="desk/turn:1/model")
    assert step["prompt"]["system"] == model.prompts[1].system
    assert [m["text"] for m in step["prompt"]["messages"]] == [m.text for m in model.prompts[1].messages]
    assert (step["reply"]["text"], step["thought"], step["editable"]) == ("Two.", "想一想", ["output"])
    assert (await api.send("GET", f"runs/{run['id']}/step", params={"path": "desk/x"})).status_code == 404


async def test_costs_are_summed_by_agent_and_model_and_unknown_stays_unknown(api_for):
    api = await api_for(desk())
    await api.say("7", session=(await api.say("order"))["session"])
    await api.say("hi")
    costs = await api.get("costs")
    calls = {(cost["agent"], cost["model"]): cost["usage"]["model_calls"] for cost in costs["items"]}
    assert (costs["runs"], calls) == (2, {("desk", "scripted"): 3, ("orders", "small"): 2})
    runs = (await api.get("runs"))["items"]
    assert sum(c["usage"]["input_tokens"] for c in costs["items"]) == sum(
        r["usage"]["input_tokens"] for r in runs
    )

    unpriced = await api_for(Agent("other", model=ScriptedModel([Reply(Message("assistant", "Hi"))])))
    await unpriced.say("hi")
    assert (await unpriced.get("costs"))["items"][0]["usage"]["cost"] is None
    assert (await unpriced.send("GET", f"runs/{runs[0]['id']}")).status_code == 404  # another app's


async def test_the_graph_shows_the_way_through_a_workflow(api_for):
    def sort(text: str) -> Event:
        return Event(route=text, output=text)

    def step(name):
        return Workflow.step(lambda value: name, name=name)

    fix, close, left, right = map(step, ["fix", "close", "left", "right"])
    edges = [
        ("START", sort),
        (sort, {"bug": fix, "spam": close}),
        (fix, close),
        (close, (left, right), Join("both")),
    ]
    api = await api_for(Workflow("flow", edges=edges))
    assert way_taken(await api.get("graph")) == set()
    rest = {"START>sort", "close>left", "close>right", "left>both", "right>both", "both>END"}
    assert way_taken(await api.get("graph", run=(await api.say("bug"))["id"])) == {
        "sort>fix",
        "fix>close",
        *rest,
    }
    graph = await api.get("graph", run=(await api.say("spam"))["id"])
    assert way_taken(graph) == {"sort>close", *rest}
    assert {node["name"]: node["steps"] for node in graph["nodes"]}["close"] == ["flow/close"]


async def test_the_graph_shows_who_in_a_team_and_a_pattern_took_part(api_for):
    def pay() -> str:
        return "paid"

    def pick(text: str) -> Literal["team", "nobody"]:
        return "team"

    def drop(text: str) -> str:
        return ""

    billing = Agent("billing", model=ScriptedModel([call("pay"), "Done."]), tools=[pay])
    team = Agent("desk", model=ScriptedModel([call("billing")]), sub_agents=[billing, Agent("sales")])
    api = await api_for(route(pick, {"team": team, "nobody": drop}, name="door"))
    graph = await api.get("graph", run=(await api.say("hi"))["id"])
    assert {"pick>desk", "desk>billing", "billing>pay"} <= way_taken(graph)
    assert {node["name"] for node in graph["nodes"] if node["status"] is None} == {"sales", "drop"}


async def test_the_graph_shows_which_workers_a_plan_used(api_for):
    def busy(brief: str) -> str:
        return brief

    def idle(brief: str) -> str:
        return brief

    manager, _ = manager_saying(plan(task("a", "busy"), task("b", "busy")))
    api = await api_for(orchestrate(manager, [busy, idle], writer=results))
    graph = await api.get("graph", run=(await api.say("goal"))["id"])
    visits = {node["name"]: node["visits"] for node in graph["nodes"]}
    assert (visits["busy"], visits["idle"]) == (2, 0)
    assert {f"{manager.name}>busy", "busy>results"} <= way_taken(graph)


async def test_of_two_arrows_between_two_states_only_the_one_whose_guard_held_is_taken(api_for):
    ways = [{"when": "size > 9", "to": "B"}, {"when": "size > 1", "to": "B"}, {"to": "B"}]
    api = await api_for(SOP("sizes", initial="A", states={"A": {"next": ways}, "B": {"final": True}}))
    graph = await api.get("graph", run=(await api.say({"size": 5}))["id"])
    assert [edge["taken"] for edge in graph["edges"]] == [True, False, True, False]


async def test_a_case_is_listed_moved_audited_and_drawn(api_for):
    clock, surveys = FakeClock(), []
    api = (await api_for(tickets(surveys), tokens=True, runner={"clock": clock})).as_("root")
    approver, app = api.as_("李敏"), (await api.get("me"))["app"]
    assert app["has_cases"] and list(app["input_schema"]["properties"]) == ["title"]
    old = await api.say({"title": "旧"})
    clock.advance(hours=25)
    new = await api.say({"title": "新"})
    await api.to_rest(old["id"])
    listed = (await approver.get("cases", state="OPEN"))["items"]
    assert [(case["data"]["title"], case["overdue"]) for case in listed] == [("旧", True), ("新", False)]
    assert (await approver.get(f"cases/{new['id']}"))["events"]["resolved"]["required"] == ["note"]

    route = f"runs/{new['id']}/events"
    illegal = await approver.send("POST", route, json={"event": "confirmed"})
    assert illegal.status_code == 400 and "resolved" in illegal.json()["error"]
    for _ in range(2):
        body = {"event": "resolved", "fields": {"note": "ok"}}
        assert (await approver.send("POST", route, {"idempotency-key": "e"}, json=body)).json()[
            "state"
        ] == "RESOLVED"
    assert surveys == ["新"]
    graph = await api.get("graph", run=new["id"])
    assert way_taken(graph) == {"START>OPEN", "OPEN>RESOLVED"}
    assert [n["name"] for n in graph["nodes"] if n["status"] == "waiting"] == ["RESOLVED"]
    assert (await approver.post(route, event="confirmed"))["status"] == "done"
    case = await api.get(f"cases/{new['id']}")
    moves = [(row["to"], row["actor"]) for row in case["audit"]]
    assert (moves, case["events"]) == ([("OPEN", "root"), ("RESOLVED", "李敏"), ("CLOSED", "李敏")], {})
    counts = [tuple(row.values()) for row in (await api.get("states"))["items"]]
    assert counts == [("OPEN", 1, False), ("RESOLVED", 0, False), ("CLOSED", 1, True)]


async def test_a_fork_is_previewed_and_then_made(api_for):
    paid = []
    api = await api_for(desk(paid, approval=False))
    run = await api.say("refund")
    edit = {"path": "desk/turn:1/refund", "input": {"amount": 4}}
    preview = await api.post(f"runs/{run['id']}/fork", **edit, dry_run=True)
    assert preview == {
        "run": None,
        "repeats": [{"path": edit["path"], "name": "refund", "input": {"amount": 9}}],
    }
    assert len((await api.get("runs"))["items"]) == 1
    forked = (await api.post(f"runs/{run['id']}/fork", **edit))["run"]
    assert said(await api.to_rest(forked["id"])) == [("user", "refund"), ("desk", "Result: 已退款 4")]
    tree = await api.get(f"runs/{forked['id']}/steps")
    assert tree["forked_from"] == {"run_id": run["id"], "path": edit["path"]}
    assert (paid, tree["costs"][0]["usage"]["model_calls"]) == ([9, 4], 1)


async def test_a_failed_run_is_resumed(api_for):
    api = await api_for(Agent("desk", model=ScriptedModel([ModelError("down"), "Back."])))
    run = await api.say("hi")
    assert run["status"] == "failed"
    await api.post(f"runs/{run['id']}/resume")
    assert said(await api.to_rest(run["id"], after=run["seq"])) == [("desk", "Back.")]
    assert (await api.send("POST", f"runs/{run['id']}/resume")).status_code == 400
