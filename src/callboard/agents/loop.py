"""The agent loop. Plain, streamed and resumed runs all go through it."""

import itertools
import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from callboard.agents.handover import SPEAKER
from callboard.agents.model_call import ModelCalls, Speaker
from callboard.agents.thread import Thread, load_message
from callboard.agents.turn import CUT_OFF, Turn
from callboard.core import failures
from callboard.core.context import Context
from callboard.core.errors import CallboardError, Rejected
from callboard.core.node import perform
from callboard.core.records import Entry
from callboard.core.signals import Stopped
from callboard.core.step import Scope, Step
from callboard.core.values import adapter, as_text, clip, decode, explain, jsonable
from callboard.core.waits import Ask
from callboard.models import Prompt, TruncationError

if TYPE_CHECKING:
    from callboard.agents.agent import Agent

DEFAULT_MAX_TURNS = 25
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

    def __init__(self, agent: "Agent", step: Step, scope: Scope) -> None:
        self._leader = agent
        self._step = step
        self._scope = scope
        self._inherited_model = scope.model
        self._is_root = not step.scope.path
        # Only the root holds the session's conversation. An agent that is called gets a thread of its own.
        self._thread = Thread(scope, self._is_root and agent.mode == "chat", step.caller)
        self._calls = ModelCalls(self._thread)
        self._members = agent._team.members
        self._member = agent._team.delegated if step.by_model else self._members[agent.name]
        self._turns = 0  # since the user last spoke
        self._faults = 0
        self._trail: list[str] = []  # who has had control since the user last spoke
        self._last_heard: str | None = None
        self._work_so_far: Any = None

    @property
    def _agent(self) -> "Agent":
        return self._member.agent

    async def run(self, input: Any) -> Any:
        text = as_text(jsonable(input, "The input"))
        self._thread.say("input", "user", text, share=self._is_root, synthetic=self._step.by_model)
        if self._thread.shared and self._leader._team.has_chat_members:
            name = self._scope.note(
                "speaker", lambda: json.loads(self._scope.execution.state.get(SPEAKER, "null"))
            )
            self._member = self._members.get(name, self._member)
        try:
            for number in itertools.count(1):
                if done := await self._take_turn(f"turn:{number}"):
                    return await self._finish(done)
        except Stopped as stop:
            stop.output = self._work_so_far if stop.output is None else stop.output
            raise

    async def _take_turn(self, turn: str) -> _Done | None:
        self._turns += 1
        lineage = (self._agent, *self._member.ancestors)
        self._scope.model = next((agent._model for agent in lineage if agent._model), self._inherited_model)
        step = self._scope.step(f"{turn}/model", "model")
        data = await self._calls.make(step, lambda: self._prepare(step))
        message, truncated = load_message(data["output"]), data.get("truncated", False)
        self._work_so_far = message.text or self._work_so_far
        if not message.calls:
            return await self._after_text(turn, message.text, truncated)
        names = data.get("steps", [call.name for call in message.calls])
        outcomes = await Turn(self._scope, self._thread, self._member.tools, turn).run(
            message.calls, names, truncated
        )
        if truncated:
            self._count_fault(self._cut_off())
        return await self._after_calls(turn, outcomes)

    async def _prepare(self, step: Step) -> Speaker:
        agent, tools = self._agent, self._member.tools
        has_budget = self._scope.execution.run.budget.model_calls is not None
        limit = agent.max_turns or (None if has_budget else DEFAULT_MAX_TURNS)
        if limit is not None and self._turns > limit:
            fix = "Raise its max_turns" if agent.max_turns else "Resume with Budget(model_calls=...)"
            raise Stopped(f"{agent.name} reached its limit of {limit} turns. {fix} to go on.")
        instruction = agent._instruction
        if not isinstance(instruction, str):
            instruction = str(await instruction({}, ctx=Context(step)) or "")
        instruction = instruction or f"You are {agent.name}. {agent.description}".strip()
        asks = agent.mode == "task"
        schema = None if asks or agent.output_schema is None else agent._output.own_schema
        prompt = Prompt(
            "\n\n".join(filter(None, [instruction, self._member.guidance])), (), tools.specs, schema
        )

        def step_name(called: str) -> str:
            node = tools.find(called)
            return node.name if node else clip(re.sub(r"[^\w.-]", "_", called), 64) or "_"

        to_user = asks or (self._is_root and schema is None and agent._reply is None)
        return Speaker(agent.name, agent._choose_model(self._scope.model), prompt, to_user, asks, step_name)

    async def _after_text(self, turn: str, text: str, truncated: bool) -> _Done | None:
        agent = self._agent
        if agent.mode != "task" and agent.output_schema is None:
            if truncated:
                raise Stopped(
                    f"The reply of {agent.name} was cut off by the model's output token limit.", text
                )
            return _Done(text)
        if truncated:
            self._correct(turn, CUT_OFF, self._cut_off())
        elif agent.mode == "task" and text.strip():
            await self._ask_user(turn, text)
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
                return self._give_up()
            elif "to" in data:
                self._note_transfer(data["to"])
                self._member = self._members.get(data["to"], self._members[self._leader.name])
                return None
            elif data.get("handed_back"):
                self._note_transfer(outcome.name.partition("/")[2].partition("#")[0])
            else:
                self._work_so_far = data["output"]
            if data.get("user_spoke"):
                self._turns, self._trail = 0, []
        return await self._use_templates(turn, outcomes)

    async def _use_templates(self, turn: str, outcomes: list[Entry]) -> _Done | None:
        """End the turn without the model, if code has worded something for every call."""
        texts = [_worded_by_code(outcome) for outcome in outcomes]
        if None in texts:
            return None
        text = "\n\n".join(dict.fromkeys(map(str, texts)))
        is_question = any("ask" in outcome.data for outcome in outcomes)
        if is_question and self._agent.mode == "task":
            await self._tell_user(f"{turn}/say", text)
            await self._ask_user(turn, text)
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

    async def _ask_user(self, turn: str, question: str) -> None:
        step = self._scope.step(f"{turn}/question", "ask")
        step.shared, step.extra = True, {"role": "user"}
        self._last_heard = await perform(Ask(question, str, for_user=True), step, None)
        self._step.extra["user_spoke"] = True
        self._turns = self._faults = 0

    async def _tell_user(self, name: str, text: str) -> None:
        if self._thread.say(name, "assistant", text, share=True):
            await self._scope.execution.journal.committed()
            self._scope.execution.emit("text", self._step.path, text=text, agent=self._agent.name)

    def _give_up(self) -> _Done:
        self._step.extra["handed_back"] = True
        heard = "" if self._last_heard is None else f" The user's latest message: {self._last_heard}"
        return _Done(f"{self._agent.name} gave the task up.{heard}")

    async def _finish(self, done: _Done) -> Any:
        agent, reply = self._agent, done.reply
        if reply is None and agent._reply is not None and "handed_back" not in self._step.extra:
            reply = await agent._reply.render(done.output, {}, Context(self._step))
        if reply is None:
            return done.output
        if self._step.by_model:
            self._step.extra["reply"] = reply
            return done.output
        if self._is_root:
            await self._tell_user("reply", reply)
        return reply if agent.output_schema is None else done.output

    def _note_transfer(self, name: str) -> None:
        self._trail = [*(self._trail or [self._agent.name]), name]
        if len(self._trail) - 1 > self._leader.max_transfers:
            raise Stopped(
                f"The agents made more than {self._leader.max_transfers} transfers without answering: "
                f"{' → '.join(self._trail)}. Make their descriptions more distinct, or raise max_transfers."
            )

    def _correct(self, turn: str, advice: str, failure: Exception) -> None:
        self._count_fault(failure)
        self._thread.say(f"{turn}/correction", "user", advice, synthetic=True)

    def _count_fault(self, failure: Exception) -> None:
        self._faults += 1
        if self._faults > RETRIES:
            raise failure

    def _misfit(self, problem: str) -> Exception:
        return OutputError(f"{self._agent.name} gave no valid output in {RETRIES + 1} tries: {problem}")

    def _cut_off(self) -> Exception:
        return TruncationError(
            f"{self._agent.name} kept reaching the model's output token limit. Raise that limit."
        )
