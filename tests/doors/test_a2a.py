import asyncio
import json

import pytest
from a2a import types
from a2a.helpers import new_data_part, new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.utils import errors
from starlette.applications import Starlette

from callboard import CallboardError
from callboard.testing import FakeClock
from callboard.toolbox import remote_agent
from tests.doors.clients import Chat, Peer, standing
from tests.doors.shop import QUESTION, Process, approve, front
from tests.helpers import eventually, lines, stored
from tests.web.served import Api, serving


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_task_follows_the_journal(api, paid, streaming):
    async with Peer.at(api.url, streaming=streaming) as peer, Peer.at(api.url, "bob") as other:
        task = await peer.say("refund B2", context_id="对话")
        assert standing(task) == ("input_required", "Refund order B2?")
        last = peer.events[-1].status_update if streaming else peer.events[-1].task
        assert standing(last) == standing(task)
        for act in (other.get(task), other.say("yes", task), peer.say("yes", task, metadata={"user": "乙"})):
            with pytest.raises(errors.TaskNotFoundError):
                await act
        assert standing(await other.say("hi", context_id="对话")) == ("completed", "Heard: hi")
        assert standing(await peer.say("yes", context_id="对话"))[0] == "completed"
        with pytest.raises(errors.InvalidParamsError):
            await peer.say("yes", task, metadata={"reply_to": "req_another"})
        for _ in range(2):
            state, text = standing(await peer.say("yes", task, message_id="once"))
            assert state == "working" and "A person must decide" in text
        with pytest.raises(errors.UnsupportedOperationError, match="must decide"):
            await peer.say("approved", task)
        if streaming:
            await anext(updates := peer.client.subscribe(types.SubscribeToTaskRequest(id=task.id)))
        await approve(api)
        if streaming:
            assert standing([one async for one in updates][-1].status_update)[0] == "completed"
        task = await peer.get(task)
        assert (standing(task)[0], task.artifacts[0].parts[0].text) == ("completed", "Result: 已退款 B2")
        assert paid == ["B2"] and task.context_id == "对话" and len(task.history) == 4


async def test_listing_cancelling_and_failing(api):
    async with Peer.at(api.url) as peer:
        failed, asking = await peer.say("fail"), await peer.say("order")
        assert standing(failed)[0] == "failed" and "INTERNAL" not in str(failed)
        first = await peer.client.list_tasks(types.ListTasksRequest(page_size=1))
        second = await peer.client.list_tasks(types.ListTasksRequest(page_token=first.next_page_token))
        assert [task.id for task in (*first.tasks, *second.tasks)] == [asking.id, failed.id]
        assert standing(await peer.client.cancel_task(types.CancelTaskRequest(id=asking.id)))[0] == "canceled"
        with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
            await peer.say("1", asking)
    assert (await api.http.get(f"{api.url}/.well-known/agent-card.json")).status_code == 401
    message = {
        "kind": "message",
        "role": "user",
        "messageId": "m",
        "parts": [{"kind": "text", "text": "old"}],
    }
    old = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
    reply = await api.http.post(f"{api.url}/a2a", json=old, headers=api.as_("ann").headers)
    assert reply.json()["result"]["status"]["state"] == "completed"


async def test_only_our_user_answers_a_remote_agent(api, paid, runner_for, tmp_path):
    clock = FakeClock()
    runner = runner_for(front(api.url), store=tmp_path / "front.db", clock=clock)
    outputs = [(await runner.run(text, session="s", user="甲")).output for text in ("order", "1", "2")]
    assert outputs == ["Number?", "Number?", "Result: 1 2"]
    noted = [(await runner.run("note a", user=user)).output for user in "甲乙"]
    assert len(set(noted)) == 2 and "甲" not in noted[0]
    asked = await runner.run("refund B2", session="t")
    assert (asked.output, asked.requests[0].kind) == ("Refund order B2?", "confirmation")
    with pytest.raises(CallboardError, match="user's to confirm"):
        await runner.answer(asked.requests[0].id, "yes")
    waiting = await runner.run("yes", session="t")
    assert waiting.status == "waiting" and "A person must decide" in waiting.said[0]
    length = len(await stored(runner).entries(waiting.run_id))
    for _ in range(3):
        clock.advance(days=1)
        assert [result.status for result in await runner.run_due()] == ["waiting"]
    assert len(await stored(runner).entries(waiting.run_id)) == length
    await approve(api)
    clock.advance(minutes=5)
    assert [result.output for result in await runner.run_due()] == ["Result: 已退款 B2"] and paid == ["B2"]
    assert "ended as failed" in (await runner.run("fail")).output


async def test_branches_share_a_remote_agents_effects(api, api_for, paid):
    own = await api_for(front(api.url), tokens=True)
    await (chat := Chat(own, model="front")).say("refund A1")
    await chat.say("no")
    chat = chat.back(2)
    assert await chat.say("yes") == await chat.back(2).say("yes") == "Result: 已退款 A1"
    assert "already done" in await chat.back(2).say("ok")
    assert "already done" in await chat.back(4).say("refund A1 now")
    assert paid == ["A1"] and all(request.for_user for request in await own.runner.inbox())


async def test_no_fork_answers_a_remote_question_and_none_is_left_in_the_way(api, paid, runner_for):
    runner = runner_for(front(api.url), store="memory")
    asked = await runner.run("refund A1", session="s")
    forked = await runner.fork(asked.run_id, asked.requests[0].path, answer="yes")
    assert (forked.output, paid) == (QUESTION, [])
    await runner.cancel(asked.run_id)
    assert (await runner.run("refund A1", session="s")).output == QUESTION


async def test_a_wrong_token_is_named_and_not_stored(api, runner_for):
    runner = runner_for(front(api.url, "a-wrong-token"), store="memory")
    result = await runner.run("hi")
    assert "HTTP 401" in result.output and "Check its token" in result.output
    assert "a-wrong-token" not in str(await stored(runner).entries(result.run_id))


async def test_clients_and_a_second_app_go_on_through_kills(tmp_path):
    back = Process(tmp_path / "back")
    source = f"from tests.doors.shop import front\nroot_agent = front({back.url!r})"
    servers = [back, ours := Process(tmp_path / "front", source)]

    def restart(*chosen):
        for server in chosen:
            server.kill()
        for server in [server.start() for server in chosen]:
            server.wait()

    try:
        restart(*servers)
        async with Api.at(back.url) as api, Api.at(ours.url) as own, Peer.at(back.url, "bob") as peer:
            direct, delegated = Chat(api, user="direct"), Chat(own, model="front")
            task = await peer.say("refund B2")
            assert await direct.say("refund B2") == await delegated.say("refund B2") == standing(task)[1]
            back.kill()
            assert "not finished" in await delegated.say("yes")
            restart(*servers)
            assert "A person must decide" in await direct.say("yes")
            assert standing(await peer.say("yes", task))[0] == "working"

            async def approvals():
                items = (await api.as_("root").get("inbox"))["items"]
                return [one["kind"] for one in items] == ["approval"] * 3 and items

            requests = await eventually(approvals, 60)
            ours.kill()
            for request in requests:
                await api.as_("root").post(f"requests/{request['id']}/answer", value=True)
                await api.as_("root").to_rest(request["run_id"])
            restart(ours)
            assert await direct.outcome() == standing(await peer.get(task))[1] == "Result: 已退款 B2"
            async with asyncio.timeout(60):
                while not (await delegated.outcome()).endswith("Result: 已退款 B2"):
                    await asyncio.sleep(0.2)
            assert lines(back.folder / "paid") == ["B2"] * 3
            assert (await delegated.say("refund A1")).endswith(f"Result: 已退款 B2\n\n{QUESTION}")
    finally:
        for server in servers:
            server.kill()


async def test_an_agent_that_is_built_on_the_sdk(runner_for):
    heard = []

    class Painter(AgentExecutor):
        async def execute(self, context, queue):
            heard.append(context.get_user_input())
            task = TaskUpdater(queue, context.task_id, context.context_id)
            if context.current_task is None:
                await queue.enqueue_event(new_task_from_user_message(context.message))
                return await task.requires_input(task.new_agent_message([types.Part(text="Colour?")]))
            await task.add_artifact([new_data_part({"colour": heard[-1], "coats": 2})])
            await task.complete()

        cancel = execute

    # The card names a host that the token must not go to, on a port where nothing listens.
    elsewhere = {"url": "http://127.0.0.1:1/rpc", "protocol_binding": "JSONRPC", "protocol_version": "1.0"}
    card = types.AgentCard(name="painter", supported_interfaces=[elsewhere])
    handler = DefaultRequestHandler(Painter(), InMemoryTaskStore(), card)
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")]
    async with serving(Starlette(routes=routes)) as url:
        runner = runner_for(remote_agent(url))
        assert (await runner.run("Paint it", session="s")).output == "Colour?"
        result = await runner.run("红", session="s")
    assert json.dumps(result.output, sort_keys=True, ensure_ascii=False) == '{"coats": 2, "colour": "红"}'
    assert heard == ["Paint it", "红"] and [effect.status for effect in result.effects] == ["done"] * 2
