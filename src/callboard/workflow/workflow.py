"""The definition of a workflow."""

from collections.abc import Sequence
from typing import Any

from callboard.core.context import Target
from callboard.core.function import as_node
from callboard.core.node import check_name, preview
from callboard.core.step import Step
from callboard.outline.parts import END, START, Composite, Outline
from callboard.outline.types import KnownTypes, shared_input
from callboard.policies.effects.changed_code import Steps
from callboard.workflow.checks import Flow, faults, outline, refuse
from callboard.workflow.graph import Edges, Graph, Placed
from callboard.workflow.schedule import Schedule


class Workflow(Composite):
    """Steps joined by edges, checked when it is built.

    An edge is a chain such as `("START", a, b)`, in which each output is the next input. In place of one
    step it may hold a tuple of steps that run side by side, a `Join`, or a dict from routes to steps, where
    "DEFAULT" takes any other route and "END" finishes.
    """

    kind = "workflow"

    def __init__(self, name: str, edges: Sequence[Sequence[Any]], *, description: str = "") -> None:
        self._graph = graph = Graph(Edges(check_name(name), edges))
        known = KnownTypes(placed.node for placed in graph.steps.values())
        flow = Flow(graph, known)
        refuse(name, faults(graph, flow))
        self._nodes = {key: known.lend_to(placed.node) for key, placed in graph.steps.items()}
        firsts = [link.target for link in graph.leaving[START]]
        only_steps = END not in firsts and graph.joins.keys().isdisjoint(firsts)
        takes = shared_input(graph.steps[first].node for first in firsts) if only_steps else Any
        super().__init__(name, description, takes, flow.output(name))
        self.policies = {Steps: Steps(tuple(self._nodes))}

    @staticmethod
    def step(
        node: Target,
        *,
        name: str | None = None,
        retries: int = 0,
        backoff: float = 1.0,
        timeout: float | None = None,
        on_error: Any = None,
        max_visits: int | None = None,
    ) -> Placed:
        """Give a step options. Use the result in one edge; the others may name it or the bare node.

        Args:
            name: Another name, which lets one node stand at several places.
            retries: Further tries after a failure.
            backoff: Seconds before the first retry. It doubles each time.
            timeout: Seconds that a try may run, not counting waits for people or timers.
            on_error: Where a `Failure` goes when the last try fails, or the visits run out.
            max_visits: How often the step may run in all. Every loop needs a step that has this.
        """
        inner = as_node(node)
        name = inner.name if name is None else name
        return Placed(inner, name, retries, backoff, timeout, on_error, max_visits)

    def outline(self) -> Outline:
        return outline(self._graph)

    async def execute(self, step: Step, input: Any) -> Any:
        scope = await step.enter(input=preview(input))
        shown = self.converted(input) if self._only_checks else input
        return await Schedule(self._graph, self._nodes, step, scope).run(input, shown)
