"""Finding the app that a command names."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import callboard
from callboard.base.errors import CallboardError
from callboard.core.node import Node
from callboard.journal.budget import Budget
from callboard.journal.failures import describe
from callboard.runner import Runner
from callboard.sop import SOP
from callboard.stores import Location

_LIBRARY = Path(callboard.__file__).parent
EXAMPLES = _LIBRARY / "examples"
_PACKAGE = "callboard_app"


@dataclass(frozen=True)
class LoadedApp:
    """A root, with what its module defines beside it."""

    root: Node | Callable[..., Any]
    module: ModuleType

    @property
    def deps(self) -> Any:
        return getattr(self.module, "deps", None)

    @property
    def budget(self) -> Budget | None:
        budget = getattr(self.module, "budget", None)
        return budget if isinstance(budget, Budget) else None

    def files_named(self, message: str) -> list[str]:
        """The file that the operator's own message names, if the app lists its kind in `attach_suffixes`."""
        path = os.path.expanduser(message.strip())
        is_taken = path.lower().endswith(tuple(getattr(self.module, "attach_suffixes", ())))
        return [path] if is_taken and os.path.isfile(path) else []

    def model(self, given: str | None) -> str | None:
        """A bundled example runs with no model named."""
        is_bundled = self.module.__name__.startswith("callboard.examples.")
        return given or ("local:" if is_bundled and not os.environ.get("CALLBOARD_MODEL") else None)


def example_names() -> list[str]:
    return sorted(path.parent.name for path in EXAMPLES.glob("*/agent.py"))


def load_app(spec: str) -> LoadedApp:
    target, _, attribute = spec.rpartition(":")
    if not target or not attribute.isidentifier() or os.path.exists(spec):
        target, attribute = spec, ""
    file = _file_in(Path(target))
    is_bundled = file is None and target in example_names()
    if file is None and not is_bundled and (not attribute or not target.replace(".", "_").isidentifier()):
        found = "That folder has no agent.py" if os.path.isdir(target) else f"There is no app at {spec!r}"
        raise CallboardError(
            f"{found}. Name a Python file or a folder that defines root_agent, module:name, an SOP file, "
            f"or a bundled example ({', '.join(example_names())})."
        )
    try:
        if file is not None and file.suffix.lower() in (".yaml", ".yml"):
            beside = file.resolve().with_name("actions.py")
            module = _import_file(beside) if beside.is_file() else ModuleType("actions")
            vars(module)["root_agent"] = SOP.from_file(file, actions=module)
        elif file is not None:
            module = _import_file(file.resolve())
        else:
            sys.path.insert(0, os.getcwd())
            module = importlib.import_module(f"callboard.examples.{target}.agent" if is_bundled else target)
    except (Exception, SystemExit) as error:
        raise CallboardError(f"Cannot load {spec}: {_describe(error)}") from error
    attribute = attribute or "root_agent"
    root = getattr(module, attribute, None)
    if not isinstance(root, Node) and not callable(root):
        nodes = [name for name, value in vars(module).items() if isinstance(value, Node)]
        hint = f" To run another of its nodes, write {target}:{nodes[-1]}." if nodes else ""
        raise CallboardError(f"{target} has no agent, node or function named {attribute}.{hint}")
    return LoadedApp(root, module)


def open_runner(app: str | LoadedApp, *, store: Location, model: str | None = None, **options: Any) -> Runner:
    """A runner with what the app's module and the environment set, unless `options` say otherwise."""
    app = load_app(app) if isinstance(app, str) else app
    own: dict[str, Any] = {
        "deps": app.deps,
        "budget": app.budget,
        "notify": getattr(app.module, "notifier", None),
        "temporal": os.environ.get("CALLBOARD_TEMPORAL") or None,
    }
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        from callboard.telemetry import telemetry_for_commands

        own["telemetry"] = telemetry_for_commands()
    given = {name: value for name, value in options.items() if value is not None}
    return Runner(app.root, store=store, model=app.model(model), **own | given)


def _file_in(path: Path) -> Path | None:
    return next(
        (file for file in (path, path / "agent.py", path / "__init__.py") if os.path.isfile(file)), None
    )


def _import_file(file: Path) -> ModuleType:
    """Its folder becomes a package and joins the path, so that both ways of importing a neighbour work."""
    sys.path.insert(0, str(file.parent))
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    package.__path__ = [str(file.parent)]
    name = f"{_PACKAGE}.{file.stem.replace('.', '_')}"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=str(file)))
    module.__file__ = str(file)
    sys.modules[name] = module
    loader.exec_module(module)
    return module


def _describe(error: BaseException) -> str:
    """The error, and the last line of the user's own code on the way to it."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    text = describe(error)
    elsewhere = ("<", str(_LIBRARY), sys.prefix, sys.base_prefix + os.sep + "lib")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(elsewhere)]
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else text
