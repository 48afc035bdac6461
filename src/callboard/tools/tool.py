"""Tools: functions with the options that matter when a model calls them."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, Unpack, overload

from callboard.core.answers import schema_problem
from callboard.core.context import Context
from callboard.core.errors import CallboardError
from callboard.core.function import Approval, Function
from callboard.core.step import Step
from callboard.core.values import jsonable
from callboard.tools.quoted import Quoted, Sources
from callboard.tools.template import Template, Wording


class Options(TypedDict, total=False):
    description: str | None
    allow: Callable[..., Any] | None
    approval: Approval
    repeatable: bool
    timeout: float | None
    reply: Wording | None
    rejected: Wording | None


class Tool(Function):
    """A function that agents and orchestration can call. Calling it directly just calls the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        allow: Callable[..., Any] | None = None,
        approval: Approval = False,
        repeatable: bool = False,
        timeout: float | None = None,
        reply: Wording | None = None,
        rejected: Wording | None = None,
    ) -> None:
        super().__init__(
            function,
            name=name,
            description=description,
            allow=allow,
            approval=approval,
            repeatable=repeatable,
            timeout=timeout,
        )
        self._reply = None if reply is None else Template(reply, self._argument_names(), self.name)
        self._rejected = None if rejected is None else Template(rejected, self._argument_names(), self.name)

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

    async def reply_if_rejected(self, step: Step, input: dict[str, Any]) -> str | None:
        if self._rejected is None:
            return None
        return await self._rejected.render(None, self._signature.with_defaults(input), Context(step))

    async def _conclude(self, step: Step, input: dict[str, Any], result: Any, context: Context[Any]) -> Any:
        if self._reply is not None and step.by_model:
            text = await self._reply.render(result, self._signature.with_defaults(input), context)
            if text is not None:
                step.extra["reply"] = text
        return await super()._conclude(step, input, result, context)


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
        allow: A predicate on `ctx` and the arguments. A call that fails it is refused.
        approval: True, an `Assign`, or a function of the arguments that gives either: a person must
            approve the call first.
        repeatable: Running it twice does no harm, so after a crash it runs again without asking.
        timeout: Seconds after which the call counts as failed.
        reply: A format string or function that words the final reply from the result.
        rejected: The same, from the arguments, for a call that a person refused to approve.
    """
    if function is None:
        return lambda function: Tool(function, name=name, **options)
    return Tool(function, name=name, **options)
