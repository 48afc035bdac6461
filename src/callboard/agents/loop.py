"""The agent loop. Plain, streamed and resumed runs all go through it."""

import dataclasses
import itertools
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from callboard.agents.handover import SPEAKER
from callboard.agents.inputs import text_and_files
from callboard.agents.progress import Progress
from callboard.agents.prompting import Prompter
from callboard.agents.thread import Thread, load_message, store_message
from callboard.agents.turn import CUT_OFF, Turn
from callboard.core import failures
from callboard.core.context import Context
from callboard.core.errors import CallboardError, Rejected
from callboard.core.node import perform
from callboard.core.records import Entry
from callboard.core.screening import screen_or_stop, screen_output, screen_sent
from callboard.core.signals import Stopped
from callboard.core.step import Scope, Step
from callboard.core.values import adapter, as_text, decode, explain, jsonable
from callboard.core.waits import Ask
from callboard.models import Message, ToolCall, TruncationError

if TYPE_CHECKING:
    from callboard.agents.agent import Agent

RETRIES = 2  # for a reply that is cut off, or does not fit the output type


class OutputError(CallboardError):
    """An agent kept giving answers that do not fit its output type."""


@dataclass
class _Done:
    output: Any
    reply: str | None = None  # text for the user, which no model needs to word again


def _worded_by_code(outcome: Entry) -> str | None:
    data = outcome.data
    if outcome.kind == "finished":
        return data.get("reply")
    return data.get("if_rejected" if isinstance(failures.rebuild(data["error"]), Rejected) else "ask")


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
        self._heard = [] if step.by_model else [text]
        self._work_so_far: Any = None
        self._unsaid = False  # the model's text is not in the thread, since a guardrail has yet to pass it
        self._thread.say("input", "user", text, share=step.is_root, synthetic=step.by_model, files=files)
        speaker = None
        if self._thread.shared and agent._team.has_chat_members:
            speaker = scope.note("speaker", lambda: json.loads(scope.execution.state.get(SPEAKER, "null")))
        self._hand_to(speaker)

    def _hand_to(self, name: str | None) -> None:
        team, outer = self._leader._team, self._step.inherited
        self._member = team.members.get(name or "") or team.members[self._leader.name]
        if self._step.by_model and not self._member.ancestors:
            self._member = team.delegated
        self._agent = self._member.agent
        lineage = (self._agent, *self._member.ancestors)
        model = next((agent._model for agent in lineage if agent._model), outer.model)
        own = tuple(g for agent in lineage[:-1] if agent.supervision for g in agent.supervision.guardrails)
        self._scope.inherited = dataclasses.replace(outer, model=model, guardrails=outer.guardrails + own)

    async def run(self) -> Any:
        try:
            for number in itertools.count(1):
                if done := await self._take_turn(f"turn:{number}"):
                    return await self._finish(done)
        except Stopped as stop:
            stop.output = self._work_so_far if stop.output is None else stop.output
            raise

    async def last_answer(self, turn: str, instruction: str) -> Any:
        """One turn without tools, on the thread as it stands."""
        self._thread.say(f"{turn}/instruction", "user", instruction, synthetic=True, aside=True)
        data = await self._prompter.ask(turn, self._member, lambda: None, last=True)
        text, schema = load_message(data["output"]).text, self._agent.output_schema
        if not text.strip():
            raise OutputError(f"{self._agent.name} gave an empty reply.")
        output = await self._screened(text if schema is None else adapter(schema).validate_json(text))
        if "role" not in data:
            await self._tell_user(f"{turn}/reply", output)
        return output

    async def _take_turn(self, turn: str) -> _Done | None:
        self._progress.turns += 1
        data = await self._route(turn) or await self._prompter.ask(
            turn, self._member, lambda: self._progress.check(self._agent)
        )
        message, truncated = load_message(data["output"]), data.get("truncated", False)
        self._work_so_far, self._unsaid = message.text or self._work_so_far, "role" not in data
        self._is_new = data.get("is_new", True)
        if not message.calls:
            return await self._after_text(turn, message.text, truncated)
        names = data.get("steps", [call.name for call in message.calls])
        calls = Turn(self._scope, self._thread, self._member.tools, turn)
        outcomes = await calls.run(message.calls, names, truncated)
        if truncated:
            self._count_fault(self._cut_off())
        if any(outcome.data.get("user_spoke") for outcome in outcomes):
            self._progress.reset()
        warning = self._progress.note_calls(self._agent, message.calls, outcomes)
        done = await self._after_calls(turn, outcomes)
        if warning and not done:
            self._thread.say(f"{turn}/warning", "user", warning, synthetic=True, aside=True)
        return done

    async def _route(self, turn: str) -> dict[str, Any] | None:
        """Where the agent's router is sure, the call that its model would have been asked to make."""
        router, text = self._agent.router, self._prompter.input
        routed = self._scope.unvisited.get(f"{turn}/routed")
        if routed:
            return routed[0].data
        if router is None or turn != "turn:1" or f"{turn}/model" in self._scope.unvisited:
            return None

        async def choose(_: Context) -> dict[str, Any]:
            choice = await router.choose(text)
            return {"label": choice.label, "confidence": choice.confidence}

        label = (await self._prompter.call("router", choose))["label"]
        if label is None:
            return None
        call = ToolCall(self._member.tools.wire_name(label), {"request": text})
        stored = store_message(Message("assistant", calls=(call,)))
        self._thread.say(f"{turn}/routed", "assistant", stored, steps=[label])
        return {"output": stored, "role": "assistant", "steps": [label]}

    async def _after_text(self, turn: str, text: str, truncated: bool) -> _Done | None:
        agent = self._agent
        if agent.mode != "task" and agent.output_schema is None and (self._is_new or not truncated):
            if truncated:
                reason = f"The reply of {agent.name} was cut off by the model's output token limit."
                raise Stopped(reason, text, path=self._step.path)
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

    async def _after_calls(self, turn: str, outcomes: list[Entry]) -> _Done | None:
        for outcome in outcomes:
            data = outcome.data
            if outcome.kind == "failed":
                if data["type"] == "finish" and len(outcomes) == 1:
                    self._count_fault(self._misfit(data["error"]["text"]))
            elif data["type"] == "finish":
                return _Done(decode(data["output"], self._agent.output_type))
            elif data.get("gives_up"):
                self._step.extra["handed_back"] = True
                heard = f" The user's latest message: {self._heard[-1]}" if self._heard else ""
                return _Done(f"{self._agent.name} gave the task up.{heard}")
            elif "to" in data:
                self._progress.note_transfer(self._agent.name, data["to"], outcome)
                self._hand_to(data["to"])
                return None
            elif "handed_back" in data:
                specialist = outcome.name.partition("/")[2].partition("#")[0]
                self._progress.note_transfer(self._agent.name, specialist, outcome)
            else:
                self._work_so_far = data["output"]
        return await self._use_templates(turn, outcomes)

    async def _use_templates(self, turn: str, outcomes: list[Entry]) -> _Done | None:
        """End the turn without the model, if code has worded something for every call."""
        texts = [_worded_by_code(outcome) for outcome in outcomes]
        if None in texts:
            return None
        text = "\n\n".join(dict.fromkeys(map(str, texts)))
        is_question = any("ask" in outcome.data for outcome in outcomes)
        if is_question and self._agent.mode == "task":
            await self._ask_user(turn, text, said=False)
            return None
        has_no_result = any(outcome.kind == "failed" for outcome in outcomes)
        if self._agent.output_schema is None or (has_no_result and self._step.by_model):
            return _Done(text, text)
        if has_no_result or (len(outcomes) > 1 and not self._step.by_model):
            return None
        try:
            results = [decode(outcome.data["output"], self._agent.output_type) for outcome in outcomes]
        except ValidationError:
            return None
        return _Done(results[0] if len(results) == 1 else results, text)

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
        self._step.extra["user_spoke"] = True
        self._progress.reset()
        self._faults = 0

    async def _tell_user(self, name: str, text: str) -> None:
        await self._step.inherited.cleared()
        if self._thread.say(name, "assistant", text, share=True):
            await self._scope.execution.journal.committed()
            self._scope.execution.emit("text", self._step.path, text=text, agent=self._agent.name)

    async def _finish(self, done: _Done) -> Any:
        agent, output, reply = self._agent, done.output, done.reply
        if "handed_back" in self._step.extra:
            return output
        if reply is None and agent._reply is not None:
            reply = await agent._reply.render(output, {}, Context(self._step))
        if reply is not None:
            reply = await self._screened(reply)
        output = reply if reply is not None and agent.output_schema is None else await self._screened(output)
        if reply is not None and self._step.by_model:
            self._step.extra["reply"] = reply
        elif reply is not None and self._step.is_root:
            await self._tell_user("reply", reply)
        for memory in agent._memories:
            await memory._after(self._prompter, self._heard, reply or as_text(jsonable(output, "The answer")))
        return output

    async def _screened(self, output: Any) -> Any:
        supervision = self._leader.supervision
        return await screen_output(
            supervision.guardrails if supervision else (), self._agent, self._step, output
        )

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
