"""The agent loop. Plain, streamed and resumed runs all go through it."""

import dataclasses
import itertools
import json
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from callboard.agents.model_call import Said
from callboard.agents.prompt import Prompter
from callboard.agents.thread import Thread, store_message, text_and_files
from callboard.agents.toolset import SPEAKER
from callboard.agents.turn import (
    CUT_OFF,
    Failed,
    Finished,
    GaveUp,
    HandedBack,
    Outcome,
    Result,
    Transferred,
    Turn,
)
from callboard.base.errors import CallboardError, Stopped
from callboard.base.results import reads_back, revived
from callboard.base.values import adapter, as_text, decode, digest, explain, jsonable, validate
from callboard.core.context import Context
from callboard.core.node import perform
from callboard.core.step import Scope, Step
from callboard.core.waits import Ask
from callboard.models import Message, ToolCall, TruncationError
from callboard.policies.conversation.hand_over import HANDED_OVER, wait_for_hand_back
from callboard.policies.guardrails import guardrails_of, screen_or_stop, screen_output, screen_sent
from callboard.policies.remedies import Remedies
from callboard.tools.tool import mark_exact

if TYPE_CHECKING:
    from callboard.agents.agent import Agent

DEFAULT_MAX_TURNS = 25
RETRIES = 2  # for a reply that is cut off, or does not fit the output type


class OutputError(CallboardError):
    """An agent kept giving answers that do not fit its output type."""


class GivenUp(CallboardError):
    """A task agent that code had called gave its task up, because the user wants something else."""


@dataclass
class _Done:
    output: Any
    reply: str | None = None  # text for the user, which no model needs to word again


class Invocation:
    """One call of an agent. A transfer changes who is speaking, but it stays the same loop and thread."""

    def __init__(self, agent: "Agent", step: Step, scope: Scope, input: Any) -> None:
        self._leader = agent
        self._step = step
        self._scope = scope
        # Only the root holds the session's conversation. An agent that is called gets a thread of its own.
        self._thread = Thread(scope, step.is_root and agent.mode == "chat", step.caller)
        text, files = text_and_files(input)
        self._prompter = Prompter(agent, step, scope, self._thread, text)
        self._progress = Progress(agent, step)
        self._faults = 0
        self._is_new = True  # whoever resumes a run has seen its earlier faults, and wants another try
        staff = step.execution.run.facts.get("by")
        is_users = not (step.by_model or staff)
        self._heard = [text] if is_users else []
        self._work_so_far: Any = None
        self._unsaid = False  # the model's text is not in the thread, since a guardrail has yet to pass it
        text = (
            f"(From {staff}, a member of staff, and not from the user:)\n{text}"
            if staff and step.is_root
            else text
        )
        self._thread.say("input", "user", text, share=step.is_root, synthetic=not is_users, files=files)
        speaker = None
        if self._thread.shared and agent._team.has_chat_members:
            speaker = scope.note("speaker", lambda: json.loads(scope.execution.state.get(SPEAKER, "null")))
        self._hand_to(speaker)

    def _hand_to(self, name: str | None) -> None:
        team, outer = self._leader._team, self._step.inherited
        self._member = team.members.get(name or "") or team.members[self._leader.name]
        # A task agent may give up wherever someone can take over: a model above it, or its caller's code.
        has_heir = self._step.by_model or outer.request or self._step.memo.get("may_give_up")
        if has_heir and not self._member.ancestors:
            self._member = team.delegated
        self._agent = self._member.agent
        lineage = (self._agent, *self._member.ancestors)
        model = next((agent._model for agent in lineage if agent._model), outer.model)
        own = tuple(g for agent in lineage[:-1] for g in guardrails_of(agent))
        self._scope.inherited = dataclasses.replace(outer, model=model, guardrails=outer.guardrails + own)

    async def run(self) -> Any:
        try:
            for number in itertools.count(1):
                done = await self._take_turn(turn := f"turn:{number}")
                if done and not await self._goes_on(turn, done):
                    return await self._finish(done)
        except Stopped as stop:
            stop.output = self._work_so_far if stop.output is None else stop.output
            raise

    async def _goes_on(self, turn: str, done: _Done) -> bool:
        """For an instruction that came during its last turn, unless a model above it will hear that."""
        if self._step.by_model or not await self._prompter.has_missed_instruction(turn):
            return False
        if done.reply is not None and self._step.is_root:
            await self._tell_user(f"{turn}/reply", await self._screened(done.reply))
        self._progress.reset()
        return True

    async def last_answer(self, turn: str, instruction: str) -> Any:
        """One turn without tools, on the thread as it stands."""
        self._thread.say(f"{turn}/instruction", "user", instruction, synthetic=True, aside=True)
        said = await self._prompter.ask(turn, self._member, lambda: None, last=True)
        text, schema = said.message.text, self._agent.output_schema
        if not text.strip():
            raise OutputError(f"{self._agent.name} gave an empty reply.")
        output = await self._screened(text if schema is None else adapter(schema).validate_json(text))
        if not said.is_in_thread:
            await self._tell_user(f"{turn}/reply", output)
        return output

    async def _take_turn(self, turn: str) -> _Done | None:
        self._progress.turns += 1
        await self._wait_for_hand_back(turn)
        said = await self._route(turn) or await self._prompter.ask(
            turn, self._member, lambda: self._progress.check(self._agent)
        )
        message, truncated = said.message, said.is_truncated
        self._work_so_far = message.text or self._work_so_far
        self._unsaid, self._is_new = not said.is_in_thread, said.is_new
        if not message.calls:
            return await self._after_text(turn, message.text, truncated)
        outcomes = await Turn(self._scope, self._thread, self._member.tools, turn).run(said)
        if truncated:
            self._count_fault(self._cut_off())
        if any(outcome.user_spoke for outcome in outcomes):
            self._progress.reset()
        warning = self._progress.note_calls(self._agent, message.calls, outcomes)
        done = await self._after_calls(turn, outcomes)
        if warning and not done:
            self._thread.say(f"{turn}/warning", "user", warning, synthetic=True, aside=True)
        return done

    async def _wait_for_hand_back(self, turn: str) -> None:
        scope = self._scope
        if HANDED_OVER in scope.execution.state:
            recorded = (
                e for name, entries in scope.unvisited.items() if name.startswith(f"{turn}/") for e in entries
            )
            if not any(entry.data.get("role") == "assistant" for entry in recorded):
                await wait_for_hand_back(Step(scope, turn, "model", []))

    async def _route(self, turn: str) -> Said | None:
        """Where the agent's router is sure, the call that its model would have been asked to make."""
        router, text = self._agent.router, self._prompter.input
        routed = self._scope.unvisited.get(f"{turn}/routed")
        if routed:
            return Said.read(routed[0].data)
        if router is None or turn != "turn:1" or f"{turn}/model" in self._scope.unvisited:
            return None

        async def choose(_: Context) -> dict[str, Any]:
            choice = await router.choose(text)
            return {"label": choice.label, "confidence": choice.confidence}

        label = (await self._prompter.call("router", choose))["label"]
        if label is None:
            return None
        call = ToolCall(self._member.tools.wire_name(label), {"request": text})
        said = Said(Message("assistant", calls=(call,)), [label])
        self._thread.say(f"{turn}/routed", "assistant", store_message(said.message), steps=said.steps)
        return said

    async def _after_text(self, turn: str, text: str, truncated: bool) -> _Done | None:
        agent = self._agent
        if agent.mode != "task" and agent.output_schema is None and (self._is_new or not truncated):
            if truncated:
                reason = f"The reply of {agent.name} was cut off by the model's output token limit."
                raise Stopped(reason, text, path=self._step.path)
            if not text.strip() and (said := self._scope.execution.run.facts.get("said")):
                return _Done(said[-1])  # code has said all that there was to say
            return _Done(text, text if self._unsaid else None)
        if truncated:
            self._correct(turn, CUT_OFF, self._cut_off())
        elif agent.mode == "task" and text.strip():
            await self._ask_user(turn, text, said=not self._unsaid)
        elif agent.mode == "task":
            self._correct(
                turn, self._member.guidance, OutputError(f"{agent.name} kept giving empty replies.")
            )
        else:
            try:
                return _Done(adapter(agent.output_schema).validate_json(text))
            except ValidationError as error:
                advice = f"Your answer does not fit the required JSON schema: {explain(error)}. Answer again."
                self._correct(turn, advice, self._misfit(explain(error)))
        return None

    async def _after_calls(self, turn: str, outcomes: list[Outcome]) -> _Done | None:
        for outcome in outcomes:
            match outcome:
                case Failed(was_finishing=True) if len(outcomes) == 1:
                    self._count_fault(self._misfit(outcome.content))
                case Finished():
                    return _Done(decode(outcome.content, self._agent.output_type))
                case GaveUp():
                    heard = f" The user's latest message: {self._heard[-1]}" if self._heard else ""
                    if not self._step.by_model:
                        raise GivenUp(f"{self._agent.name} gave the task up.{heard}")
                    self._step.marks["handed_back"] = True
                    return _Done(f"{self._agent.name} gave the task up.{heard}")
                case Transferred(to=name):
                    self._progress.note_transfer(self._agent.name, name, outcome)
                    self._hand_to(name)
                    return None
                case HandedBack(by=name):
                    self._progress.note_transfer(self._agent.name, name, outcome)
                case Result():
                    self._work_so_far = outcome.content
        return await self._use_templates(turn, outcomes)

    async def _use_templates(self, turn: str, outcomes: list[Outcome]) -> _Done | None:
        """End the turn without the model, if code has worded something for every call."""
        texts = [outcome.wording for outcome in outcomes]
        if None in texts:
            return None
        text = "\n\n".join(dict.fromkeys(map(str, texts)))
        is_question = any(outcome.is_question for outcome in outcomes)
        if is_question and self._agent.mode == "task":
            await self._ask_user(turn, text, said=False)
            return None
        has_no_result = any(isinstance(outcome, Failed) for outcome in outcomes)
        if self._agent.output_schema is None or (has_no_result and self._step.by_model):
            return _Done(text, text)
        if has_no_result or (len(outcomes) > 1 and not self._step.by_model):
            return None
        try:
            results = [self._as_output(outcome) for outcome in outcomes]
        except ValidationError:
            return None
        return _Done(results[0] if len(results) == 1 else results, text)

    def _as_output(self, outcome: Outcome) -> Any:
        kind = self._agent.output_type
        value = revived(outcome.content, outcome.exact if isinstance(outcome, Result) else None, kind)
        return decode(value, kind) if value is outcome.content else validate(value, kind)

    async def _ask_user(self, turn: str, question: str, said: bool) -> None:
        """Both halves of the exchange pass all the guardrails above, as if they were the run's own."""
        step, guardrails = self._scope.step(f"{turn}/question", "ask"), self._scope.inherited.guardrails
        if not said:
            question = await screen_or_stop(guardrails, "output", step, question)
            await self._tell_user(f"{turn}/say", question)
        answer = await perform(Ask(question, Any, for_user=True, screens=False), step, None)
        text, files = text_and_files(await screen_sent(guardrails, step, answer))
        self._heard.append(text)
        self._thread.say(f"{turn}/heard", "user", text, share=True, files=files)
        self._step.marks["user_spoke"] = True
        self._progress.reset()
        self._faults = 0

    async def _tell_user(self, name: str, text: str) -> None:
        await self._step.inherited.cleared()
        if self._thread.say(name, "assistant", text, share=True):
            await self._scope.execution.journal.committed()
            self._scope.execution.say("text", self._step.path, text, self._agent.name)

    async def _finish(self, done: _Done) -> Any:
        agent, output, reply = self._agent, done.output, done.reply
        if "handed_back" in self._step.marks:
            return output
        if reply is None and agent._reply is not None:
            reply = await agent._reply.render(output, {}, Context(self._step))
        if reply is not None:
            reply = await self._screened(reply)
        output = reply if reply is not None and agent.output_schema is None else await self._screened(output)
        if reply is not None and self._step.by_model:
            self._step.marks["reply"] = reply
            if not reads_back(output):
                mark_exact(self._step, output, agent.output_type)
        elif reply is not None and self._step.is_root:
            await self._tell_user("reply", reply)
        for memory in agent._memories:
            await memory._after(self._prompter, self._heard, reply or as_text(jsonable(output, "The answer")))
        return output

    async def _screened(self, output: Any) -> Any:
        return await screen_output(guardrails_of(self._leader), self._agent, self._step, output)

    def _correct(self, turn: str, advice: str, failure: Exception) -> None:
        self._count_fault(failure)
        self._thread.say(f"{turn}/correction", "user", advice, synthetic=True, aside=True)

    def _count_fault(self, failure: Exception) -> None:
        self._faults += self._is_new
        if self._faults > RETRIES:
            raise failure

    def _misfit(self, problem: str) -> Exception:
        return OutputError(f"{self._agent.name} gave no valid output in {RETRIES + 1} tries: {problem}")

    def _cut_off(self) -> Exception:
        return TruncationError(
            f"{self._agent.name} kept reaching the model's output token limit. Raise that limit."
        )


class Progress:
    """Notices that an agent is getting nowhere. All counts start again when the user speaks."""

    def __init__(self, leader: "Agent", step: Step) -> None:
        self._leader = leader
        self._step = step
        self.reset()

    def reset(self) -> None:
        self.turns = 0
        self._repeats = Counter[str]()
        self._trail: list[str] = []
        self._stuck: str | None = None

    def note_calls(self, agent: "Agent", calls: tuple[ToolCall, ...], outcomes: list[Outcome]) -> str | None:
        """A warning for the model, if it has begun to repeat itself."""
        limit, warning = agent.max_repeats, None
        marks = {
            digest(agent.name, call.name, call.arguments, call.malformed, outcome.content): call.name
            for call, outcome in zip(calls, outcomes, strict=True)
        }
        self._repeats.update(marks.keys())
        for mark, name in marks.items():
            count = self._repeats[mark]
            if limit is not None and count >= limit:
                self._get_stuck(
                    outcomes[-1],
                    f"{agent.name} made no progress: it called {name} {count} times "
                    "with the same arguments and the same result.",
                )
            elif limit is not None and count == max(2, limit - 2):
                warning = (
                    f"You have now called {name} {count} times with the same arguments and the same result. "
                    "Do something different, or answer with what you have."
                )
        return warning

    def note_transfer(self, source: str, target: str, outcome: Outcome) -> None:
        self._trail = [*(self._trail or [source]), target]
        if len(self._trail) - 1 > self._leader.max_transfers:
            self._get_stuck(
                outcome,
                f"The agents made more than {self._leader.max_transfers} transfers without answering: "
                f"{' → '.join(self._trail)}. Make their descriptions more distinct, or raise max_transfers.",
            )

    def _get_stuck(self, outcome: Outcome, reason: str) -> None:
        # Whoever resumes the stopped run has seen this reason, and wants one more try.
        if outcome.seq > self._step.execution.resumed_at:
            self._stuck = reason

    def check(self, agent: "Agent") -> None:
        """Before a model call that is not a replay."""
        if self._stuck is not None:
            raise Stopped(self._stuck, path=self._step.path)
        has_budget = any(meter.budget.model_calls is not None for meter in self._step.inherited.meters)
        limit = agent.max_turns or (None if has_budget else DEFAULT_MAX_TURNS)
        kept_back = self._leader.policies.get(Remedies, Remedies()).keeps_last_call
        if limit is not None and self.turns + kept_back > limit:
            fix = "Raise its max_turns" if agent.max_turns else "Resume with Budget(model_calls=...)"
            raise Stopped(
                f"{agent.name} reached its limit of {limit} turns. {fix} to go on.", path=self._step.path
            )
