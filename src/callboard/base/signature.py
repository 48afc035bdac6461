"""A function's parameters as one Pydantic model, which gives both their schema and their validation."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from callboard.base.annotations import admit_typed_dicts
from callboard.base.errors import CallboardError
from callboard.base.values import adapter, clip, explain, validated


class BaseContext:
    """Marks a parameter that the runtime fills in, and that callers and models never see."""


class _WithoutTitles(GenerateJsonSchema):
    """Titles only repeat the names, and every token of a schema is paid for on every call."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(annotation: Any) -> dict[str, Any]:
    schema = adapter(annotation).json_schema(schema_generator=_WithoutTitles)
    for part in (schema, *schema.get("$defs", {}).values()):
        part.pop("title", None)
    return schema


def schema_problem(value: Any, schema: dict[str, Any]) -> str | None:
    """What keeps a JSON value from fitting a JSON schema, if anything does."""
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry

    # An empty registry: a $ref must never make us fetch a URL.
    kind = validator_for(schema, Draft202012Validator)
    error = best_match(kind(schema, registry=Registry(), format_checker=FormatChecker()).iter_errors(value))
    if error is None:
        return None
    place = ".".join(map(str, error.absolute_path))
    return clip(f"{place}: {error.message}" if place else error.message, 300)


class Arguments(dict[str, Any]):
    given: Mapping[str, Any] = types.MappingProxyType({})  # as the caller gave them, before validation
    generated: frozenset[str] = frozenset()  # those that a default factory made, and the caller did not give


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        layers = _layers(function)
        self._function, self._target = function, layers[-1]
        names = (getattr(one, "__name__", None) for one in (function, *layers))
        self.name: str = next(filter(None, names), type(self._target).__name__)
        self._own_doc = next((one.__doc__ for one in layers[:-1] if vars(one).get("__doc__")), None)
        self.context_name: str | None = None
        self.takes_extra = False
        self._parameters: dict[str, inspect.Parameter] = {}
        self._positional_only: list[str] = []
        fixed = {name for one in layers[:-1] for name in one.keywords}
        parameters = _parameters(layers)
        hints = _hints(self._target, self.name, {"return", *parameters} - fixed)
        self.returns = hints.get("return", Any)
        for name, parameter in parameters.items():
            if name in fixed:
                continue
            hint = hints.get(name, Any)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional_only.append(name)
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_extra = True
            elif _is_context(hint) or (name == "ctx" and name not in hints):
                self.context_name = name
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                self._parameters[name] = parameter.replace(annotation=hint)
        self.names = list(self._parameters)
        self.types = {name: parameter.annotation for name, parameter in self._parameters.items()}
        if self.names[:1] == ["self"]:
            raise CallboardError(f"{self.name} is a method. Pass it bound, as in tool(shop.{self.name}).")
        self._required = [name for name, p in self._parameters.items() if p.default is p.empty]

    @functools.cached_property
    def _docstring(self) -> Any:
        import docstring_parser

        return docstring_parser.parse(self._own_doc or inspect.getdoc(self._target) or "")

    @property
    def description(self) -> str:
        return str(self._docstring.description or "").strip()

    @functools.cached_property
    def _model(self) -> type[BaseModel]:
        # Fields go by alias, so that a parameter may be called `schema`, `json` or `_id`.
        fields: dict[str, Any] = {}
        for index, (name, parameter) in enumerate(self._parameters.items()):
            hint, default = parameter.annotation, parameter.default
            if isinstance(default, FieldInfo):
                hint, default = Annotated[hint, default], parameter.empty
            admit_typed_dicts(hint)
            hint = Annotated[hint, Field(alias=name)]
            fields[f"p{index}"] = hint if default is parameter.empty else (hint, default)
        config = ConfigDict(arbitrary_types_allowed=True, extra="allow" if self.takes_extra else "forbid")
        return create_model(self.name, __config__=config, **fields)

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        try:
            schema = schema_of(self._model)
        except PydanticUserError as error:
            raise CallboardError(
                f"A model cannot call {self.name}, because a parameter has no JSON schema "
                f"({error.message.splitlines()[0]}). Pass such objects through ctx.deps."
            ) from error
        for documented in self._docstring.params:
            if documented.arg_name in schema["properties"] and documented.description:
                schema["properties"][documented.arg_name].setdefault("description", documented.description)
        return schema

    def validate(self, arguments: Mapping[str, Any], context: Any = None) -> dict[str, Any]:
        """The arguments that were given, converted to their types. Raises `ValidationError`."""
        model = self._model
        parsed = validated(
            dict(arguments),
            lambda given: model.model_validate(given, context=context),
            lambda text: model.model_validate_json(text, context=context),
        )
        bound = Arguments()
        for index, (name, parameter) in enumerate(self._parameters.items()):
            if name in arguments or isinstance(parameter.default, FieldInfo):
                bound[name] = getattr(parsed, f"p{index}")
        if self.takes_extra:
            bound.update(parsed.model_extra or {})
        bound.given = arguments
        if self.generated:
            bound.generated = self.generated.difference(arguments)
        return bound

    @functools.cached_property
    def fields(self) -> dict[str, FieldInfo]:
        return {field.alias or "": field for field in self._model.model_fields.values()}

    @functools.cached_property
    def generated(self) -> frozenset[str]:
        return frozenset(name for name, field in self.fields.items() if field.default_factory)

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The plain ones."""
        return {
            name: f.default for name, f in self.fields.items() if not (f.is_required() or f.default_factory)
        }

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) == 1 and not kwargs:
            # A node has one input. It is dropped if there is no parameter, and spread if there are several.
            if not self.names and not self.takes_extra:
                args = ()
            elif isinstance(args[0], dict) and (len(self._required) > 1 or not self.names):
                kwargs, args = next(iter(args)), ()
        given = dict(zip(self.names, args, strict=False))
        if len(args) > len(given) or given.keys() & kwargs.keys():
            raise CallboardError(f"Too many arguments for {self.name}({', '.join(self.names)}).")
        try:
            return self.validate(given | dict(kwargs))
        except ValidationError as error:
            raise CallboardError(f"Wrong arguments for {self.name}: {explain(error)}") from None

    def trusting(self, names: Iterable[str]) -> "Signature":
        """One that takes these arguments as they are."""
        twin = Signature(self._function)
        for name in twin._parameters.keys() & set(names):
            twin._parameters[name] = twin._parameters[name].replace(annotation=Any)
        return twin

    def with_defaults(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: p.default for name, p in self._parameters.items()} | dict(arguments)

    def apply(self, function: Callable[..., Any], arguments: Mapping[str, Any], context: Any) -> Any:
        """`function` with its arguments and context, ready to be called."""
        values = dict(arguments) | ({self.context_name: context} if self.context_name else {})
        leading = [values.pop(name) for name in self._positional_only if name in values]
        return functools.partial(function, *leading, **values)


def _layers(function: Any) -> list[Any]:
    """Any partials, outermost first, and then the function inside them."""
    inner = inspect.unwrap(function, stop=lambda one: isinstance(one, functools.partial))
    return [inner, *_layers(inner.func)] if isinstance(inner, functools.partial) else [function]


def innermost(function: Any) -> Any:
    """What is left without partials and decorators."""
    return inspect.unwrap(_layers(function)[-1])


def _parameters(layers: list[Any]) -> Mapping[str, inspect.Parameter]:
    function = layers[-1]
    for one in reversed(layers[:-1]):  # anew, since `update_wrapper` hides the arguments that one has fixed
        function = functools.partial(function, *one.args, **one.keywords)
    try:
        return inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return {"value": inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY)}


def _hints(target: Any, name: str, wanted: Collection[str]) -> dict[str, Any]:
    if inspect.isclass(target):
        return _hints(target.__init__, name, wanted) | {"return": target}
    if not inspect.isroutine(function := inspect.unwrap(target)):
        function = inspect.unwrap(function.__call__)
    hints: dict[str, Any] = {}
    for parameter, hint in getattr(function, "__annotations__", {}).items():
        if parameter not in wanted:
            continue
        # One at a time, so that a Context imported only for type checking is still recognised.
        holder = types.SimpleNamespace(__annotations__={parameter: hint})
        try:
            hints |= typing.get_type_hints(holder, _namespace(function), include_extras=True)
        except NameError as error:
            if error.name not in ("Context", "callboard"):
                raise CallboardError(
                    f"Cannot read the type of {parameter!r} in {name}: {error}. "
                    "Define or import that type at the top level of its module."
                ) from None
            hints[parameter] = BaseContext
    return hints


def _namespace(function: Any) -> dict[str, Any]:
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            enclosed[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return {**function.__globals__, **enclosed} if enclosed else dict(function.__globals__)


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from names_in(inner)


def _is_context(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType, Annotated):
        return any(map(_is_context, typing.get_args(hint)))
    return inspect.isclass(origin or hint) and issubclass(origin or hint, BaseContext)
