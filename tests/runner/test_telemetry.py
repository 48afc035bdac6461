import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from callboard import Agent, Budget
from callboard.guardrails import redact
from callboard.models import ModelError
from callboard.telemetry import Telemetry
from callboard.testing import FakeClock, ScriptedModel
from tests.helpers import python
from tests.models.server import ModelServer, chat
from tests.web.served import desk, tickets


@pytest.fixture
def watched(runner_for, caplog):
    """Makes runners, each with a Telemetry of its own as another process would have. `spans()` has all."""
    exporter, made = InMemorySpanExporter(), []

    def make(root, content=False, **options):
        made.append(Telemetry(exporter, content=content))
        return runner_for(root, telemetry=made[-1], **options)

    def spans():
        for telemetry in made:
            telemetry.flush()
        found = exporter.get_finished_spans()
        ids = {span.context.span_id for span in found}
        assert len(ids) == len(found), "a span was sent twice"
        assert all(span.parent is None or span.parent.span_id in ids for span in found), (
            "a span has no parent"
        )
        assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
        return found

    make.spans = spans
    return make


def family(spans):
    names = {span.context.span_id: span.name for span in spans}
    return [(span.name, span.parent and names[span.parent.span_id]) for span in spans]


async def test_a_run_that_waits_and_restarts_is_one_trace_without_duplicates(watched):
    clock = FakeClock()
    await watched(desk(), clock=clock).run("order", session="s")
    clock.advance(days=2)
    await watched(desk(), clock=clock).run("my private number", session="s")
    spans = watched.spans()
    assert family(spans) == [
        ("chat scripted", "invoke_agent desk"),
        ("chat small", "invoke_agent orders"),
        ("ask question", "invoke_agent orders"),
        ("chat small", "invoke_agent orders"),
        ("finish finish_task", "invoke_agent orders"),
        ("invoke_agent orders", "invoke_agent desk"),
        ("chat scripted", "invoke_agent desk"),
        ("invoke_agent desk", None),
    ]
    assert len({span.context.trace_id for span in spans}) == 1
    assert [round((span.end_time - span.start_time) / 86400e9) for span in spans] == [0, 0, 2, 0, 0, 2, 0, 2]
    assert not any(word in span.to_json() for span in spans for word in ("private", "SECRET"))


async def test_a_model_call_has_the_conventions_attributes_and_content_on_request(watched):
    def add(a: int) -> int:
        return a + 1

    with ModelServer(chat(calls=[("add", {"a": 1})]), chat("二")) as server:
        root = Agent("sums", model=server.model(), instruction="Add.", tools=[add])
        await watched(root, content=True).run("加一", session="s")
    first, function, second, _ = watched.spans()
    assert (first.kind, function.name) == (SpanKind.CLIENT, "execute_tool add")
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "test",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.conversation.id": "s",
        "gen_ai.response.finish_reasons": ("tool_call",),
    }.items() <= dict(first.attributes).items()
    assert [function.attributes[f"gen_ai.tool.call.{part}"] for part in ("arguments", "result")] == [
        '{"a":1}',
        "2",
    ]
    sent = json.loads(second.attributes["gen_ai.input.messages"])
    assert [message["parts"][0]["type"] for message in sent] == ["text", "tool_call", "tool_call_response"]
    assert "二" in second.attributes["gen_ai.output.messages"]


async def test_content_leaves_out_what_a_guardrail_has_yet_to_pass(watched):
    root = Agent("desk", model=ScriptedModel(["Call 13812345678."]), guardrails=[redact(on="output")])
    await watched(root, content=True).run("hi")
    assert "13812345678" not in "".join(span.to_json() for span in watched.spans())


async def test_a_failure_and_a_stop_are_errors_and_resuming_makes_new_spans(watched):
    runner = watched(Agent("desk", model=ScriptedModel([ModelError("key sk-1"), "Back."])))
    await runner.resume((await runner.run("hi")).run_id)
    spans = watched.spans()
    assert [span.status.status_code == StatusCode.ERROR for span in spans] == [True, True, False, False]
    assert spans[0].attributes["error.type"] == "ModelError" and "sk-1" not in spans[0].to_json()

    runner = watched(desk(), budget=Budget(model_calls=1))
    stopped = await runner.run("order")
    assert [span.attributes.get("error.type") for span in watched.spans()[4:]] == [None, "stopped", "stopped"]
    await runner.resume(stopped.run_id, budget=Budget())
    await runner.run("7", session=stopped.session)
    assert watched.spans()[-1].name == "invoke_agent desk"


async def test_a_case_is_one_trace(watched):
    case = await watched(tickets()).run({"title": "a"})
    await watched(tickets()).send(case.run_id, "resolved", {"note": "n"})
    await watched(tickets()).send(case.run_id, "confirmed")
    pairs = family(watched.spans())
    assert ("execute_tool survey", "move 1:OPEN") in pairs and pairs[-1] == ("invoke_workflow ticket", None)


def test_the_command_sends_spans_only_once_an_endpoint_is_set(tmp_path):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            received.extend(span.name for span in request.resource_spans[0].scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    app = "import atexit, sys\natexit.register(lambda: print('opentelemetry' in sys.modules))\n"
    (tmp_path / "app.py").write_text(app + "def root_agent(text: str): return text", encoding="utf-8")
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for endpoint in ("", f"http://127.0.0.1:{server.server_port}"):
            env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1"}
            out, err = python(
                "-m", "callboard", "run", "app.py", "-m", "x", cwd=tmp_path, env=env
            ).communicate()
            assert out.split() == ["x", str(bool(endpoint))], err
        server.shutdown()
    assert received == ["execute_tool root_agent"]
