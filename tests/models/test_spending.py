"""Every token that a provider reports is counted, whatever became of the reply."""

import asyncio

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from callboard import Agent, Budget, Runner
from callboard.memory import Documents, Summary, Window
from callboard.models import load_embedder, load_model
from callboard.routing import ExampleRouter
from callboard.telemetry import Telemetry
from callboard.testing import ScriptedModel, call
from callboard.trace import trace
from tests.helpers import stored
from tests.models.server import CUT, STALL, ModelServer, Response, chat, delta, sse
from tests.models.wire import HI, REPLIES

pytestmark = pytest.mark.usefixtures("waits")
PRICES = {"input": 1000, "output": 1000}
CHAT = {"usage": {"prompt_tokens": 500, "completion_tokens": 0}}
OTHER = {"usage": {"input_tokens": 500, "output_tokens": 0}}
GEMINI = {"usageMetadata": {"promptTokenCount": 500}}
STARTED = {"type": "message_start", "message": OTHER}
REFUSED = sse(delta("content_filter"), CHAT, "[DONE]")
BROKEN = sse(CHAT, CUT)
REFUSING_ITEM = {"type": "message", "content": [{"refusal": "No"}]}
LOST = [
    ("openai-chat", REFUSED),
    ("openai-chat", BROKEN),
    ("openai-chat", Response({"choices": [], **CHAT})),
    ("openai-chat", Response({"choices": [{"message": {"content": 7}}], **CHAT})),
    ("openai-chat", Response({"error": {"message": "Upstream failed"}, **CHAT}, 502)),
    ("openai-chat", sse({"error": {"code": 502}, **CHAT})),
    ("anthropic", Response({"content": [], "stop_reason": "refusal", **OTHER})),
    ("anthropic", sse(STARTED, CUT)),
    ("anthropic", sse(STARTED, {"type": "error", "error": {"type": "overloaded_error"}})),
    ("openai", sse({"type": "response.failed", "response": {"error": {"code": "server_error"}, **OTHER}})),
    (
        "openai",
        sse(
            {"type": "response.output_item.done", "item": REFUSING_ITEM},
            {"type": "response.completed", "response": OTHER},
        ),
    ),
    ("google", Response({"promptFeedback": {"blockReason": "SAFETY"}, **GEMINI})),
    ("google", Response({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}], **GEMINI})),
]


async def traced_tokens(runner, result):
    def tokens(spans):
        return sum(s.data.get("usage", {}).get("input_tokens", 0) + tokens(s.children) for s in spans)

    return tokens(await trace(stored(runner), await stored(runner).run(result.run_id)))


@pytest.mark.parametrize(("prefix", "lost"), LOST)
async def test_a_call_that_fails_is_counted_and_stays_so_after_a_resume(server, prefix, lost):
    server.script(lost, REPLIES[prefix]("Hello"))
    model = server.model(f"{prefix}:m", retries=0, prices=PRICES)
    async with Runner(Agent("a", model=model), store="memory") as runner:
        failed = await runner.run("Hi")
        assert (failed.status, failed.usage.input_tokens, failed.usage.cost) == ("failed", 500, 0.5)
        done = await runner.resume(failed.run_id)
        assert (done.output, done.usage.input_tokens, await traced_tokens(runner, done)) == (
            "Hello",
            510,
            510,
        )


async def test_retries_and_fallbacks_are_counted_once_in_a_run_and_outside(server):
    model = load_model([server.model("vllm:first"), server.model("vllm:second")])
    server.script(BROKEN, REFUSED, chat("Hello"))
    assert (await model.complete(HI)).usage.input_tokens == 1010
    server.script(BROKEN, REFUSED, chat("Hello"))
    async with Runner(Agent("a", model=model), store="memory", budget=Budget(model_calls=1)) as runner:
        result = await runner.run("Hi")
        assert (result.output, result.usage.input_tokens, result.usage.model_calls) == ("Hello", 1010, 1)
        assert await traced_tokens(runner, result) == 1010


@pytest.mark.parametrize("budget", [Budget(tokens=900), Budget(cost=0.9)])
async def test_retries_end_when_they_have_spent_the_budget(server, budget):
    server.script(BROKEN, BROKEN, chat("Hello"))
    async with Runner(Agent("a", model=server.model(prices=PRICES)), store="memory", budget=budget) as runner:
        stopped = await runner.run("Hi")
        assert (stopped.status, stopped.usage.input_tokens) == ("stopped", 1000)
        assert (await runner.resume(stopped.run_id)).status == "stopped" and len(server.requests) == 2
        done = await runner.resume(stopped.run_id, budget=Budget(tokens=5000))
        assert (done.output, done.usage.input_tokens, await traced_tokens(runner, done)) == (
            "Hello",
            1010,
            1010,
        )


async def test_a_cancelled_stream_is_counted(server):
    server.script(sse(CHAT, delta(content="Hel"), STALL))
    async with Runner(Agent("a", model=server.model()), store="memory") as runner:
        async for event in runner.stream("Hi"):
            if event.kind == "text":
                cancelling = asyncio.create_task(runner.cancel(event.run_id))
        await cancelling
        assert (event.result.status, event.result.usage.input_tokens) == ("cancelled", 500)
        assert await traced_tokens(runner, event.result) == 500


async def test_a_summarisers_lost_attempts_are_counted(server):
    agent = Agent("a", model=server.model(), memory=[Window(messages=2), Summary()])
    async with Runner(agent, store="memory") as runner:
        await runner.run("One", session="s")
        server.script(BROKEN, chat("Hello"))
        assert (await runner.run("Two", session="s")).usage.input_tokens == 520


async def test_spans_have_every_count_and_reach_a_local_collector_past_a_proxy(server, monkeypatch):
    details = {
        "prompt_tokens_details": {"cached_tokens": 300, "cache_write_tokens": 100},
        "completion_tokens_details": {"reasoning_tokens": 4},
    }
    server.script(REFUSED, sse(delta("stop", content="Hi"), {"usage": CHAT["usage"] | details}))
    with ModelServer(Response("")) as collector, ModelServer(Response("")) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        telemetry = Telemetry()
        async with Runner(Agent("a", model=server.model()), store="memory", telemetry=telemetry) as runner:
            await runner.resume((await runner.run("Hi")).run_id)
        telemetry.flush()
    sent = (ExportTraceServiceRequest.FromString(request.raw) for request in collector.requests)
    spans = [s for each in sent for s in each.resource_spans[0].scope_spans[0].spans if "chat" in s.name]
    refused, answered = (
        {a.key.removeprefix("gen_ai.usage."): a.value.int_value for a in s.attributes} for s in spans
    )
    names = ("cache_read.input_tokens", "cache_creation.input_tokens", "reasoning.output_tokens")
    assert refused["input_tokens"] == 500 and [answered[name] for name in names] == [300, 100, 4]


def embeddings(body):
    data = [{"embedding": [len(text), 1]} for text in body["input"]]
    return Response({"data": data, "usage": {"prompt_tokens": 1000, "total_tokens": 1000}})


@pytest.mark.parametrize(("prices", "cost"), [(PRICES, 2), (None, 0)])
async def test_embeddings_count_in_the_run_that_asks_for_them(server, prices, cost):
    server.script(embeddings)
    embedder = load_embedder("vllm:m", base_url=server.url, prices=prices)
    router = ExampleRouter({"refund": ["Money back"], "parcel": ["Where is it?"]}, embedder)

    async def choose(text: str):
        return (await router.choose(text)).label

    async with Runner(choose, store="memory", budget=Budget(cost=5)) as runner:
        result = await runner.run("Money back")
        await router.choose("Outside any run")
        usage = (await runner.get(result.run_id)).usage
        assert (result.status, usage.input_tokens, usage.cost, usage.model_calls) == ("done", 2000, cost, 0)
        assert await traced_tokens(runner, result) == 2000


async def test_a_budget_stops_the_embedding_of_a_folder_and_a_resume_finishes_it(server, tmp_path):
    server.script(embeddings)
    (tmp_path / "a.md").write_text(
        "".join(f"# Part {n}\nRefunds take {n} days.\n" for n in range(200)), "utf-8"
    )
    documents = Documents(tmp_path, embedder=load_embedder("vllm:m", base_url=server.url))
    model = ScriptedModel([call("search_documents", query="refund"), "Five days."])
    agent = Agent("a", model=model, memory=documents)
    async with Runner(agent, store="memory", budget=Budget(tokens=1500)) as runner:
        stopped = await runner.run("How long?")
        assert (stopped.status, len(server.requests)) == ("stopped", 2)
        done = await runner.resume(stopped.run_id, budget=Budget(tokens=100_000))
        assert done.output == "Five days." and len(server.requests) == 6 == done.usage.input_tokens // 1000
