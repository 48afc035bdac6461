"""A run as server-sent events. It is the host's stream, as one caller may see it."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from starlette.responses import StreamingResponse

from callboard.base.errors import StoreError
from callboard.base.values import dumps
from callboard.events import Batch
from callboard.journal.entries import Entry
from callboard.journal.records import Run
from callboard.journal.views import RunEvent
from callboard.web.access import Caller
from callboard.web.problems import log
from callboard.web.service import Service
from callboard.web.transcript import Transcript

PING_SECONDS = 15.0


def event_stream(frames: AsyncIterator[str]) -> StreamingResponse:
    breaks = {0x85: r"\u0085", 0x2028: r"\u2028", 0x2029: r"\u2029"}  # some clients split lines on these too
    safe = (frame.translate(breaks) async for frame in frames)
    return StreamingResponse(safe, media_type="text/event-stream", headers={"x-accel-buffering": "no"})


class Stream:
    def __init__(self, service: Service, caller: Caller, run: Run, after: int, follow: bool) -> None:
        self._service, self._caller, self._run_id = service, caller, run.id
        self._after, self._follow = after, follow
        self._transcript = Transcript(service.store, run, caller.can("read"))
        self._unsent: dict[str, list[RunEvent]] = {}  # by the path of a model call, its pieces of text
        self._begun: set[str] = set()  # the calls whose first piece has been sent
        self._reported: tuple[Any, ...] = ()
        self._is_over = False

    async def frames(self) -> AsyncIterator[str]:
        last_sent = 0.0
        try:
            # From the start even on a reconnect, to learn who is speaking.
            with self._service.host.events(self._run_id) as events:
                async for batch in events:
                    if self._service.closing:
                        return
                    frames = await self._frames(batch)
                    if frames or time.monotonic() - last_sent > PING_SECONDS:
                        yield "".join(frames) or ": ping\n\n"
                        last_sent = time.monotonic()
                    if self._is_over:
                        return
        except StoreError as error:
            log.warning("The stream of %s ended early: %s", self._run_id, error)

    async def _frames(self, batch: Batch) -> list[str]:
        frames = []
        for happened in batch.events:
            if isinstance(happened, Entry):
                self._unsent.pop(happened.path, None)
                self._begun.discard(happened.path)
                events = await self._transcript.read([happened])
                frames += [_frame(event, event["seq"]) for event in events if event["seq"] > self._after]
            elif happened.kind == "text" and happened.path in self._transcript.writing:
                self._unsent.setdefault(happened.path, []).append(happened)
        if batch.run is not None:
            frames += await self._result(batch.run)
        return frames if self._is_over else frames + self._texts()

    async def _result(self, run: Run) -> list[str]:
        status = self._service.status(run)
        if status == "running" or (run.seq, status) == self._reported:
            return []
        self._reported = (run.seq, status)
        self._is_over = not (self._follow and status == "waiting")
        return [_frame({"kind": "result", "run": await self._service.view(run, self._caller)}, run.seq)]

    def _texts(self) -> list[str]:
        frames, unsent, self._unsent = [], self._unsent, {}
        for path, pieces in unsent.items():
            event = {"kind": "text", "path": self._transcript.key(path), "agent": pieces[0].data["agent"]}
            text = "".join(piece.data["text"] for piece in pieces)
            frames.append(_frame(event | {"text": text, "reset": path not in self._begun}))
            self._begun.add(path)
        return frames


def _frame(event: Mapping[str, Any], seq: int | None = None) -> str:
    return ("" if seq is None else f"id: {seq}\n") + f"event: {event['kind']}\ndata: {dumps(event)}\n\n"
