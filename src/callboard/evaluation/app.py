"""An app under evaluation, and what can be known about it before it runs."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from callboard.agents.agent import Agent, check_models
from callboard.base.options import closest
from callboard.base.values import canonical, digest
from callboard.core.function import FromFunction, Function, Orchestration, as_node
from callboard.core.node import Node
from callboard.host import Host
from callboard.journal.budget import Budget
from callboard.models import Model, load_model
from callboard.outline.parts import ITSELF, START, walk_all
from callboard.sop.procedure import SOP
from callboard.stores import open_store


@dataclass(frozen=True)
class App:
    """A root with what its `Runner` would be given. Where none of that is needed, the root alone will do."""

    root: Node | Callable[..., Any]
    _: KW_ONLY
    name: str | None = None
    model: Model | str | None = None
    deps: Any = None
    budget: Budget | None = None


class Subject:
    def __init__(self, app: App | Node | Callable[..., Any]) -> None:
        self.app = app = app if isinstance(app, App) else App(app)
        self.root = as_node(app.root)
        self.name = app.name or self.root.name
        self.model = None if app.model is None else load_model(app.model)
        self._parts = list(walk_all(self.root))
        self.nodes = [node for node, _ in self._parts]
        # A workflow or a procedure may give a node another name.
        named = [
            (name, o.parts[key]) for _, o in self._parts for key, name in o.names.items() if key in o.parts
        ]
        named += [(node.name, node) for node in self.nodes]
        self.names = {name for name, _ in named}
        self.functions = [(name, node) for name, node in named if isinstance(node, Function)]
        states = [node._definition["states"] for node in self.nodes if isinstance(node, SOP)]
        self.states = set(self.root._definition["states"]) if isinstance(self.root, SOP) else set()
        self.events = {name for each in states for state in each.values() for name in state.get("events", ())}
        # Code may call what no reading of its source can find.
        self.may_hide_names = any(isinstance(node, Orchestration) for node in self.nodes)
        self._agents = [node for node in self.nodes if isinstance(node, Agent)]

    @cached_property
    def destinations(self) -> set[str]:
        """The names of the nodes to which a model or a route may send an input."""
        found = {node.name for agent in self._agents for node in (*agent.sub_agents, *agent.parts())}
        for _, outline in self._parts:
            for source, target, label in outline.arrows:
                if label and source not in (ITSELF, START) and target in outline.parts:
                    found.add(outline.names.get(target, outline.parts[target].name))
        return found

    @cached_property
    def model_names(self) -> list[str]:
        own = (agent._model for agent in self._agents)
        names = [model.name for model in (self.model, *own) if model is not None]
        return list(dict.fromkeys(names or filter(None, [os.environ.get("CALLBOARD_MODEL")])))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with most edits, so that results from before one are not mixed with those from after."""
        parts = [[node.name, node.description, _wording(node)] for node in self.nodes]
        return digest(parts, self.model_names, canonical(self.app.budget))

    def check_models(self, needs_price: bool) -> None:
        if isinstance(self.root, Agent):
            check_models(self.root, self.model, needs_price)
        elif self._agents and not self.model_names:
            self._agents[0]._choose_model(None)

    @cached_property
    def _intake(self) -> Host:
        return Host(self.root, open_store("memory"))  # never opened

    def fitted(self, value: Any) -> Any:
        return self._intake.fitted(value)


def nearest(name: str, known: Iterable[str]) -> str | None:
    return closest(name, known, 0.75)


def suggestion(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    if near := nearest(name, names):
        return f"Did you mean {near!r}?"
    return f"There are: {', '.join(names[:30]) or 'none'}."


def _wording(node: Node) -> str:
    if isinstance(node, SOP):
        return node._version
    text = node._signature._target if isinstance(node, FromFunction) else getattr(node, "instruction", "")
    if isinstance(text, str):
        return text
    try:
        return digest(Path(inspect.getfile(inspect.unwrap(text))).read_bytes().hex())
    except (OSError, TypeError):
        return ""
