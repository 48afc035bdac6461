"""The definition of an agent. All that changes during a run lives elsewhere."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

from pydantic import ValidationError

from callboard.agents.history import Policy
from callboard.agents.loop import Invocation
from callboard.agents.model_call import check_priced
from callboard.agents.team import Team, check_tree
from callboard.agents.toolset import Shape
from callboard.base.errors import CallboardError
from callboard.base.options import check_count
from callboard.base.threads import Callback
from callboard.base.values import adapter, canonical, digest, explain, jsonable, validate
from callboard.core.function import as_node
from callboard.core.node import Node, check_name, perform
from callboard.core.step import Step
from callboard.journal.budget import Budget
from callboard.memory.kinds import Memory
from callboard.models import Model, ModelError, load_model
from callboard.policies.approval import ApprovalOption, approval_policy
from callboard.policies.guardrails import Speaker, guardrails_of, screen_output
from callboard.policies.remedies import Incident, WrapUp
from callboard.policies.supervision import GuardrailsOption, RemediesOption, supervision
from callboard.tools.wording import Template, Wording

_MODES = ("chat", "task", "single_turn")


@dataclass(frozen=True, eq=False, repr=False)
class Agent(Node):
    """A model with instructions, tools and, if it leads a team, sub-agents.

    Args:
        model: A model or its name. Without one, the agent uses its parent's.
        instruction: Text, or a function of the context that is called before each turn.
        description: What a parent's model reads when it chooses whom to delegate to.
        mode: "chat" takes over the conversation, "task" may ask the user questions before it finishes,
            and "single_turn" just answers.
        reply: A format string or function that words the final reply from this agent's output.
        approval: True, an `Assign`, or a function of the input: a person must approve delegating to it.
        protocol: "react" has the model write its tool calls as Thought, Action and Observation.
        memory: One or more of the kinds in `callboard.memory`.
        router: An `ExampleRouter` whose labels name sub-agents. Where it is sure, no model is asked.
        budget, guardrails, on_stop, on_failure: As for `callboard.limits.supervised`.
        max_turns: Model calls allowed between two messages of the user.
        max_repeats: Identical calls, with identical results, that stop it. It is warned two before.
    """

    name: str
    _: KW_ONLY
    model: Model | str | Sequence[Model | str] | None = None
    instruction: str | Callable[..., Any] = ""
    description: str = ""
    tools: Sequence[Node | Callable[..., Any] | Sequence[Node]] = ()
    sub_agents: Sequence[Node] = ()
    mode: Literal["chat", "task", "single_turn"] = "chat"
    input_schema: Any = None
    output_schema: Any = None
    reply: Wording | None = None
    approval: ApprovalOption = False
    protocol: Literal["native", "react"] = "native"
    memory: Memory | Sequence[Memory] = ()
    router: Any = None
    budget: Budget | None = None
    guardrails: GuardrailsOption = ()
    on_stop: RemediesOption = ()
    on_failure: RemediesOption = ()
    max_turns: int | None = None
    max_repeats: int | None = 5
    max_transfers: int = 8

    kind = "agent"
    is_scope = True

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.mode not in _MODES:
            raise CallboardError(
                f"The mode of {self.name} is {self.mode!r}; choose from {', '.join(_MODES)}."
            )
        for option in ("tools", "sub_agents"):
            if not isinstance(getattr(self, option), list | tuple):
                raise CallboardError(f"The {option} of {self.name} must be a list.")
            groups = (one if isinstance(one, list | tuple) else [one] for one in getattr(self, option))
            vars(self)[option] = tuple(as_node(one) for group in groups for one in group)
        if self.protocol not in ("native", "react"):
            raise CallboardError(
                f'The protocol of {self.name} must be "native" or "react", not {self.protocol!r}.'
            )
        policies = supervision({}, self.budget, self.guardrails, self.on_stop, self.on_failure)
        for option in ("max_turns", "max_repeats", "max_transfers"):
            if (limit := getattr(self, option)) is not None or option == "max_transfers":
                check_count(limit, f"the {option} of {self.name}")
        if not isinstance(self.instruction, str) and not callable(self.instruction):
            raise CallboardError(
                f"The instruction of {self.name} must be text, or a function of the context."
            )
        vars(self)["input_types"] = self.input_schema
        vars(self)["output_type"] = Any if self.output_schema is None else self.output_schema
        check_tree(self)
        # Worked out now, so that a faulty definition is refused here and not in the middle of a run.
        for derived in ("_model", "_input", "_output", "_instruction", "_reply"):
            getattr(self, derived)
        policies |= approval_policy(self.approval, list(self.parameters["properties"]), _arguments, self.name)
        vars(self)["policies"] = policies | {Speaker: Speaker(self._model)}
        self._team  # noqa: B018

    def __repr__(self) -> str:
        return f"<agent {self.name}>"

    @cached_property
    def _model(self) -> Model | None:
        return None if self.model is None else load_model(self.model)

    @cached_property
    def _input(self) -> Shape:
        return Shape(self.input_schema or str, "request", f"The input_schema of {self.name}")

    @cached_property
    def _output(self) -> Shape:
        return Shape(self.output_schema or str, "result", f"The output_schema of {self.name}")

    @cached_property
    def _instruction(self) -> str | Callback:
        given = self.instruction
        return (
            given if isinstance(given, str) else Callback(given, (), "ctx", f"The instruction of {self.name}")
        )

    @cached_property
    def _reply(self) -> Template | None:
        return None if self.reply is None else Template(self.reply, (), self.name)

    @cached_property
    def _memories(self) -> tuple[Memory, ...]:
        memories = (
            tuple(self.memory)
            if isinstance(self.memory, list | tuple)
            else (self.memory,) * bool(self.memory)
        )
        for memory in memories:
            if not isinstance(memory, Memory):
                raise CallboardError(
                    f"The memory of {self.name} must come from callboard.memory, not {memory!r}."
                )
        return memories  # type: ignore[return-value]

    @cached_property
    def _history(self) -> Policy:
        return Policy(self._memories)

    @cached_property
    def _team(self) -> Team:
        return Team(self)

    @property
    def parameters(self) -> dict[str, Any]:
        return self._input.schema

    def parse(self, arguments: dict[str, Any], context: Any) -> Any:
        return self._input.parse(arguments, context)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        value = args[0] if len(args) == 1 and not kwargs else dict(kwargs) if kwargs and not args else None
        if value is None:
            raise CallboardError(
                f"{self.name} needs one input: a message, or the fields of its input_schema."
            )
        if self.input_schema is None:
            return jsonable(value, f"The input of {self.name}")
        try:
            if isinstance(value, str) and value.lstrip().startswith("{") and self.input_schema is not str:
                return adapter(self.input_schema).validate_json(value)
            return validate(value, self.input_schema)
        except ValidationError as error:
            raise CallboardError(
                f"The input does not fit the input_schema of {self.name}: {explain(error)}"
            ) from None

    def identity(self, input: Any) -> Any:
        return input if self.approval else None  # a prompt may be edited, but not after it was approved

    async def execute(self, step: Step, input: Any) -> Any:
        scope = await step.enter(agent=self.name)
        agent = self
        if self._team.sources:  # a definition is shared between runs, so this one's tools go on a copy
            agent = copy.copy(self)
            vars(agent)["_team"] = await self._team.with_listed_tools(scope)
        return await Invocation(agent, step, scope, input).run()

    def horizon(self, state: Mapping[str, str]) -> int:
        return self._history.horizon(state) if self.mode == "chat" else 0

    async def announce(self, step: Step, output: Any) -> None:
        if step.is_root and isinstance(output, str):
            step.aside("reply").write("note", shared=True, role="assistant", output=output)
            await step.execution.journal.committed()
            step.execution.say("text", step.path, output, self.name)

    def parts(self) -> list["Agent"]:
        return [child for child in (*self.sub_agents, *self.tools) if isinstance(child, Agent)]

    def store(self, step: Step, output: Any) -> Any:
        try:
            return super().store(step, output)
        except CallboardError:
            if self._team.has_chat_members:  # the answer may be anyone's, and so of another type
                return jsonable(output, "The answer")
            raise

    def restore(self, stored: Any, input: Any) -> Any:
        try:
            return super().restore(stored, input)
        except ValidationError:
            if self._team.has_chat_members:
                return stored
            raise

    def _choose_model(self, inherited: Model | None) -> Model:
        if model := self._model or inherited:
            return model
        if spec := os.environ.get("CALLBOARD_MODEL"):
            return _from_environment(spec)
        raise ModelError(
            f"{self.name} has no model. Give one as Agent(model=...), Runner(model=...), --model or "
            'CALLBOARD_MODEL: for example "local:" (no key needed), "deepseek:NAME", "openai:NAME", '
            '"anthropic:NAME", "google:NAME" or "ollama:NAME".'
        )


_from_environment = lru_cache(maxsize=8)(load_model)


def check_models(node: Node, inherited: Model | None, needs_price: bool) -> None:
    """Refuse a missing model or price, of an agent or of any that it can delegate to."""
    if isinstance(node, Agent):
        model, budget = node._choose_model(inherited), node.policy(Budget)
        if needs_price := needs_price or bool(budget and budget.cost is not None):
            check_priced(model)
        for part in node.parts():
            check_models(part, model, needs_price)


def _arguments(input: Any) -> dict[str, Any]:
    fields = jsonable(input, "The input")
    return fields if isinstance(fields, dict) else {"request": fields}


@dataclass(frozen=True)
class LastAnswer(WrapUp):
    """One more model call, without tools, to answer from the work so far. The budget keeps it back."""

    instruction: str = "You must stop now. Answer from what you have so far, and say what is left undone."

    async def _give(self, node: Node, step: Step, input: Any, incident: Incident) -> Any:
        name = f"last:{digest(incident.reason, step.execution.resumed_at, length=6)}"
        if isinstance(node, Agent):
            return await Invocation(node, step, await step.enter(), input).last_answer(name, self.instruction)
        schema = None if node.output_type in (Any, str) else node.output_type
        writer = Agent("last_answer", instruction=self.instruction, output_schema=schema)
        brief = {
            "input": canonical(node.unbind(input)),
            "work_so_far": incident.output,
            "problem": incident.reason,
        }
        answer = await perform(writer, step.aside(name, writer.kind, helper=True), brief)
        return await screen_output(guardrails_of(node), node, step, answer)
