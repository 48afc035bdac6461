"""Runner(temporal=) does what a Runner does, with the work done by workers."""

import asyncio
import contextlib
import json
import ssl
import subprocess

import pytest
from temporalio.client import Client

from callboard import SOP, Agent, Budget, CallboardError, Context, Runner, node, tool
from callboard.guardrails import Guardrail, Rewrite
from callboard.testing import ScriptedModel, call
from tests.cluster import serving
from tests.helpers import calls_then_reports, eventually

cluster = serving.cluster


def where(ctx: Context) -> str:
    return ctx.deps


async def status_is(runner, run_id, status):
    async def check():
        return (await runner.get(run_id)).status == status

    await eventually(check, 60)


async def test_an_approval_runs_on_a_worker_and_temporal_sees_no_data(cluster, temporal):
    @tool(approval=True)
    def refund(order: str, ctx: Context) -> str:
        return f"{order} 已退款 by {ctx.deps}"

    agent = Agent(
        "desk", model=ScriptedModel(calls_then_reports(call("refund", order="A-77"))), tools=[refund]
    )
    client = await Client.connect(temporal.address)
    runner = cluster(agent, temporal=client)
    waiting = await runner.run("refund A-77")
    assert (waiting.status, await runner.inbox()) == ("waiting", waiting.requests)
    done = await runner.answer(waiting.requests[0].id, True)
    assert (done.status, done.output, done.usage.model_calls) == ("done", "A-77 已退款 by worker 1", 2)
    workflow = client.get_workflow_handle(f"callboard/{done.run_id}")
    await workflow.result()
    history = b"".join(event.SerializeToString() for event in (await workflow.fetch_history()).events)
    assert done.run_id.encode() in history
    assert b"A-77" not in history


async def test_a_stream_has_the_events_and_text_of_one_in_this_process(cluster):
    def agent():
        replies = [call("where"), "一 two three"]
        return Agent("desk", model=ScriptedModel(replies), tools=[where])

    async def seen(runner):
        events = [event async for event in runner.stream("hi")]
        assert "".join(e.data["text"] for e in events if e.kind == "text") == "一 two three"
        return list(dict.fromkeys((event.kind, event.path) for event in events))

    assert await seen(cluster(agent())) == await seen(Runner(agent(), store="memory"))


async def test_a_stream_withholds_what_a_guardrail_has_not_passed(cluster):
    def hide(text: str):
        return Rewrite(text.replace("secret", "***"))

    agent = Agent("desk", model=ScriptedModel(["the secret"]), guardrails=[Guardrail(hide, on="output")])
    events = [event async for event in cluster(agent).stream("hi")]
    assert events[-1].result.output == "the ***"
    assert "secret" not in json.dumps([event.data for event in events])


async def test_a_stopped_run_resumes_with_a_larger_budget(cluster):
    agent = Agent("desk", model=ScriptedModel(calls_then_reports(call("where"))), tools=[where])
    runner = cluster(agent, budget=Budget(model_calls=1))
    stopped = await runner.run("hi")
    assert stopped.status == "stopped"
    done = await runner.resume(stopped.run_id, budget=Budget(model_calls=2))
    assert (done.status, done.output) == ("done", "worker 1")


async def test_cancelling_reaches_a_running_step_and_a_waiting_run(cluster):
    began = asyncio.Event()

    async def hang():
        began.set()
        await asyncio.sleep(600)

    @node
    async def root(asks: bool, ctx: Context):
        await (ctx.ask("Well?") if asks else ctx.call(hang))

    runner = cluster(root)
    running = await runner.start(False)
    await began.wait()
    assert (await runner.cancel(running)).status == "cancelled"
    assert (await runner.cancel((await runner.run(True)).run_id)).status == "cancelled"
    assert await runner.inbox() == []


async def test_a_case_takes_events_and_its_timers_outlast_one_workflow_history(cluster, temporal):
    ticks = []
    states = {
        "OPEN": {"every": {"0.3s": {"do": "tick"}}, "events": {"resolved": {"to": "RESOLVED"}}},
        "RESOLVED": {"after": {"1s": {"to": "CLOSED"}}},
        "CLOSED": {"final": True},
    }
    runner = cluster(SOP("case", initial="OPEN", states=states, actions={"tick": lambda: ticks.append(1)}))
    run_id = (await runner.run({})).run_id
    workflow = (await Client.connect(temporal.address)).get_workflow_handle(f"callboard/{run_id}")

    async def has_continued_as_new():
        first = (await workflow.fetch_history()).events[0]
        return first.workflow_execution_started_event_attributes.continued_execution_run_id

    while not await has_continued_as_new():
        await runner.resume(run_id)
    before = len(ticks)
    await eventually(lambda: len(ticks) > before, 60)
    assert (await runner.send(run_id, "resolved")).state in ("RESOLVED", "CLOSED")
    await status_is(runner, run_id, "done")


async def test_a_sessions_messages_keep_their_order_across_workers(cluster):
    def note(number: int, ctx: Context) -> list[int]:
        ctx.state["seen"] = [*ctx.state.get("seen", []), number]
        return ctx.state["seen"]

    runner = cluster(note, workers=2)
    for number in range(4):
        await runner.start(number, session="s")
    assert (await runner.run(4, session="s")).output == [0, 1, 2, 3, 4]


async def test_a_run_whose_signal_was_lost_is_found_by_the_sweep_and_by_run_due(cluster, store):
    @node
    async def nap(ctx: Context) -> str:
        await ctx.sleep(0.05)
        return await ctx.call(where)

    runner = cluster(nap, workers=0)
    async with Runner(nap, store=store, app=runner.app) as alone:  # it tells Temporal nothing
        swept = await alone.run()
        cluster(nap)
        await status_is(runner, swept.run_id, "done")
        asked = await alone.run()
    await asyncio.sleep(0.1)
    results = await runner.run_due() or [await runner.get(asked.run_id)]
    assert [(result.run_id, result.output) for result in results] == [(asked.run_id, "worker 1")]


async def test_wrong_settings_are_named(store, temporal, monkeypatch):
    with pytest.raises(CallboardError, match="HOST:PORT"):
        Runner(where, store=store, temporal="http://localhost")
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "missing")
    async with Runner(where, store=store, temporal=temporal.address) as runner:
        with pytest.raises(CallboardError, match=r"missing.*TEMPORAL_NAMESPACE.*is stored"):
            await runner.run()
        with pytest.raises(CallboardError, match="TEMPORAL_NAMESPACE"):
            await runner.serve()
    monkeypatch.setenv("TEMPORAL_API_KEY", "hunter2")  # which turns TLS on, and this server has none
    async with Runner(where, store=store, temporal=temporal.address) as runner:
        with pytest.raises(CallboardError, match=r"Cannot connect to Temporal.*TEMPORAL_TLS") as refused:
            await runner.serve()
    assert "hunter2" not in str(refused.value)


async def test_tls_settings_come_from_the_environment(cluster, temporal, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=temporal.test"
    command += " -addext subjectAltName=DNS:temporal.test -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    context.set_alpn_protocols(["h2"])

    async def pipe(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        behind = await asyncio.open_connection("127.0.0.1", temporal.port)
        await asyncio.gather(pipe(reader, behind[1]), pipe(behind[0], writer))

    front = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
    monkeypatch.setenv("TEMPORAL_API_KEY", "hunter2")
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(certificate))
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", "temporal.test")
    with contextlib.closing(front):
        runner = cluster(where, temporal=f"127.0.0.1:{front.sockets[0].getsockname()[1]}")
        assert (await runner.run()).output == "worker 1"
