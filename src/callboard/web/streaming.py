"""A run as server-sent events. They are read from the journal, so any process may be advancing it."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from callboard.core.errors import StoreError
from callboard.core.records import Run
from callboard.core.values import dumps
from callboard.web.access import Caller
from callboard.web.live import Draft, Watch
from callboard.web.service import Service, log
from callboard.web.transcript import Transcript

_SOONEST, _LATEST = 0.02, 0.5  # seconds between two looks at the store
_PING_SECONDS = 15.0
_PAGE = 2000


class Stream:
    def __init__(self, service: Service, caller: Caller, run: Run, after: int, follow: bool) -> None:
        self._service = service
        self._caller = caller
        self._run_id = run.id
        self._after = after
        self._follow = follow
        self._transcript = Transcript(service.store, run, caller.can("read"))
        self._read_to = 0  # from the start even on a reconnect, to learn who is speaking
        self._sent: dict[str, tuple[Draft, int]] = {}
        self._reported: tuple[Any, ...] = ()
        self._is_over = False

    async def frames(self) -> AsyncIterator[str]:
        with self._service.live.watch(self._run_id) as watch:
            try:
                async for text in self._frames(watch):
                    yield text
            except StoreError as error:
                log.warning("The stream of %s ended early: %s", self._run_id, error)

    async def _frames(self, watch: Watch) -> AsyncIterator[str]:
        pause, is_time, last_sent = _SOONEST, True, 0.0
        while not self._service.closing:
            frames = []
            if is_time:
                read_to = self._read_to
                frames = await self._from_store()
                pause = _SOONEST if self._read_to > read_to else min(2 * pause, _LATEST)
            frames += self._from_drafts()
            if frames or time.monotonic() - last_sent > _PING_SECONDS:
                yield "".join(frames) or ": ping\n\n"
                last_sent = time.monotonic()
            if self._is_over:
                return
            is_time = await watch.wait(pause)

    async def _from_store(self) -> list[str]:
        store, frames = self._service.store, []
        run = await store.run(self._run_id)
        if run is None:  # it was deleted
            self._is_over = True
            return []
        while self._read_to < run.seq and (
            entries := await store.entries(run.id, after=self._read_to, limit=_PAGE)
        ):
            self._read_to = entries[-1].seq
            events = await self._transcript.read(entries)
            frames += [_frame(event, event["seq"]) for event in events if event["seq"] > self._after]
        status = self._service.status(run)
        if status != "running" and self._read_to <= run.seq and (run.seq, status) != self._reported:
            self._reported = (run.seq, status)
            view = await self._service.view(run, self._caller)
            frames.append(_frame({"kind": "result", "run": view}, run.seq))
            self._is_over = not (self._follow and status == "waiting")
        return frames

    def _from_drafts(self) -> list[str]:
        frames = []
        for path, draft in self._service.live.drafts(self._run_id).items():
            known, count = self._sent.get(path, (None, 0))
            pieces = draft.pieces[(start := count if known is draft else 0) :]
            if pieces and path in self._transcript.writing and not self._is_over:
                self._sent[path] = (draft, start + len(pieces))
                event = {"kind": "text", "path": self._transcript.key(path), "agent": draft.agent}
                frames.append(_frame(event | {"text": "".join(pieces), "reset": start == 0}))
        return frames


def _frame(event: Mapping[str, Any], seq: int | None = None) -> str:
    # Some clients split lines on these three too.
    data = dumps(event).translate({0x85: r"\u0085", 0x2028: r"\u2028", 0x2029: r"\u2029"})
    return ("" if seq is None else f"id: {seq}\n") + f"event: {event['kind']}\ndata: {data}\n\n"
