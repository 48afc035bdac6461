"""OpenTelemetry spans, named by its conventions for generative AI.

A span is made when its step's outcome is committed, which happens once, so a replay makes none. Ids come from
the run and the path, so a run is one trace however many processes and days it takes.
"""

import dataclasses
import importlib
import logging
import os
import threading
from typing import Any
from urllib.parse import urlsplit

from callboard.agents.model_call import prompt_of
from callboard.agents.thread import load_message
from callboard.base.errors import CallboardError
from callboard.base.options import require
from callboard.base.values import as_text, digest, dumps, readable
from callboard.core.execution import Execution
from callboard.journal.entries import STEP_TYPES, Data, Entry, node_name
from callboard.models import Message
from callboard.models.connections import is_loopback

require("otel", "opentelemetry.sdk")

from opentelemetry import trace  # noqa: E402
from opentelemetry.context import Context  # noqa: E402
from opentelemetry.sdk.resources import Resource  # noqa: E402
from opentelemetry.sdk.trace import TracerProvider, sampling  # noqa: E402
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter  # noqa: E402
from opentelemetry.sdk.trace.id_generator import IdGenerator  # noqa: E402

__all__ = ["Telemetry"]

log = logging.getLogger("callboard.telemetry")
_CONTENT_SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_OPERATIONS = {"model": "chat", "agent": "invoke_agent", "tool": "execute_tool", "transfer": "execute_tool"}
_PROVIDERS = {"openai-chat": "openai", "google": "gcp.gemini"}


class Telemetry:
    """Give it as `Runner(telemetry=)`.

    Args:
        exporter: Where spans go. The default is OTLP over HTTP, as the OTEL_EXPORTER_OTLP_* variables say.
        content: Also send prompts, replies, arguments, results and error messages.
    """

    def __init__(self, exporter: SpanExporter | None = None, *, content: bool = False) -> None:
        if exporter is None:
            require("otel", "opentelemetry.exporter.otlp.proto.http")
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

            exporter = OTLPSpanExporter(session=_session_without_proxy())
        if not isinstance(exporter, SpanExporter):
            raise CallboardError(f"Telemetry takes an OpenTelemetry SpanExporter, not {exporter!r}.")
        self._content = content
        self._ids = _GivenIds()
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "callboard"}))
        self._provider = TracerProvider(sampling.ALWAYS_ON, resource, id_generator=self._ids)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=32_768))
        self._tracer = self._provider.get_tracer("callboard")

    def flush(self) -> None:
        """Send what is queued. That also happens every few seconds, and when the process exits."""
        self._provider.force_flush()

    def _observe(self, execution: Execution) -> None:
        spans = execution.memo.setdefault("spans", _Spans(self, execution))  # a kept run goes on with its own
        execution.on_replay.append(spans.recall)
        execution.on_commit.append(spans.report)


def _session_without_proxy() -> Any:
    """For a collector on this machine, which is the default. The exporter would send that to a proxy too."""
    names = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    address = urlsplit(next(filter(None, map(os.environ.get, names)), "http://localhost"))
    if not is_loopback(address.hostname or ""):
        return None
    require("otel", "requests")
    session = importlib.import_module("requests").Session()
    session.trust_env = False
    return session


def telemetry_for_commands() -> Telemetry:
    switch = os.environ.get(_CONTENT_SWITCH, "").lower()
    return Telemetry(content=switch in ("true", "span_only", "span_and_event"))


class _GivenIds(IdGenerator, threading.local):
    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class _Spans:
    """Of one stretch of one run."""

    def __init__(self, telemetry: Telemetry, execution: Execution) -> None:
        self._telemetry = telemetry
        self._execution = execution
        self._run = execution.run
        self._open: dict[str, Entry] = {}  # by path, the entry with which each unfinished step began
        self._scopes: dict[str, dict[int, Entry]] = {}  # only for content: what prompts are built from
        self._root: Entry | None = None

    def recall(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._follow(entry)

    def report(self, entry: Entry) -> None:
        try:
            if entry.kind == "ended":
                self._end_run(entry)
            elif (began := self._follow(entry)) and entry.path != self._run.root:
                self._send(began, entry, entry.data)
        except Exception:  # a fault in watching a run must not fail it
            log.exception("No span was made for %s of %s", entry.path, entry.run_id)

    def _follow(self, entry: Entry) -> Entry | None:
        """If this entry ends a step, the one that began it."""
        if not entry.name:
            return None
        if self._telemetry._content:
            self._scopes.setdefault(entry.scope, {})[entry.seq] = entry
        if entry.path == self._run.root:
            self._root = entry
        if entry.kind in ("finished", "failed", "cancelled"):
            self._scopes.pop(entry.path, None)
            return self._open.pop(entry.path, entry)
        if entry.kind == "started" or (entry.kind == "request" and entry.path not in self._open):
            self._open[entry.path] = entry
        return None

    def _end_run(self, ended: Entry) -> None:
        """A run that stops or is cancelled leaves steps without an outcome, and they end with it."""
        run, status = self._run, ended.data["status"]
        problem: Data = (
            {} if status == "done" else {"error": {"class": status, "text": ended.data["reason"] or ""}}
        )
        for began in reversed(self._open.values()):
            if began.path != run.root:
                self._send(began, ended, problem)
        known: Data = self._root.data if self._root else {"type": "workflow"}
        began = Entry(run.id, 0, "", run.root, "started", run.created_at, {"type": known["type"]})
        self._send(began, ended, problem | known)

    def _span_id(self, path: str, seq: int) -> int:
        return int(digest(self._run.id, path, seq, self._run.resumed_at), 16)

    def _send(self, began: Entry, ended: Entry, outcome: Data) -> None:
        run, ids, kind = self._run, self._telemetry._ids, began.data["type"]
        ids.trace_id = int(digest(run.id, length=32), 16)
        ids.span_id = self._span_id(began.path, began.seq)
        context = Context()
        if began.path != run.root:
            scope = began.scope or run.root
            opened = self._open.get(scope) if scope != run.root else None
            parent = trace.SpanContext(ids.trace_id, self._span_id(scope, opened.seq if opened else 0), False)
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        name, attributes = _describe(began, outcome)
        attributes |= {
            "gen_ai.conversation.id": run.session,
            "callboard.run.id": run.id,
            "callboard.path": began.path,
        }
        if run.parent is not None:
            attributes["callboard.run.parent"] = run.parent
        if self._telemetry._content:
            attributes |= self._content(began, outcome)
        span_kind = trace.SpanKind.CLIENT if kind == "model" else trace.SpanKind.INTERNAL
        span = self._telemetry._tracer.start_span(
            name, context, span_kind, attributes, start_time=int(began.at * 1e9)
        )
        if error := outcome.get("error"):
            span.set_attribute("error.type", error["class"].rpartition(":")[2])
            span.set_status(trace.StatusCode.ERROR, error["text"] if self._telemetry._content else None)
        span.end(int(ended.at * 1e9))

    def _content(self, began: Entry, outcome: Data) -> dict[str, str]:
        kind, found = began.data["type"], {}
        has_output = "output" in outcome and not outcome.get("withheld")  # a guardrail may yet redact it
        if kind == "tool" and "input" in began.data:
            found["gen_ai.tool.call.arguments"] = dumps(began.data["input"])
        if kind == "tool" and has_output:
            found["gen_ai.tool.call.result"] = as_text(readable(outcome["output"]))
        if kind == "model" and began.kind == "started":
            prompt = prompt_of(began, list(self._scopes[began.scope].values()), self._execution.conversation)
            found["gen_ai.system_instructions"] = dumps([{"type": "text", "content": prompt.system}])
            found["gen_ai.input.messages"] = dumps([_message(message) for message in prompt.messages])
            if prompt.tools:
                specs = [{"type": "function", **dataclasses.asdict(spec)} for spec in prompt.tools]
                found["gen_ai.tool.definitions"] = dumps(specs)
        if kind == "model" and has_output:
            reply = _message(load_message(outcome["output"])) | {"finish_reason": _finish_reason(outcome)}
            found["gen_ai.output.messages"] = dumps([reply])
        return found


def _describe(began: Entry, outcome: Data) -> tuple[str, dict[str, Any]]:
    kind, name = began.data["type"], node_name(began.name)
    if kind != "model" and not STEP_TYPES[kind].in_chat:  # the conventions have no name for it
        return f"{kind} {name}" if name != kind else kind, {}
    operation = _OPERATIONS.get(kind, "invoke_workflow")
    attributes: dict[str, Any] = {"gen_ai.operation.name": operation}
    if kind != "model":
        attributes[f"gen_ai.{operation.partition('_')[2]}.name"] = name
        return f"{operation} {name}", attributes
    spec, usage = began.data.get("model", ""), outcome.get("usage")
    provider, _, model = spec.partition(":") if ":" in spec else ("custom", "", spec)
    attributes |= {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model,
        "gen_ai.response.model": outcome.get("model"),
        "gen_ai.agent.name": began.data.get("agent"),
    }
    if usage is not None:
        attributes |= {
            "gen_ai.response.finish_reasons": [_finish_reason(outcome)] if "output" in outcome else None,
            "gen_ai.usage.input_tokens": usage.get("input_tokens", 0),
            "gen_ai.usage.output_tokens": usage.get("output_tokens", 0),
            "gen_ai.usage.cache_read.input_tokens": usage.get("cached_tokens"),
            "gen_ai.usage.cache_creation.input_tokens": outcome.get("cache_written"),
            "gen_ai.usage.reasoning.output_tokens": usage.get("reasoning_tokens"),
            "callboard.cost": usage.get("cost"),
        }
    return f"chat {model}".strip(), {key: value for key, value in attributes.items() if value is not None}


def _finish_reason(outcome: Data) -> str:
    return "length" if outcome.get("truncated") else "tool_call" if outcome["output"].get("calls") else "stop"


def _message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        return {"role": "tool", "parts": [{"type": "tool_call_response", "response": message.text}]}
    texts = {"reasoning": message.reasoning, "text": message.text}
    parts: list[dict[str, Any]] = [{"type": kind, "content": text} for kind, text in texts.items() if text]
    parts += [{"type": "tool_call", "name": c.name, "arguments": c.arguments} for c in message.calls]
    return {"role": message.role, "parts": parts}
