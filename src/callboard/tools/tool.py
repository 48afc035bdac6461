"""Tools: functions with the options that matter when a model calls them."""

import copy
import logging
import string
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, Unpack, overload

from callboard.base.errors import CallboardError
from callboard.base.threads import Callback
from callboard.base.values import canonical, jsonable
from callboard.core.context import Context
from callboard.core.function import Function
from callboard.core.node import Node
from callboard.core.requests import schema_problem
from callboard.core.step import Step
from callboard.policies.approval import Approval, ApprovalOption, approval_policy
from callboard.policies.effects.identity import OnceOption, effect_policies
from callboard.policies.rules import AllowOption, IfBlocked, allow_policy
from callboard.tools.quoted import Quoted, Sources

log = logging.getLogger("callboard")
Wording = str | Callable[..., Any]


class Template:
    """A final reply made by code, so that no model has to word it.

    It is a format string over the arguments, `result` and its fields; or a function of those and `ctx`.
    """

    def __init__(self, wording: Wording, names: Iterable[str], owner: str) -> None:
        if not isinstance(wording, str) and not callable(wording):
            raise CallboardError(f"The reply of {owner} must be a format string or a function.")
        try:
            list(string.Formatter().parse(wording if isinstance(wording, str) else ""))
        except ValueError as error:
            raise CallboardError(
                f"The reply of {owner} is not a valid format string ({error}). Write a plain brace twice."
            ) from None
        self._owner = owner
        self._wording = (
            wording
            if isinstance(wording, str)
            else Callback(wording, names, "result", f"The reply of {owner}")
        )

    async def render(self, result: Any, arguments: Mapping[str, Any], context: Context[Any]) -> str | None:
        """None leaves the wording to the model."""
        try:
            if isinstance(self._wording, str):
                fields = jsonable(result, "The result")
                fields = fields if isinstance(fields, dict) else {}
                return self._wording.format_map({**arguments, "result": result, **fields})
            text = await self._wording(arguments, result=result, ctx=context)
        except Exception as error:
            # The work is done, and a broken template must not make it look as if it had failed.
            log.warning("The reply of %s failed (%r), so the model words it.", self._owner, error)
            return None
        return None if text is None else str(text)


class Options(TypedDict, total=False):
    description: str | None
    allow: AllowOption
    approval: ApprovalOption
    once: OnceOption
    undo: Callable[..., Any] | None
    repeatable: bool
    timeout: float | None
    reply: Wording | None
    rejected: Wording | None
    blocked: Wording | None


class Tool(Function):
    """A function that agents and orchestration can call. Calling it directly just calls the function."""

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
    ) -> None:
        super().__init__(function, name=name, description=description, repeatable=repeatable, timeout=timeout)
        names, arguments_of = self._argument_names(), self._signature.with_defaults
        self.policies = policies = approval_policy(approval, names, arguments_of, self.name)
        policies |= effect_policies(self, once, undo)
        policies |= allow_policy(allow, names, arguments_of, self.name)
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
        return self._function(*args, **kwargs)

    def identity(self, input: dict[str, Any]) -> Any:
        """Where a validator makes something else of the same call, its approver is simply asked again."""
        validated, given = super().identity(input), getattr(input, "given", input)
        return given if Approval in self.policies and canonical(given) != canonical(validated) else validated

    async def reply_if_rejected(self, step: Step, input: dict[str, Any]) -> str | None:
        if self._rejected is None:
            return None
        return await self._rejected.render(None, self._signature.with_defaults(input), Context(step))

    async def conclude(self, step: Step, input: dict[str, Any], result: Any, context: Context[Any]) -> Any:
        if self._reply is not None and step.by_model:
            text = await self._reply.render(result, self._signature.with_defaults(input), context)
            if text is not None:
                step.marks["reply"] = text
        return await super().conclude(step, input, result, context)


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
        return {name: one["default"] for name, one in described if isinstance(one, dict) and "default" in one}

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
        return copy.deepcopy(arguments)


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
        approval: True, an `Assign`, or a function of the arguments that gives either: a person must
            approve the call first.
        once: An argument's name, several, or True for all. The app makes one call for each such value, ever.
            False lets a model repeat a guarded tool freely.
        undo: A function of any of the arguments, `result` and `ctx`, which takes a finished call back.
        repeatable: Running it twice does no harm, so after a crash it runs again without asking.
        timeout: Seconds after which the call counts as failed.
        reply: A format string or function that words the final reply from the result.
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
