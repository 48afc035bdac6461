"""A llama.cpp server in a child process, and requests to it.

A child, because llama.cpp takes over Ctrl-C, writes to stderr, and aborts on some broken files.
"""

import asyncio
import atexit
import json
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import asdict, dataclass

from callboard.base.values import dumps
from callboard.models.base import ModelError, require_for_model
from callboard.models.connections import response_to
from callboard.models.local.source import Source, locate
from callboard.models.messages import Json

_ENVIRONMENT = {
    # A tenth of the default, which starves the working thread on a busy machine. Much less, and threads
    # fall asleep within every token.
    "GOMP_SPINCOUNT": "30000",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
}


@dataclass(frozen=True, slots=True)
class Settings:
    context_window: int
    threads: int
    chat_template: str


class Engine:
    """One loaded model. It holds nothing that belongs to an event loop."""

    def __init__(self, source: Source, settings: Settings) -> None:
        require_for_model("local", "xllamacpp", "gguf", "huggingface_hub", "filelock")
        self.source = source
        self.key = secrets.token_urlsafe(32)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "callboard.models.local.server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=_ENVIRONMENT | dict(os.environ),
            # Ctrl-C is for the parent alone, which may want to go on.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._stand_in = ""
        self.port: Future[int] = Future()
        self.port.set_running_or_notify_cancel()  # so that one caller's cancellation spares the others
        order = asdict(source) | asdict(settings) | {"key": self.key}
        threading.Thread(target=self._await_start, args=(order,), daemon=True).start()

    def _await_start(self, order: Json) -> None:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(json.dumps(order, default=str).encode() + b"\n")
            with self.process.stdout as report:
                outcome = json.loads(report.readline())
        except (OSError, ValueError):
            outcome = {"error": self._crash()}
        if "port" in outcome:
            if outcome["repo"] != self.source.repo:
                self._stand_in, self.source = outcome["repo"], locate(outcome["repo"])
            self.port.set_result(outcome["port"])
        else:
            self.stop()
            self.port.set_exception(ModelError(outcome["error"]))

    def stop(self) -> None:
        assert self.process.stdin
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()

    async def stand_in(self) -> str:
        """The model that was loaded in place of the default, if any."""
        await asyncio.wrap_future(self.port)
        return self._stand_in

    async def post(self, route: str, body: Json) -> Json:
        answer: Json = json.loads(b"".join([part async for part in self._exchange(route, body)]))
        return answer

    async def stream(self, route: str, body: Json) -> AsyncGenerator[Json, None]:
        """Server-sent events, or one event with an `error`. Closing the stream stops the generation."""
        pending = b""
        async with aclosing(self._exchange(route, body)) as parts:
            async for part in parts:
                *lines, pending = (pending + part).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield json.loads(line.removeprefix(b"data: "))
        if pending:  # a refusal is plain JSON
            yield json.loads(pending)

    async def _exchange(self, route: str, body: Json) -> AsyncGenerator[bytes, None]:
        """With no timeout, since a long prompt on a slow machine is read in silence."""
        import httpx2  # while the server starts

        port = await asyncio.wrap_future(self.port)
        headers = {
            "authorization": f"Bearer {self.key}",
            "content-type": "application/json",
            "connection": "close",  # an idle connection would hold one of the server's few threads
        }
        url = f"http://127.0.0.1:{port}{route}"
        request = httpx2.Request("POST", url, headers=headers, content=dumps(body))
        try:
            async with response_to(request) as response, aclosing(response.aiter_bytes()) as parts:
                async for part in parts:
                    yield part
        except httpx2.RequestError as error:
            raise ModelError(self._crash()) from error

    def _crash(self) -> str:
        return (
            f"llama.cpp stopped while running {self.source.path}. The file may be damaged, or the machine "
            "may be short of memory: try a smaller model or context_window."
        )


_engines: dict[tuple[Source, Settings], Engine] = {}
_lock = threading.Lock()


def engine_for(source: Source, settings: Settings) -> Engine:
    """The process's one engine for this file, started anew if it failed or died."""
    with _lock:
        engine = _engines.get((source, settings))
        if engine is None or engine.process.poll() is not None:
            if engine:
                engine.stop()
            engine = _engines[source, settings] = Engine(source, settings)
        return engine


@atexit.register
def stop_engines() -> None:
    while _engines:
        _engines.popitem()[1].stop()
