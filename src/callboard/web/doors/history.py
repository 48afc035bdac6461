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
from callboard.policies.conversation import consent
from callboard.policies.effects.relatives import GAVE_WAY
from callboard.stores.paging import each_run
from callboard.web.access import Caller
from callboard.web.doors import turns
from callboard.web.doors.turns import File, Line, Turn, lines_of, run_with_key, squashed
from callboard.web.service import Service

_MOST_CANDIDATES = 20
_RESENT_SECONDS = 3600.0
_AT_ONCE_SECONDS = 60.0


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
            names = [name for name, _ in said.files]
            sums = [hashlib.sha256(content).hexdigest() for _, content in said.files]
            chain = digest(chain, said.is_users, squashed(said.text), names, sums, length=32)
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
        if path := place.next_line.entry.path if place.next_line else await self._given_way(place):
            run = await fork(host.services, host.root, place.run, path, {}, key=key, is_branch=True)
            await host.advance(run)
            session = run.session
            if not await self._question(session):  # things have changed, so the user is told what is so now
                return Turn(service, run, run.facts["forked_at"]), []
        elif place.next_run is not None:
            session = await branch_before(host.services, host.root, place.run, place.next_run, key)
        else:
            session = place.run.session
        news = await turns.news_of(service, session) if place.is_last else []
        news += await self._news_of_originals(session, place.spoken.entry.at)
        turn = await self._deliver(session, key, self._messages[-1].text)
        return turn, [line for line in news if squashed(line.text) not in self._shown]

    async def _deliver(self, session: str, key: str, text: str) -> Turn:
        files, question = self._messages[-1].files, await self._question(session)
        message = Message(text, session, self._user, key, files, question, may_answer=question is not None)
        return await Turn.send(self._service, message)

    async def _question(self, session: str) -> str | None:
        return await turns.question_in(self._service, session, self._shown)

    async def _given_way(self, place: _Place) -> str | None:
        """The step whose question the user now answers, though another chat has since taken it over."""
        service, run = self._service, place.run
        if service.status(run) != "cancelled" or not place.is_last:
            return None
        if run.status != "cancelled":
            await service.host.advance(run)
        if not ((await service.host.own(run.id)).reason or "").endswith(GAVE_WAY):
            return None
        asked = [entry for entry in await service.store.entries(run.id) if entry.kind == "request"][-1:]
        return next((one.path for one in asked if self._shown.endswith(squashed(one.data["title"]))), None)

    async def _news_of_originals(self, session: str, since: float) -> list[Line]:
        """A branch has only a copy of a run that was waiting. Its outcome comes in the original."""
        service, lines = self._service, []
        runs = await service.runs(_MOST_CANDIDATES, session=session)
        for run in reversed(runs):
            original: Run | None = run
            while original and original.forked_from and "forked_at" not in original.facts:
                original = await service.store.run(original.forked_from[-1])
            if original and original is not run and original.updated_at >= since:
                lines += await lines_of(service, original)
        known = "".join(squashed(said.text) for said in self._messages if not said.is_users)
        return [x for x in lines if x.is_late and x.entry.at >= since and squashed(x.text) not in known]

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
        for run in await service.runs(_MOST_CANDIDATES, user=self._user):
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
        lines = await lines_of(self._service, run := await turns.caught_up(self._service, run))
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
        spoken, age = place.spoken.entry, service.now() - run.updated_at
        is_answer, is_recent = spoken.kind != "input", age < _RESENT_SECONDS
        if place.next_line and not is_answer:  # its question is closed, so a yes to it would do nothing
            return None
        asked = await service.store.request(spoken.data["id"]) if spoken.kind == "answer" else None
        is_weighty = "guarded" in run.facts or (asked is not None and asked[0].kind == consent.KIND)
        is_final = (is_weighty and (is_answer or is_recent)) or (is_retry and is_recent)
        if not (service.status(run) in ("running", "waiting") or (run.status == "done" and is_final)):
            return None
        service.host.start(run)
        turn = Turn(service, run, spoken.seq - 1)
        may_be_new_chat = len(self._texts) == 1 and not is_retry and age > _AT_ONCE_SECONDS
        turn.is_replayed = may_be_new_chat and run.status == "done" and isinstance(run.output, str)
        return turn

    def _with_unknown(self) -> str:
        """Messages that we never had are the user's word, so they pass the guardrails as part of theirs."""
        *before, last = self._messages
        root = self._service.root
        if not (len(self._texts) > 1 and isinstance(root, Agent) and root.input_schema is None):
            return last.text
        quoted = "\n".join(f"{'User' if said.is_users else 'Assistant'}: {said.text}" for said in before)
        return f"(The chat so far, as the user's client gives it:\n{quoted})\n\n{last.text}"
