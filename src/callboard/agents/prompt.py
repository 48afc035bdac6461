"""What an agent's model is sent: instructions, memories, tools and as much history as fits."""

import functools
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from callboard.agents.history import History
from callboard.agents.model_call import ModelCalls, PreparedCall, Said, messages_in
from callboard.agents.react import ReAct
from callboard.agents.team import Member
from callboard.agents.thread import REFUSED, Group, Thread
from callboard.base.errors import Interrupted, Stopped
from callboard.base.threads import call
from callboard.base.values import clip, dumps
from callboard.core.context import Context
from callboard.core.function import Function
from callboard.core.node import Node, perform
from callboard.core.state import PINNED
from callboard.core.step import Scope, Step
from callboard.journal.effects import is_under
from callboard.memory.kinds import SCRATCHPAD, Scratchpad, with_changes
from callboard.memory.tokens import estimate
from callboard.models import ContextLengthError, Prompt, RefusalError
from callboard.models.mending import whole
from callboard.models.messages import REMINDER
from callboard.policies.guardrails import screen_sent

if TYPE_CHECKING:
    from callboard.agents.agent import Agent

_SQUEEZES = 4
_REMINDER = f"{REMINDER}\nThe application added this, and the user does not see it.\n\n{{}}\n</context>"


class Prompter:
    """Asks the model on behalf of one invocation. To the agent's memories it is their `Exchange`."""

    def __init__(self, leader: "Agent", step: Step, scope: Scope, thread: Thread, input: str) -> None:
        self.input = input
        self.context: Context[Any] = Context(step)
        self._leader = leader
        self._is_root = step.is_root
        self._scope = scope
        self._thread = thread
        self._calls = ModelCalls(thread)
        self._history = History(leader._history, scope, thread)
        self._recalled: dict[str, list[str]] = {}
        self._pad: tuple[Any, str] = None, ""  # as last shown, and the shape of the prompt then
        self._instructions_read = 0
        self._unheard: list[tuple[str, str]] = []  # past the guardrails, each with its step's name

    async def ask(self, turn: str, member: Member, check: Callable[[], None], last: bool = False) -> Said:
        """One model turn. `check` may stop a new one, and `last` offers no tools."""
        squeezes = 0
        while True:
            step = self._scope.step(self._scope.unique(f"{turn}/model"), "model")

            async def prepare(step: Step = step, squeezes: int = squeezes) -> PreparedCall:
                check()
                return await self._prepare(turn, step, member, last, squeezes)

            try:
                outcome = await self._calls.make(step, prepare)
            except ContextLengthError:
                # A last answer has only one call. Otherwise the estimate was wrong, or the window unknown.
                if last or step.outcome is None or (squeezes := squeezes + 1) > _SQUEEZES:
                    if self._thread.shared and turn == "turn:1":
                        step.execution.set_void(True)  # or this one message would crowd out all the others
                    raise
            except RefusalError:
                if self._thread.shared and not (mark := step.aside(REFUSED, "value")).entries:
                    mark.write("note", shared=True, output=None)
                raise
            else:
                self._history.save()
                return outcome

    async def _prepare(
        self, turn: str, step: Step, member: Member, last: bool, squeezes: int
    ) -> PreparedCall:
        agent, policy = member.agent, self._leader._history
        model = agent._choose_model(self._scope.inherited.model)
        model = ReAct(model) if agent.protocol == "react" else model
        await self._hear_instructions()
        system = await self._system(step, member, last)
        facts, pad = await self._remembered(step, agent)
        asks = agent.mode == "task" and not last
        schema = None if asks or agent.output_schema is None else agent._output.own_schema
        result_limit = policy.clip(model) >> 2 * max(0, squeezes - 1)
        groups = self._thread.groups(result_limit)
        if groups[-1].messages[-1].role == "assistant":  # a stopped run goes on after its last answer
            self._thread.say(f"{turn}/continue", "user", "Continue.", synthetic=True, aside=True)
            groups = self._thread.groups(result_limit)
        tools = () if last else member.tools.specs
        fixed = estimate(system) + (0 if last else member.tools.tokens) + estimate(dumps(schema))
        fixed += max(estimate(_reminder(facts, shown)) for shown in (pad, self._pad[1]))
        chosen = await self._history.choose(
            groups, policy.limit(model), fixed, None if last else self._summarise
        )
        if squeezes:
            size = fixed + sum(groups[index].tokens for index in chosen)
            chosen = await self._history.choose(groups, size - 1, fixed, self._summarise)
        if not last and any(groups[index].is_clipped for index in chosen):
            tools += (member.tools.reader,)
        reminder = _reminder(facts, self._history.recalled, self._steady(pad, agent, groups, chosen))
        system = whole(_joined(system, self._history.notes))
        prompt = Prompt(system, messages_in(groups, chosen, reminder), tools, schema)

        def step_name(called: str) -> str:
            node = member.tools.find(called)
            return node.name if node else clip(re.sub(r"[^\w.-]", "_", called), 64) or "_"

        to_user = asks or (self._is_root and schema is None and (last or agent._reply is None))
        return PreparedCall(
            agent.name, model, prompt, chosen, result_limit, to_user, asks, step_name, reminder
        )

    async def _system(self, step: Step, member: Member, last: bool) -> str:
        """What seldom changes, since any change here costs the whole of the provider's prompt cache."""
        agent = member.agent
        instruction = agent._instruction
        if not isinstance(instruction, str):
            instruction = str(await instruction({}, ctx=Context(step)) or "")
        memo = step.execution.memo  # it does not outlast a wait, in which a person may settle a call
        if self._thread.shared and "news" not in memo:
            memo["news"] = await self._thread.later_news()
        return _joined(
            instruction or f"You are {agent.name}. {agent.description}".strip(),
            "" if last else member.guidance,
            # These say what was really done, so they stand where no user can write.
            _listed("Already done in this conversation", self._thread.delegated_effects()),
            _listed("What has since become of earlier calls", memo["news"] if self._thread.shared else []),
        )

    async def _remembered(self, step: Step, agent: "Agent") -> tuple[str, str]:
        """Pinned and recalled facts, and the scratchpad."""
        if agent.name not in self._recalled:
            self._recalled[agent.name] = [await memory._before(self) for memory in agent._memories]
        state = {} if step.inherited.is_helper else step.execution.state
        pad: dict[str, Any] = {}
        if any(isinstance(memory, Scratchpad) for memory in agent._memories):
            own = (entry.data["scratchpad"] for entry in self._thread.entries if "scratchpad" in entry.data)
            pad = json.loads(state.get(SCRATCHPAD, "{}")) if self._thread.shared else with_changes({}, own)
        pinned = _listed("Always keep in mind", json.loads(state.get(PINNED, "[]")))
        plan = pad.get("plan") and f"Your plan:\n{pad['plan']}"
        return _joined(pinned, *self._recalled[agent.name]), _joined(
            plan, _listed("Your notes", pad.get("notes", []))
        )

    def _steady(self, pad: str, agent: "Agent", groups: list[Group], chosen: list[int]) -> str:
        """In a turn the model sees its changes as its own calls, so the pad is renewed only at a cut."""
        shape = agent.name, sum(group.opens_turn for group in groups), len(groups) - len(chosen)
        if shape != self._pad[0]:
            self._pad = shape, pad
        return self._pad[1]

    async def _hear_instructions(self) -> None:
        """Take in what the user has added to the run, and a cancellation, before the model is asked again."""
        await self._scope.execution.check_inbox()
        if self._scope.execution.closing:
            raise Interrupted
        await self._read_instructions()
        while self._unheard:
            name, text = self._unheard.pop(0)
            self._thread.say(name, "user", text, aside=True)

    async def has_missed_instruction(self, turn: str) -> bool:
        """Whether there is one that neither this agent nor any that it called has heard."""
        scope, execution, name = self._scope, self._scope.execution, f"{turn}/missed"
        if name not in scope.unvisited:
            await execution.check_inbox()
            await self._read_instructions()
            if not self._unheard:
                return False
            await execution.journal.committed()
            entries = await execution.store.entries(execution.run.id)
            heard = {entry.name for entry in entries if is_under(entry.scope, scope.path)}
            if all(step in heard for step, _ in self._unheard):
                return False
        return bool(scope.note(name, lambda: True))

    async def _read_instructions(self) -> None:
        execution = self._scope.execution
        while self._instructions_read < len(execution.instructions) and not self._scope.inherited.is_helper:
            text = execution.instructions[self._instructions_read]
            self._instructions_read += 1
            name = f"instruction:{self._instructions_read}"
            try:
                text = await screen_sent(
                    self._scope.inherited.guardrails, Step(self._scope, name, "message", []), text
                )
            except Stopped as stop:
                if stop.path != f"{self._scope.path}/{name}":
                    raise
                continue  # the verdict is in the journal, and the run goes on without it
            self._unheard.append((name, text))

    async def call(self, name: str, function: Callable[[Context[Any]], Any]) -> Any:
        async def work(ctx: Context) -> Any:
            return await call(functools.partial(function, ctx))

        return await self._help(name, Function(work, repeatable=True), {})

    async def generate(
        self, name: str, instruction: str, text: str, output_schema: Any = None, model: Any = None
    ) -> Any:
        helper = type(self._leader)(
            "memory", model=model, instruction=instruction, output_schema=output_schema
        )
        return await self._help(name, helper, text)

    async def _summarise(self, name: str, instruction: str, text: str, model: Any) -> str:
        try:
            return str(await self.generate(name, instruction, text, model=model))
        except Stopped as stop:
            if stop.path != f"{self._scope.path}/{name}":
                raise
            return str(stop.output)  # it ran into the output limit, and it would have been shortened anyway

    async def _help(self, name: str, node: Node, input: Any) -> Any:
        step = self._scope.step(self._scope.unique(name.replace("/", "_")), node.kind)
        step.inherited = step.inherited.for_helper()
        return await perform(node, step, input)


def _joined(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


def _reminder(*parts: str) -> str:
    """What changes from turn to turn. Nothing in it can close its tag."""
    text = whole(_joined(*parts))
    return text and _REMINDER.format(re.sub(r"(?i)<(?=\s*/\s*context)", "&lt;", text))


def _listed(title: str, items: list[str]) -> str:
    return "\n- ".join([f"{title}:", *items]) if items else ""
