"""Tools: functions with the options that matter when a model calls them."""

import contextlib
import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, Unpack, overload

from callboard.base.annotations import converts
from callboard.base.errors import CallboardError
from callboard.base.results import beside, reads_back
from callboard.base.signature import Arguments, schema_problem
from callboard.base.values import canonical, jsonable, picture, same
from callboard.core.context import Context
from callboard.core.function import Function
from callboard.core.node import Node
from callboard.core.step import Step
from callboard.policies.approval import Approval, ApprovalOption, approval_policy
from callboard.policies.arguments import as_given
from callboard.policies.conversation.consent import Confirm
from callboard.policies.conversation.sign_in import SignsIn
from callboard.policies.effects.identity import OnceOption, Undo, effect_policies
from callboard.policies.rules import Allow, AllowOption, IfBlocked, allow_policy, is_in_run
from callboard.tools.quoted import Quoted, Sources, choices_in, texts_in
from callboard.tools.wording import Template, Wording, confirm_policy


class Options(TypedDict, total=False):
    description: str | None
    allow: AllowOption
    confirm: Wording | None
    approval: ApprovalOption
    signs_in: bool
    once: OnceOption
    undo: Callable[..., Any] | None
    repeatable: bool
    timeout: float | None
    reply: Wording | None
    final: bool
    rejected: Wording | None
    blocked: Wording | None


class Tool(Function):
    """A function that agents and orchestration can call. Outside a run it is just the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        allow: AllowOption = None,
        approval: ApprovalOption = False,
        repeatable: bool = False,
        timeout: float | None = None,
        reply: Wording | None = None,
        rejected: Wording | None = None,
        once: OnceOption = None,
        undo: Callable[..., Any] | None = None,
        blocked: Wording | None = None,
        confirm: Wording | None = None,
        signs_in: bool = False,
        final: bool = True,
    ) -> None:
        super().__init__(function, name=name, description=description, repeatable=repeatable, timeout=timeout)
        names, arguments_of = self._argument_names(), self._signature.with_defaults
        self.policies = policies = approval_policy(approval, names, arguments_of, self.name)
        policies |= effect_policies(self, once, undo)
        policies |= allow_policy(allow, names, arguments_of, self.name)
        policies |= confirm_policy(confirm, names, arguments_of, self.name)
        if signs_in:
            policies[SignsIn] = SignsIn(self._check_quoted)
        if reply is None and not final:
            raise CallboardError(
                f"final=False lets the agent go on after a reply, so {self.name} needs reply=."
            )
        self.is_final = final
        self._reply = None if reply is None else Template(reply, names, self.name)
        self._rejected = None if rejected is None else Template(rejected, names, self.name)
        if blocked is not None:
            render = Template(blocked, names, self.name).render
            policies[IfBlocked] = IfBlocked(
                lambda step, input, refusal: render(refusal, arguments_of(input), Context(step))
            )

    @staticmethod
    def from_schema(
        name: str,
        schema: Mapping[str, Any],
        function: Callable[..., Any],
        *,
        quoted: Iterable[str] = (),
        **options: Unpack[Options],
    ) -> "Tool":
        """A tool whose arguments a JSON schema describes. `function` receives them as keywords."""
        return _SchemaTool(name, schema, function, quoted, options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_in_run.get() and (Approval in self.policies or Confirm in self.policies):
            raise CallboardError(
                f"{self.name} needs somebody's consent, so it was not called. "
                f"In an @node, use `await ctx.call({self.name}, ...)`."
            )
        return self._function(*args, **kwargs)

    def identity(self, input: dict[str, Any]) -> Any:
        is_shown = Approval in self.policies or Confirm in self.policies
        return as_given(input, super().identity(input)) if is_shown else super().identity(input)

    def _check_quoted(self, input: dict[str, Any], said: list[Any]) -> None:
        """Of a tool that signs in. A choice among fixed values is not the user's to spell."""
        fixed = set(choices_in(self.parameters))
        texts = [text for text in texts_in(canonical(getattr(input, "given", input))) if text not in fixed]
        Sources(lambda: [(said, None)], "what the user said").check(texts, Quoted())

    async def reply_if_rejected(self, step: Step, input: dict[str, Any]) -> str | None:
        if self._rejected is None:
            return None
        return await self._rejected.render(None, self._signature.with_defaults(input), Context(step))

    async def conclude(self, step: Step, input: dict[str, Any], result: Any, context: Context[Any]) -> Any:
        if self._reply is not None and step.by_model:
            text = await self._reply.render(result, self._signature.with_defaults(input), context)
            if text is not None:
                step.marks["reply" if self.is_final else "interim"] = text
        is_wanted = Undo in self.policies or ("reply" in step.marks and not reads_back(result))
        if step.by_model and is_wanted:
            mark_exact(step, result, self.output_type)
        return await super().conclude(step, input, result, context)

    async def execute(self, step: Step, input: dict[str, Any]) -> Any:
        if Undo in self.policies and (converts(self.input_types) or not same(picture(input), dict(input))):
            step.intent["exact"] = {name: beside(value, picture(value)) for name, value in input.items()}
        return await super().execute(step, input)


def mark_exact(step: Step, result: Any, kind: Any) -> None:
    """A model is given JSON, from which code may not be able to make the result again."""
    with contextlib.suppress(CallboardError):
        if not same(shown := jsonable(result, "The result"), result) or converts(kind):
            step.marks["exact"] = beside(result, shown)


class _SchemaTool(Tool):
    def __init__(
        self,
        name: str,
        schema: Mapping[str, Any],
        function: Callable[..., Any],
        quoted: Iterable[str],
        options: Options,
    ) -> None:
        self._schema = _checked(name, schema)
        self._quoted = [quoted] if isinstance(quoted, str) else list(quoted)
        if unknown := set(self._quoted) - set(self._argument_names()):
            raise CallboardError(f"{name} has no argument {unknown.pop()!r} to be quoted.")
        options.setdefault("description", self._schema.get("description"))
        super().__init__(function, name=name, **options)

    def _argument_names(self) -> list[str]:
        return list(self._schema["properties"])

    @property
    def defaults(self) -> dict[str, Any]:
        described = self._schema["properties"].items()
        own = {name: value for name, value in super().defaults.items() if name in self._argument_names()}
        return own | {k: one["default"] for k, one in described if isinstance(one, dict) and "default" in one}

    @property
    def parameters(self) -> dict[str, Any]:
        return self._schema

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) == 1 and isinstance(args[0], dict) and not kwargs:
            kwargs, args = next(iter(args)), ()
        try:
            given = dict(zip(self._argument_names()[: len(args)], args, strict=True)) | dict(kwargs)
            return self.parse(jsonable(given, "An argument"), None)
        except ValueError as error:
            raise CallboardError(f"Wrong arguments for {self.name}: {error}") from None

    def parse(self, arguments: dict[str, Any], context: Any) -> dict[str, Any]:
        if problem := schema_problem(arguments, self._schema):
            raise ValueError(problem)
        if isinstance(context, Sources):
            context.check([arguments.get(name) for name in self._quoted], Quoted())
        if self.policies.keys().isdisjoint((Allow, Approval, Confirm)):
            return copy.deepcopy(arguments)
        # A default that a rule or a person is shown must be the one that the function gets.
        missing = {k: v for k, v in self.defaults.items() if v is not None and k not in arguments}
        parsed = Arguments(copy.deepcopy(arguments | missing))
        parsed.given = arguments
        return parsed


def _checked(name: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for

    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise CallboardError(f'The schema of {name} must describe an object: {{"type": "object", ...}}.')
    checked = {"type": "object", "properties": {}, **copy.deepcopy(dict(schema))}
    try:
        validator_for(checked, Draft202012Validator).check_schema(checked)
    except SchemaError as error:
        raise CallboardError(f"The schema of {name} is not valid JSON Schema: {error.message}") from None
    return checked


@overload
def tool(function: Callable[..., Any], /, *, name: str | None = None, **options: Unpack[Options]) -> Tool: ...
@overload
def tool(*, name: str | None = None, **options: Unpack[Options]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, **options: Unpack[Options]
) -> Any:
    """Give a function options. Without any, a plain function is already a tool.

    Args:
        allow: A predicate on `ctx` and the arguments, a `Rule`, or a list. A call that fails one is refused.
        confirm: A format string or function that words a question. The user must say yes to it first.
        signs_in: Its result becomes `ctx.customer`. Its text arguments must be the user's own words.
        approval: True, an `Assign`, or a function of the arguments that gives either: a person must
            approve the call first.
        once: An argument's name, several, or True for all. The app makes one call for each such value, ever.
            False lets a model repeat a guarded tool freely.
        undo: A function of any of the arguments, `result` and `ctx`, which takes a finished call back.
        repeatable: Running it twice does no harm, so after a crash it runs again without asking.
        timeout: Seconds after which the call counts as failed.
        reply: A format string or function that words the final reply from the result.
        final: False says that reply at once, and lets the agent go on.
        rejected: The same, from the arguments, for a call that a person refused to approve.
        blocked: The same for a call that a rule or the function refused. `result` is the refusal's text.
    """
    if function is None:
        return lambda function: Tool(function, name=name, **options)
    return Tool(function, name=name, **options)


class ToolSource(Function):
    """Tools that are known only at run time, such as an MCP server's.

    Running it lists them, as JSON. That is a step like any other, so a replay needs no server.
    """

    @abstractmethod
    def tools(self, listing: Any) -> list[Node]:
        """The tools that a result of its own describes. This must not touch the world."""
