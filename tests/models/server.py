"""A model server on loopback that gives scripted responses and remembers the requests.

    with ModelServer(chat("Hello"), chat(calls=[("add", {"a": 1})])) as server:
        model = server.model()

A response is a `Response`, or a function from the request's JSON body to one. The last one repeats.
"""

import json
import select
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from callboard.models import load_model
from callboard.models.hosted.model import HostedModel

STALL = object()  # as a chunk: send nothing more until the client hangs up
CUT = object()  # as a chunk: drop the connection


@dataclass
class Response:
    """`body` is JSON, text, or a tuple of chunks. A chunk that is a function is called, and may block."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Received:
    path: str
    headers: dict
    raw: bytes
    port: int

    @property
    def body(self):
        return json.loads(self.raw)


def sse(*events):
    def chunk(event):
        if isinstance(event, dict):
            event = json.dumps(event, ensure_ascii=False)
        return f"data: {event}\n\n" if isinstance(event, str) else event

    return Response(tuple(map(chunk, events)), headers={"content-type": "text/event-stream"})


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def error(status, message="Something went wrong", headers=None, **fields):
    return Response({"error": {"message": message, **fields}}, status, headers or {})


def chat(text="", calls=(), finish=None, usage=(10, 5), **fields):
    """A Chat Completions reply, streamed if the request asks. `calls` holds (name, arguments) pairs."""
    finish = finish or ("tool_calls" if calls else "stop")
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    tool_calls = [
        {
            "index": index,
            "id": f"call_{index}",
            "type": "function",
            "function": {"name": name, "arguments": args if isinstance(args, str) else json.dumps(args)},
        }
        for index, (name, args) in enumerate(calls)
    ]

    def respond(body):
        if not body.get("stream"):
            message = {"role": "assistant", "content": text or None, "tool_calls": tool_calls, **fields}
            return Response({"choices": [{"message": message, "finish_reason": finish}], "usage": counts})
        return sse(
            delta(role="assistant", **fields),
            *(delta(content=text[start : start + 4]) for start in range(0, len(text), 4)),
            *(delta(tool_calls=[call]) for call in tool_calls),
            delta(finish),
            {"choices": [], "usage": counts},
            "[DONE]",
        )

    return respond


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, *responses):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.sleep = None  # how its models wait between retries, if not in earnest
        self.stalled = threading.Event()
        self.hung_up = threading.Event()
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self.script(*responses)

    def script(self, *responses):
        self._responses = list(responses)

    def model(self, spec="openai-chat:test", **options):
        if self.sleep is None:
            return load_model(spec, base_url=self.url, **options)
        prefix, _, name = spec.partition(":")
        return HostedModel(prefix, name, {"base_url": self.url, **options}, sleep=self.sleep)

    @property
    def bodies(self):
        return [request.body for request in self.requests]

    def respond(self, request):
        with self._lock:
            self.requests.append(request)
            response = self._responses.pop(0) if len(self._responses) > 1 else self._responses[0]
        while callable(response):
            response = response(request.body)
        return response

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.server.hung_up.set()

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["content-length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.respond(Received(self.path, headers, raw, self.client_address[1]))
        body = response.body
        if not isinstance(body, tuple):
            body = (body if isinstance(body, str) else json.dumps(body),)
        self.send_response(response.status)
        for name, value in {"content-type": "application/json", **response.headers}.items():
            self.send_header(name, value)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in body:
            if chunk is STALL:
                self._stall()
            if chunk is STALL or chunk is CUT:
                self.close_connection = True
                return
            if callable(chunk):
                chunk()
            elif data := chunk.encode() if isinstance(chunk, str) else chunk:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _stall(self):
        self.server.stalled.set()
        while not self.server.closing.is_set():
            if select.select([self.connection], [], [], 0.02)[0]:
                self.server.hung_up.set()
                return

    def log_message(self, *_):
        pass
