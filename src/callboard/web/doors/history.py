"""Finding the durable session of a client that sends its whole history each time, and no id.

A message is stored under a key made from the history that ends in it, and from how often that was sent.
So the next request finds the run of the message before its last. If that conversation has gone on since,
the client has edited or regenerated, and gets a branch. All the chats of one user share their effects.
"""

import hashlib
from dataclasses import dataclass, field

from callboard.agents.agent import Agent
from callboard.base.values import digest
from callboard.forking.fork import branch_before, fork
from callboard.intake import Message
from callboard.journal.records import Run, trunk_of
from callboard.stores.paging import each_run
from callboard.web.access import Caller
from callboard.web.doors.turns import (
    File,
    Line,
    Turn,
    caught_up,
    lines_of,
    news_of,
    questions_of,
    run_with_key,
    squashed,
)
from callboard.web.service import Service

_MOST_CANDIDATES = 20
_RESENT_SECONDS = 3600.0


@dataclass(frozen=True)
class Said:
    is_users: bool
    text: str
    files: list[File] = field(default_factory=list)


@dataclass(frozen=True)
class _Place:
    """A message of the user in a stored run, with what followed it."""

    run: Run
    spoken: Line
    replies: list[Line]
    next_line: Line | None  # their next answer in that run
    next_run: Run | None

    @property
    def is_last(self) -> bool:
        return self.next_line is None and self.next_run is None


def trunk_for(caller: Caller, user: str) -> str:
    return f"chat_{digest(caller.name, user, length=24)}"


class History:
    def __init__(self, service: Service, caller: Caller, user: str, messages: list[Said]) -> None:
        """The last of the messages is the user's."""
        self._service, self._user, self._messages = service, user, messages
        self._trunk = chain = trunk_for(caller, user)
        self._chains, self._texts, self._shown, shown = [], [], "", ""
        for said in messages:
            files = [name for name, _ in said.files]
            chain = digest(chain, said.is_users, squashed(said.text), files, _sums(said.files), length=32)
            if said.is_users:
                self._chains.append(chain)
                self._texts.append(squashed(said.text))
                self._shown, shown = shown, ""
            else:
                shown += squashed(said.text)

    async def send(self, is_retry: bool) -> tuple[Turn, list[Line]]:
        """The turn, and what has been said since the last one that the client does not have."""
        service, chain = self._service, self._chains[-1]
        (count, earlier), places = await self._sent(chain, 1), await self._places()
        if await run_with_key(service, self._user, key := f"{chain}.{count}"):  # a twin has just come in
            return await self.send(is_retry=True)
        is_open = bool(places) and places[0].is_last
        if earlier and not is_open and (again := await self._again(earlier[0], places, is_retry)):
            return again, []
        if not places:
            return await self._deliver(f"{self._trunk}~{digest(key)}", key, self._with_unknown()), []
        place, host = next((place for place in places if place.is_last), places[0]), service.host
        if place.next_line is not None:
            path = place.next_line.entry.path
            run = await fork(host.services, host.root, place.run, path, {}, key=key, is_branch=True)
            await host.advance(run)
            session = run.session
            if not await self._question(session):  # things have changed, so the user is told what is so now
                return Turn(service, run, run.facts["forked_at"]), []
        elif place.next_run is not None:
            session = await branch_before(host.services, host.root, place.run, place.next_run, key)
        else:
            session = place.run.session
        news = await news_of(service, session) if place.is_last else []
        turn = await self._deliver(session, key, self._messages[-1].text)
        return turn, [line for line in news if squashed(line.text) not in self._shown]

    async def _deliver(self, session: str, key: str, text: str) -> Turn:
        files, question = self._messages[-1].files, await self._question(session)
        message = Message(text, session, self._user, key, files, question, may_answer=question is not None)
        return await Turn.send(self._service, message)

    async def _question(self, session: str) -> str | None:
        """The open one with which the assistant's message ends. The longer title is the one that it has."""
        shown = [
            q for q in await questions_of(self._service, session) if self._shown.endswith(squashed(q.title))
        ]
        return max(shown, key=lambda question: len(question.title)).id if shown else None

    async def _sent(self, chain: str, most: int) -> tuple[int, list[Run]]:
        """How often a history has been taken, and its latest runs, newest first."""

        async def nth(number: int) -> Run | None:
            return await run_with_key(self._service, self._user, f"{chain}.{number}")

        low, high = -1, 0
        while await nth(high):
            low, high = high, 2 * high + 1
        while high - low > 1:
            low, high = (middle, high) if await nth(middle := (low + high) // 2) else (low, middle)
        return high, [run for number in range(low, max(low - most, -1), -1) if (run := await nth(number))]

    async def _places(self) -> list[_Place]:
        """Where the message before the last may be, likeliest first."""
        service, texts = self._service, self._texts[:-1]
        runs = (await self._sent(self._chains[-2], _MOST_CANDIDATES))[1] if texts else []
        if places := [place for run in runs if (place := await self._place(run, texts))]:
            return [place for place in places if self._has_replies(place)] or places
        if not self._shown:
            return []
        # The client may have dropped its oldest messages.
        for run in await service.store.runs(app=service.runner.app, user=self._user, limit=_MOST_CANDIDATES):
            is_own = run.parent is None and ("forked_at" in run.facts or not run.forked_from)
            if is_own and trunk_of(run.session) == self._trunk and (place := await self._place(run, texts)):
                is_said = bool(texts) and texts[-1] in squashed(place.spoken.text)
                is_replied = self._has_replies(place)
                is_asked = is_replied and place.is_last and await self._question(run.session)
                places += [place] * bool(is_asked or (is_said and (is_replied or not place.replies)))
        return places

    def _has_replies(self, place: _Place) -> bool:
        return any(squashed(line.text) in self._shown for line in place.replies)

    async def _place(self, run: Run, texts: list[str]) -> _Place | None:
        """Of the last of these messages. A run that asks questions has several, and the texts tell which."""
        lines = await lines_of(self._service, run := await caught_up(self._service, run))
        spoken = [number for number, line in enumerate(lines) if line.is_users]
        own = [squashed(lines[number].text) for number in spoken]
        if not spoken:
            return None

        def likeness(index: int) -> tuple[int, int]:
            pairs = zip(own[index::-1], reversed(texts), strict=False)
            return sum(2 * (one == other) or other in one for one, other in pairs), index

        index = max(range(len(own)), key=likeness)
        begins, ends = spoken[index], [*spoken, len(lines)][index + 1]
        answers = (line for line in lines[ends:] if line.is_users and line.entry.kind == "answer")
        next_run = None
        async for other in each_run(self._service.store, run.app, session=run.session):
            if other.id == run.id:
                break
            if other.parent is None and (index == 0 or other.created_at > lines[begins].entry.at):
                next_run = other
        return _Place(run, lines[begins], lines[begins + 1 : ends], next(answers, None), next_run)

    async def _again(self, run: Run, places: list[_Place], is_retry: bool) -> Turn | None:
        """The turn that an equal request had, unless this one is to be answered afresh."""
        service = self._service
        place = await self._place(run, self._texts)
        if place is None or (places and run.updated_at < places[0].run.created_at):
            return None
        is_answer, is_recent = (
            place.spoken.entry.kind != "input",
            service.now() < run.updated_at + _RESENT_SECONDS,
        )
        is_final = ("guarded" in run.facts and (is_answer or is_recent)) or (is_retry and is_recent)
        if service.status(run) in ("running", "waiting") or (run.status == "done" and is_final):
            service.host.start(run)
            return Turn(service, run, place.spoken.entry.seq - 1)
        return None

    def _with_unknown(self) -> str:
        """Messages that we never had are the user's word, so they pass the guardrails as part of theirs."""
        *before, last = self._messages
        root = self._service.root
        if not (len(self._texts) > 1 and isinstance(root, Agent) and root.input_schema is None):
            return last.text
        quoted = "\n".join(f"{'User' if said.is_users else 'Assistant'}: {said.text}" for said in before)
        return f"(The chat so far, as the user's client gives it:\n{quoted})\n\n{last.text}"


def _sums(files: list[File]) -> list[str]:
    return [hashlib.sha256(content).hexdigest() for _, content in files]
