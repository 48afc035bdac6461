import asyncio
import re

import pytest

from callboard import Agent, CallboardError, node, tool
from callboard.routing import ExampleRouter
from callboard.testing import ScriptedModel, call
from tests.helpers import assert_paired, calls_then_reports, results_in


def texts(prompt):
    return [message.text for message in prompt.messages if message.text]


def scripted(name, *script, **options):
    return Agent(name, model=ScriptedModel(script), **options)


async def test_a_task_agent_keeps_the_user_until_it_finishes(runner_for):
    booking = scripted(
        "booking", "Which city?", "Which day?", call("finish_task", result="Booked"), mode="task"
    )
    desk = scripted(
        "desk", "Hello", call("booking", request="A flight"), "It is booked.", "Bye", sub_agents=[booking]
    )
    results = [
        await runner_for(desk).run(text, session="s")
        for text in ("Hi", "Fly me", "Xi'an", "Monday", "Thanks")
    ]
    assert [(r.status, r.output) for r in results[1:4]] == [
        ("waiting", "Which city?"),
        ("waiting", "Which day?"),
        ("done", "It is booked."),
    ]
    assert len({r.run_id for r in results[1:4]}) == 1
    assert texts(booking.model.prompts[-1]) == ["A flight", "Which city?", "Xi'an", "Which day?", "Monday"]
    assert texts(desk.model.prompts[2])[2:] == [
        "Fly me",
        "Which city?",
        "Xi'an",
        "Which day?",
        "Monday",
        "Booked",
    ]


async def test_a_task_agent_lets_go_when_the_subject_changes(runner_for):
    orders = scripted("orders", "Order number?", call("transfer_to_agent", agent_name="desk"), mode="task")
    desk = scripted("desk", call("orders", request="Find it"), "We open at nine.", sub_agents=[orders])
    await runner_for(desk).run("My order?", session="s")
    assert (await runner_for(desk).run("When do you open?", session="s")).output == "We open at nine."
    assert desk.model.prompts[-1].messages[-1].text == "When do you open?"
    assert_paired(desk.model.prompts[-1])


async def test_a_task_cannot_finish_before_seeing_its_results(runner_for):
    task = scripted(
        "t",
        [call("abs", x=-1), call("finish_task", result="guess")],
        call("finish_task", result="1"),
        mode="task",
        tools=[abs],
    )
    assert (await runner_for(task).run("go")).output == "1"
    assert "by itself" in results_in(task.model.prompts[1])[1]


async def test_a_chat_agent_keeps_the_conversation_until_it_transfers(runner_for):
    complaints = scripted(
        "complaints",
        "Sorry!",
        "Noted.",
        call("transfer_to_agent", agent_name="nobody"),
        call("transfer_to_agent", agent_name="desk"),
    )
    desk = scripted(
        "desk", call("complaints", request="Upset"), "Desk here.", "Still me.", sub_agents=[complaints]
    )
    outputs = [
        (await runner_for(desk).run(text, session="s")).output for text in ("Awful", "Truly", "Else", "More")
    ]
    assert outputs == ["Sorry!", "Noted.", "Desk here.", "Still me."]
    assert texts(complaints.model.prompts[0])[0] == "Awful"
    assert "must be one of desk" in results_in(complaints.model.prompts[-1])[0]
    assert "Noted." in texts(desk.model.prompts[-1])


async def test_chat_agents_that_pass_the_user_back_and_forth_are_stopped(runner_for):
    def passing(name, to):
        return Agent(name, model=ScriptedModel(lambda prompt: call("transfer_to_agent", agent_name=to)))

    desk = scripted("desk", call("a"), sub_agents=[passing("a", "b"), passing("b", "a")], max_transfers=3)
    result = await runner_for(desk).run("hi")
    assert result.status == "stopped" and "desk → a → b → a → b" in result.reason


async def test_an_empty_reply_yields_to_the_user(runner_for):
    result = await runner_for(scripted("desk", call("a"), sub_agents=[scripted("a", "")])).run("hi")
    assert (result.status, result.output) == ("done", "")


async def test_single_turn_agents_run_at_once_in_view_and_see_only_their_input(runner_for):
    barrier = asyncio.Barrier(2)

    @tool(repeatable=True)
    async def meet() -> str:
        await barrier.wait()
        return "met"

    child = Agent(
        "child", model=ScriptedModel(calls_then_reports(call("meet"))), mode="single_turn", tools=[meet]
    )
    desk = scripted(
        "desk", [call("child", request="one"), call("child", request="two")], "Done", sub_agents=[child]
    )
    events = [event async for event in runner_for(desk).stream("Secret")]
    assert sorted(texts(prompt)[0] for prompt in child.model.prompts) == ["one", "one", "two", "two"]
    assert {e.path for e in events if e.kind == "finished" and e.data["type"] == "tool"} == {
        "desk/turn:1/child/turn:1/meet",
        "desk/turn:1/child#2/turn:1/meet",
    }
    assert [(e.kind, e.data["agent"]) for e in events if "text" in e.kind] == [
        ("inner_text", "child")
    ] * 2 + [("text", "desk")]


async def test_a_model_is_inherited_from_the_nearest_parent_that_has_one(runner_for):
    leaf = Agent("leaf", mode="single_turn")
    middle = scripted(
        "middle",
        call("leaf", request="x"),
        "leaf speaking",
        "middle done",
        mode="single_turn",
        sub_agents=[leaf],
    )
    default = ScriptedModel([call("chatty"), call("middle", request="x"), "chatty done"])
    desk = Agent("desk", sub_agents=[Agent("chatty", sub_agents=[middle])])
    assert (await runner_for(desk, model=default).run("go")).output == "chatty done"
    assert [p.system for p in middle.model.prompts] == ["You are middle.", "You are leaf.", "You are middle."]


async def test_chinese_names_get_distinct_stable_wire_names(runner_for):
    def build(*names):
        def pick(prompt):
            return (
                results_in(prompt)[0]
                if results_in(prompt)
                else call(next(t.name for t in prompt.tools if "售后" in t.description), request="x")
            )

        return Agent(
            "前台",
            model=ScriptedModel(pick),
            sub_agents=[scripted(n, f"我是{n}", mode="single_turn") for n in names],
        )

    desks = [build("退款", "售后"), build("售后", "退款")]
    for desk in desks:
        events = [event async for event in runner_for(desk).stream("你好")]
        assert events[-1].result.output == "我是售后" and "前台/turn:1/售后" in {e.path for e in events}
    first, second = ({spec.name for spec in desk.model.prompts[0].tools} for desk in desks)
    assert (
        first == second and len(first) == 2 and all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in first)
    )


async def test_a_generated_tool_gives_way_to_the_users_own(runner_for):
    own = [tool(lambda: "mine", name="finish_task"), tool(lambda: "also mine", name="model")]
    task = scripted(
        "t", [call("finish_task"), call("model")], call("finish_task_", result="done"), mode="task", tools=own
    )
    assert (await runner_for(task).run("go")).output == "done"
    assert results_in(task.model.prompts[1]) == ["mine", "also mine"]


async def test_any_node_can_be_a_tool_or_a_sub_agent(runner_for):
    @node
    async def confirm(ctx, what: str) -> bool:
        return await ctx.ask(f"{what}?", bool)

    helper = scripted("helper", "helped")
    script = [call("confirm", what="Send"), call("helper", request="x")]
    runner = runner_for(
        Agent("desk", model=ScriptedModel(calls_then_reports(*script)), tools=[helper], sub_agents=[confirm])
    )
    assert (await runner.answer((await runner.run("go")).requests[0].id, True)).output == "true | helped"


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Agent("t", mode="task", sub_agents=[Agent("x")]), r"as a tool instead: tools=\[x\]"),
        (lambda: Agent("s", mode="single_turn", sub_agents=[Agent("x")]), "no conversation to hand"),
        (lambda: Agent("a", sub_agents=[Agent("x"), Agent("x")]), "'x' appears twice"),
        (lambda: Agent("a", sub_agents=[Agent("b", sub_agents=[Agent("a")])]), "'a' appears twice"),
        (lambda: Agent("a", sub_agents=[x := Agent("x"), Agent("b", sub_agents=[x])]), "'x' appears twice"),
        (lambda: Agent("a", tools=[abs], sub_agents=[Agent("abs")]), "two tools or sub-agents named 'abs'"),
        (lambda: Agent("a", tools=[abs, abs]), "two tools"),
        (lambda: Agent("a", mode="talk"), "choose from chat, task, single_turn"),
        (lambda: Agent("a/b"), "cannot name a node"),
        (lambda: Agent("a", tools=abs), "must be a list"),
        (lambda: Agent("a", output_schema={"type": "object"}), "must be a type"),
        (lambda: Agent("a", model="nonsense:x"), "nonsense"),
    ],
)
def test_an_invalid_team_is_refused_when_built(build, words):
    with pytest.raises(CallboardError, match=words):
        build()


def test_an_agent_cannot_be_changed():
    with pytest.raises(AttributeError):
        Agent("a").instruction = "other"


async def test_a_router_that_is_sure_saves_the_routing_call(runner_for):
    router = ExampleRouter(
        {
            "退款": ["我要退款", "申请退货退款", "钱什么时候退"],
            "parcels": ["where is my parcel", "track my parcel", "parcel is late"],
        }
    )
    team = [
        Agent(name, model=ScriptedModel(lambda prompt, name=name: name), mode="single_turn", reply="{result}")
        for name in router.labels
    ]
    desk = scripted("desk", "Hello!", sub_agents=team, router=router)
    results = [
        await runner_for(desk).run(text, session="s")
        for text in ("我要申请退款", "where is the parcel", "早上好")
    ]
    assert [(r.output, r.usage.model_calls) for r in results] == [("退款", 1), ("parcels", 1), ("Hello!", 1)]
    assert_paired(desk.model.prompts[0])
    with pytest.raises(CallboardError, match="has the label"):
        Agent("desk", sub_agents=team[:1], router=router)
