"""The public interface as text. `python -m tests.promises.interface` writes it to interface.txt."""

import dataclasses
import importlib
import inspect
from functools import cached_property
from pathlib import Path
from typing import get_args

import click

from callboard import Agent, Node, Runner
from callboard.cli import cli
from callboard.models import load_model
from callboard.models.options import Options as ModelOptions
from callboard.web import create_app

PINNED = Path(__file__).with_name("interface.txt")
MODULES = [
    *("evaluation", "guardrails", "limits", "memory", "models", "patterns", "people", "routing", "sop"),
    *("tables", "telemetry", "testing", "toolbox", "web"),
]
ONLY_GIVEN = ("Context", "Memories", "Node")  # users never construct these


def signature(function):
    """Names, kinds and simple defaults. Annotations are left out, since widening one breaks nobody."""

    def bare(parameter):
        is_simple = parameter.default is parameter.empty or isinstance(
            parameter.default, str | float | int | None
        )
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_simple else ...)

    parameters = inspect.signature(function).parameters.values()
    kept = [bare(one) for one in parameters if one.name != "self" and not one.name.startswith("_")]
    return str(inspect.Signature(kept)).replace("Ellipsis", "...")


def members(name, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    yield from (f"{name}.{field}" for field in getattr(kind, "model_fields", fields) if field[0] != "_")
    for base in kind.__mro__:
        for member, value in vars(base).items() if base.__module__.startswith("callboard") else ():
            # How the runtime runs a node is its own affair.
            if member[0] == "_" or (
                issubclass(kind, Node) and not isinstance(value, staticmethod | classmethod)
            ):
                continue
            if isinstance(value, property | cached_property):
                yield f"{name}.{member}"
            elif inspect.isroutine(found := getattr(kind, member)):
                yield f"{name}.{member}{signature(found)}"


def options(value):
    """The names that its `**options` takes."""
    if value is load_model:
        return [field.name for field in dataclasses.fields(ModelOptions)]
    unpacked = get_args(inspect.get_annotations(value).get("options")) if inspect.isfunction(value) else ()
    return unpacked[0].__annotations__ if unpacked else ()


def names():
    for module in ["callboard", *(f"callboard.{name}" for name in MODULES)]:
        for short in importlib.import_module(module).__all__:
            name, value = f"{module}.{short}", getattr(importlib.import_module(module), short)
            if hasattr(value, "model_rebuild"):  # or its signature would depend on whether it was used yet
                value.model_rebuild()
            is_error = inspect.isclass(value) and issubclass(value, BaseException)
            is_made = inspect.isroutine(value) or (inspect.isclass(value) and short not in ONLY_GIVEN)
            yield name + (signature(value) if is_made and not is_error else "")
            if inspect.isclass(value):
                yield from members(name, value)
            yield from (f"{name}(**{option})" for option in options(value))


def flags():
    context = click.Context(cli)
    for name in cli.list_commands(context):
        parameters = cli.get_command(context, name).params
        arguments = [
            p.name if p.required else f"[{p.name}]" for p in parameters if isinstance(p, click.Argument)
        ]
        yield " ".join(["$ callboard", name, *arguments])
        for option in (p for p in parameters if isinstance(p, click.Option)):
            yield from (f"$ callboard {name} {flag}" for flag in [*option.opts, *option.secondary_opts])


def routes():
    described = create_app(Runner(Agent("any"), store="memory")).openapi()
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            yield f"HTTP {method.upper()} {path}"
            for one in operation.get("parameters", []):
                if one["in"] != "path":
                    yield f"HTTP {method.upper()} {path} {one['in']} {one['name']}"
    for name, schema in described["components"]["schemas"].items():
        yield f"JSON {name}: {' '.join(schema.get('properties', ()))}".strip()


def interface():
    return sorted({*names(), *flags(), *routes()})


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n", encoding="utf-8")
