"""Fitting a thread into a prompt: what is kept, what is summarised, and what is left out."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from callboard.agents.thread import MOST_OF_ONE_RESULT, Group, Thread
from callboard.base.values import digest, dumps
from callboard.core.state import RESERVED
from callboard.core.step import Scope
from callboard.memory.kinds import Memory, Relevant, Summary, Window
from callboard.memory.tokens import estimate, pages
from callboard.models import Model

T = TypeVar("T")
Summarise = Callable[[str, str, str, Any], Awaitable[str]]  # step name, instruction, text, model

_TRIMMED = RESERVED + "trimmed"
_SHARE_OF_WINDOW = 0.75  # the rest is for the reply, and for errors in the estimate
_SHARE_AFTER_TRIMMING = 0.6  # trimming well below the limit keeps the prefix stable for many turns
_MESSAGES_FOR_EACH_RELEVANT_TURN = 20  # so that what comes back, which no cache holds, is the small part
_INSTRUCTION = (
    "Update the summary of a conversation with the new messages. Keep every requirement, decision, name, "
    "number and open question. Write at most {words} words, in the conversation's language, and nothing else."
)


@dataclass
class Trimmed:
    """What has left the prompt for good. A session keeps it, so that no turn has to read that part again."""

    settings: str
    cut: int = 0  # groups up to this place are out
    horizon: int = 0  # entries up to this place need not be read
    summary: str = ""
    opening: str = ""  # the first message, since it so often holds the requirements


class Policy:
    """An agent's short-term memories, taken together."""

    def __init__(self, memories: Sequence[Memory]) -> None:
        def one(kind: type[T]) -> T | None:
            return next((memory for memory in memories if isinstance(memory, kind)), None)

        self.window, self.summary, self.relevant = one(Window), one(Summary), one(Relevant)
        self.is_default = not (self.window or self.summary or self.relevant)
        self._settings = digest(repr((self.window, self.summary, self.relevant)), length=8)
        if self.relevant and not (self.window or self.summary):
            self.window = Window(self.relevant.turns * _MESSAGES_FOR_EACH_RELEVANT_TURN)

    def trimmed(self, text: str | None) -> Trimmed:
        """With other settings it starts afresh, so that a wider window brings old messages back."""
        stored = Trimmed(**json.loads(text)) if text else None
        return stored if stored and stored.settings == self._settings else Trimmed(self._settings)

    def horizon(self, state: Mapping[str, str]) -> int:
        return max(
            0, self.trimmed(state.get(_TRIMMED)).horizon - (self.relevant.within if self.relevant else 0)
        )

    def limit(self, model: Model) -> int | None:
        """The most tokens that a whole prompt may have."""
        window = model.context_window
        limits = [int((window or 0) * _SHARE_OF_WINDOW), self.summary.tokens if self.summary else 0]
        return min(filter(None, limits), default=None)

    def clip(self, model: Model) -> int:
        return min(MOST_OF_ONE_RESULT, (self.limit(model) or 4 * MOST_OF_ONE_RESULT) // 4)


class History:
    def __init__(self, policy: Policy, scope: Scope, thread: Thread) -> None:
        self._policy = policy
        self._scope = scope
        self._thread = thread
        execution = scope.execution
        notes = [entries[0] for name, entries in scope.unvisited.items() if name.startswith("trimmed:")]
        stored = dumps(notes[-1].data["output"]) if notes else None
        if not notes and thread.shared and execution.is_latest and _TRIMMED in execution.state:
            # Noted with the run, which may wait while later ones trim the session further.
            stored = dumps(scope.note("trimmed:before", lambda: json.loads(execution.state[_TRIMMED])))
        self._trimmed = policy.trimmed(stored)
        self.recalled = ""  # the dropped turns that bear on the current one, as of the last choice

    @property
    def notes(self) -> str:
        """What stands in the system message for the part that was cut."""
        parts = {
            "The conversation began with": self._trimmed.opening,
            "Summary of what followed": self._trimmed.summary,
        }
        return "\n\n".join(f"{title}:\n{text}" for title, text in parts.items() if text)

    async def choose(
        self, groups: list[Group], limit: int | None, fixed: int, summarise: Summarise | None
    ) -> list[int]:
        """The indexes of the groups to send. `fixed` is the size of the rest of the prompt, in tokens."""
        current = max((index for index, group in enumerate(groups) if group.opens_turn), default=0)
        # The task, and the latest thing to have happened, are never dropped.
        essential = {current, len(groups) - 1} | (set() if self._thread.shared else {0})
        live = [i for i, group in enumerate(groups) if group.place > self._trimmed.cut and i not in essential]
        out = self._beyond_window(groups, live, current)
        fixed += sum(groups[index].tokens for index in essential)
        if limit is not None:
            size = fixed + estimate(self.notes) + sum(groups[index].tokens for index in live[out:])
            if size > limit:
                reserved = limit // 3 if self._policy.summary else estimate(self.notes)
                out = self._down_to(
                    groups, live, out, current, (limit - fixed - reserved) * _SHARE_AFTER_TRIMMING
                )
        if out and summarise:  # otherwise they are only left out of this one prompt
            await self._cut(groups, live[:out], essential, limit, summarise)
        kept = essential.union(live[out:])
        room = (
            None
            if limit is None
            else limit - fixed - estimate(self.notes) - sum(groups[i].tokens for i in live[out:])
        )
        self.recalled = self._relevant(groups, current, kept, room)
        return sorted(kept)

    def _beyond_window(self, groups: list[Group], live: list[int], current: int) -> int:
        """How many of the live groups fall outside the window. It always opens where a turn does."""
        policy = self._policy
        earlier = [index for index in live if index < current]
        if policy.window is None:
            return 0
        count = sum(len(groups[index].messages) for index in {*live, current, len(groups) - 1})
        if count <= policy.window.messages:
            return 0
        # Half goes at once, since each cut costs the provider's cache, and perhaps a summary.
        previous = max((index for index in earlier if groups[index].opens_turn), default=None)
        for out, index in enumerate(earlier):
            target = policy.window.messages // (1 if index == previous and not policy.summary else 2)
            if count <= target and groups[index].opens_turn:
                return out
            count -= len(groups[index].messages)
        return len(earlier)

    def _down_to(self, groups: list[Group], live: list[int], out: int, current: int, room: float) -> int:
        size = sum(groups[index].tokens for index in live[out:])
        while out < len(live) and (size > room or (live[out] < current and not groups[live[out]].opens_turn)):
            size -= groups[live[out]].tokens
            out += 1
        return out

    async def _cut(
        self,
        groups: list[Group],
        dropped: list[int],
        essential: set[int],
        limit: int | None,
        summarise: Summarise,
    ) -> None:
        trimmed, summary = self._trimmed, self._policy.summary
        cut = groups[dropped[-1]].place
        if summary is not None and limit is not None:
            if self._thread.shared and not trimmed.cut:
                trimmed.opening = pages(groups[0].messages[0].text, limit // 8)[0]
            # A task that stays in the prompt is summarised too, or the next turn would know nothing of it.
            told = sorted({*dropped, *(i for i in essential if trimmed.cut < groups[i].place < cut)})
            text = "\n".join(line for index in told for line in _transcript(groups[index]))
            for number, page in enumerate(pages(text, limit * 2 // 3), 1):
                request = f"Summary so far:\n{trimmed.summary or '(none)'}\n\nNew messages:\n{page}"
                instruction = _INSTRUCTION.format(words=limit // 10)
                written = await summarise(f"summary:{cut}:{number}", instruction, request, summary.model)
                trimmed.summary = pages(written.strip(), limit // 5)[0]
        trimmed.cut = cut
        # A call that ends late moves down to its result, so its own entry has to stay within reach.
        trimmed.horizon = min(
            [cut, *(g.began - 1 for g in groups if g.is_pending or (g.place > cut and g.messages[0].calls))]
        )
        self._scope.note(f"trimmed:{cut}", lambda: asdict(trimmed))

    def save(self) -> None:
        """Pass the cut on to the session's later runs, now that a model has accepted it."""
        execution = self._scope.execution
        if self._trimmed.cut and self._thread.shared and execution.is_latest:
            text = dumps(asdict(self._trimmed))
            if text != execution.state.get(_TRIMMED):
                execution.write_state({_TRIMMED: text})

    def _relevant(self, groups: list[Group], current: int, kept: set[int], room: int | None) -> str:
        if self._policy.relevant is None:
            return ""
        turns: list[list[int]] = []
        for index in range(current):
            if groups[index].opens_turn:
                turns.append([])
            if turns and index not in kept:
                turns[-1].append(index)
        texts = [
            " ".join(message.text for index in turn for message in groups[index].messages) for turn in turns
        ]
        chosen = []
        for best in self._policy.relevant._choose(groups[current].messages[0].text, texts):
            size = sum(groups[index].tokens for index in turns[best])
            if room is None or size <= room:
                chosen += turns[best]
                room = room and room - size
        lines = [line for index in sorted(chosen) for line in _transcript(groups[index])]
        return "\n".join(["From earlier in this conversation:", *lines]) if lines else ""


def _transcript(group: Group) -> list[str]:
    first, *results = group.messages
    lines = [f"{first.role}: {first.text}"] if first.text else []
    pairs = zip(first.calls, results, strict=True)
    return lines + [f"{call.name}({dumps(call.arguments)}) gave: {result.text}" for call, result in pairs]
