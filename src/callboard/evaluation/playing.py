"""Playing the turns of one case to an app, in a session and on a clock of its own."""

import time
from typing import Any

from callboard.core.answers import first_fitting, readings
from callboard.core.errors import CallboardError
from callboard.core.records import Entry, Request
from callboard.core.results import Result, find_run
from callboard.core.store import Store
from callboard.core.values import as_text
from callboard.evaluation.app import Subject
from callboard.evaluation.cases import Case, Turn
from callboard.evaluation.observing import Observed, reached_in, tools_in
from callboard.evaluation.scoring import shown
from callboard.evaluation.stand_ins import NoModel, StandIns
from callboard.runner import Runner

_MOST_TIMERS = 1000  # in one turn


class Player:
    def __init__(self, subject: Subject, case: Case, store: Store, app: str, stand_ins: StandIns) -> None:
        self.run_ids: list[str] = []
        self.said: list[str] = []  # the conversation so far, for a judge
        self.unused_answers = list(case.answers)
        self._subject, self._case, self._store, self._stand_ins = subject, case, store, stand_ins
        self._ahead = 0.0  # of the real time
        self._entries: list[Entry] = []
        self._read: dict[str, int] = {}
        self._latest: Result | None = None
        self._runner = Runner(
            subject.root,
            store=store,
            app=app,
            model=subject.model or (NoModel() if stand_ins.replays else None),
            deps=subject.app.deps,
            budget=subject.app.budget,
            clock=self._now,
        )

    def _now(self) -> float:
        return time.time() + self._ahead

    async def play(self, index: int) -> Observed:
        """Raises `CallboardError` if the app is not ready for this turn."""
        turn, following = self._case.turns[index], self._case.turns[index + 1 : index + 2]
        if self._latest is not None and self._latest.output is not None:
            self.said.append(f"Assistant: {shown(self._latest.output, 2000)}")
        await getattr(self, f"_{turn.action}")(turn)
        user_replies = any(each.action == "input" for each in following)
        for _ in range(_MOST_TIMERS + len(self.unused_answers)):
            requests = [r for r in await self._open() if not (r.for_user and user_replies)]
            if requests and self.unused_answers:
                await self._give(requests[0], self.unused_answers.pop(0))
            elif (following and following[0].action == "wait") or not await self._wake_from_sleep():
                break
        start = len(self._entries)
        for run_id in self.run_ids:
            if new := await self._store.entries(run_id, after=self._read.get(run_id, 0)):
                self._read[run_id] = new[-1].seq
                self._entries += new
        return await self.observed(start)

    async def observed(self, start: int = 0) -> Observed:
        assert self._latest is not None
        entries, run = self._entries[start:], await find_run(self._store, self._latest.run_id)
        case_data = run.cases.get(run.root, {}).get("case")
        tools = tools_in(entries, self._stand_ins.names)
        return Observed(self._latest, tools, reached_in(entries, run.root), case_data)

    async def close(self) -> None:
        await self._runner._driver.close()  # the store is shared

    async def _input(self, turn: Turn) -> None:
        self.said.append(f"User: {shown(turn.input, 8000)}")
        is_reply = any(request.for_user for request in await self._open())
        input = turn.input
        if not is_reply:
            input = self._subject.fitted(input)
        elif not isinstance(input, list):
            input = as_text(input)
        self._note(await self._runner.run(input, session=self._stand_ins.session, user=self._case.user))

    async def _answer(self, turn: Turn) -> None:
        requests = sorted(await self._open(), key=lambda request: request.for_user)
        if turn.request is not None:
            requests = [each for each in requests if turn.request == each.path or turn.request in each.title]
        if not requests:
            raise CallboardError(f"No request is open for the answer {shown(turn.answer)}.")
        await self._give(requests[0], turn.answer, turn.by, turn.reason)

    async def _give(
        self, request: Request, value: Any, by: str | None = None, reason: str | None = None
    ) -> None:
        value = first_fitting([value, *readings(as_text(value), request)], request)
        self.said.append(f"A person, asked {shown(request.title)}: {shown(value, 2000)}")
        self._note(await self._runner.answer(request.id, value, by=by, reason=reason))

    async def _event(self, turn: Turn) -> None:
        assert turn.event is not None
        self.said.append(f"Event {turn.event}: {shown(turn.data, 2000)}")
        self._note(await self._runner.send(self.run_ids[-1], turn.event, turn.data, by=turn.by))

    async def _wait(self, turn: Turn) -> None:
        """Each timer fires at its own time. A recording has a turn for each time that one really did."""
        end = self._ahead + turn.wait
        if self._case.recording:
            self._ahead = end
        for _ in range(_MOST_TIMERS):
            timers = await self._timers()
            if not timers or timers[0][0] > time.time() + end:
                break
            await self._fire(*timers[0])
        self._ahead = max(self._ahead, end)

    async def _wake_from_sleep(self) -> bool:
        """A run that only sleeps is skipped ahead. Deadlines and a procedure's timers need a `wait` turn."""
        assert self._latest is not None
        run = await find_run(self._store, self._latest.run_id)
        if run.status != "waiting" or run.due_at is None or self._case.recording:
            return False
        if run.cases or await self._store.open_requests(run.id):
            return False
        await self._fire(run.due_at, run.id)
        return True

    async def _timers(self) -> list[tuple[float, str]]:
        runs = [await find_run(self._store, run_id) for run_id in self.run_ids]
        return sorted((r.due_at, r.id) for r in runs if r.status == "waiting" and r.due_at is not None)

    async def _fire(self, due_at: float, run_id: str) -> None:
        self._ahead = max(self._ahead, due_at - time.time() + 0.001)
        self._note(await self._runner.resume(run_id))

    async def _open(self) -> list[Request]:
        return await self._store.inbox(app=self._runner.app, session=self._stand_ins.session)

    def _note(self, result: Result) -> None:
        self._latest = result
        self._stand_ins.number_of(result.run_id)
        if result.run_id not in self.run_ids:
            self.run_ids.append(result.run_id)
