"""An app as boxes and arrows, with the way that one run took through it."""

from collections.abc import Iterator
from typing import Any

from callboard.core.node import Node
from callboard.journal.entries import node_name
from callboard.journal.records import Run
from callboard.journal.store import Store
from callboard.outline.parts import END, ITSELF, START, Outline, outline_of
from callboard.sop import SOP
from callboard.sop.checks import arrows
from callboard.trace import Span, flat_spans
from callboard.web.shapes import Graph, GraphEdge, GraphNode

_MOST_PATHS = 20
_FIRST = -1  # a time before any step's


async def graph_of(root: Node, store: Store, run: Run | None) -> Graph:
    spans = flat_spans(await store.entries(run.id)) if run else []
    drawing = _Drawing(spans)
    visits = [span for _, span in spans if run and span.path == run.root]
    drawing.add(root, root.name, "", None, visits, scopes=visits, above=())
    return Graph(nodes=drawing.nodes, edges=drawing.edges)


class _Drawing:
    def __init__(self, spans: list[tuple[str, Span]]) -> None:
        self.nodes: list[GraphNode] = []
        self.edges: list[GraphEdge] = []
        self._order = {span.path: number for number, (_, span) in enumerate(spans)}
        self._names = _node_names(spans)
        self._inside: dict[str, list[Span]] = {}
        for scope, span in spans:
            self._inside.setdefault(scope, []).append(span)

    def add(
        self,
        node: Node,
        name: str,
        note: str,
        frame: str | None,
        visits: list[Span],
        scopes: list[Span],
        above: tuple[Node, ...],
    ) -> str:
        """`scopes` hold the node's steps: its visits, except that a chat sub-agent works in its leader's."""
        if isinstance(node, SOP):
            return self._add_states(
                node, self._box(name, node.kind, frame, note, visits, is_frame=True), visits
            )
        outline = Outline() if node in above else outline_of(node)  # or else it calls itself
        is_frame = any(source == START for source, _, _ in outline.arrows)
        note = ", ".join(filter(None, [outline.caption, note]))
        ids = {ITSELF: self._box(name, node.kind, frame, note, visits, is_frame)}
        frame = ids[ITSELF] if is_frame else frame
        names = {key: outline.names.get(key, part.name) for key, part in outline.parts.items()}
        wanted = {*names.values(), *(part.name for part in outline.parts.values())}
        steps = [step for scope in scopes for step in self._steps_in(scope, wanted)]
        members = getattr(node, "sub_agents", ())
        # When each end of an arrow was visited, as places in the order of the run's steps.
        times = {end: [_FIRST] if visits else [] for end in (ITSELF, START)}
        for key, part in outline.parts.items():
            speaks = getattr(part, "mode", "") == "chat" and part in members
            own = self._visits_among(steps, names[key], speaks)
            has_label = list(names.values()).count(names[key]) == 1 and part.name not in names.values()
            if has_label and not own:  # it is drawn under a label, and its steps go by its own name
                own = self._visits_among(steps, part.name, speaks)
            times[key] = [self._order[step.path] for step in own]
            within = scopes if speaks and own else own
            ids[key] = self.add(
                part, names[key], outline.notes.get(key, ""), frame, own, within, (*above, node)
            )
        times[END] = [len(self._order)] if any(visit.status == "finished" for visit in visits) else []
        first = len(self.edges)
        self._connect(outline, ids, times, frame)
        if loops := self._planning_loops(scopes):
            for edge in self.edges[first:]:
                edge["taken"] = loops.get(edge["label"].partition(",")[0], edge["taken"])
        return ids[ITSELF]

    def _planning_loops(self, scopes: list[Span]) -> dict[str, bool]:
        """A manager is also called to mend a plan and to sum up, so its visits do not tell the way back."""
        loops: dict[str, bool] = {}
        for scope in scopes:
            steps = self._inside.get(scope.path, [])
            kinds = [step.type for step in steps]
            if "plan" in kinds:
                answers = [request.get("answer", {}) for step in steps for request in step.requests]
                sent_back = any(a.get("value") is False and a.get("reason") for a in answers)
                replanned = "work" in kinds and "plan" in kinds[kinds.index("work") :]
                loops = {
                    "feedback": sent_back or loops.get("feedback", False),
                    "replan": replanned or loops.get("replan", False),
                }
        return loops

    def _connect(
        self, outline: Outline, ids: dict[str, str], times: dict[str, list[int]], frame: str | None
    ) -> None:
        sources: dict[str, list[str]] = {}
        for source, target, _ in outline.arrows:
            sources.setdefault(source, [])
            sources.setdefault(target, []).append(source)
        junctions = [end for end in sources if end not in times]
        for end in junctions:  # a junction takes no step: it is passed once those before it have been
            times[end] = [time for source in sources[end] for time in times.get(source, [])]
        for end in [end for end in sources if end not in ids]:
            kind = {START: "start", END: "end"}.get(end, "junction")
            ids[end] = self._box(end, kind, frame, "", [])
            self.nodes[-1]["status"] = "finished" if times[end] else None
        for source, target, label in outline.arrows:
            taken = bool(times[source] and times[target])
            if taken and source != ITSELF and target not in (*junctions, END) and len(sources[target]) > 1:
                # Of several ways in, it came by the one that was visited last before it.
                ways = [(time, way) for way in sources[target] for time in times[way]]
                latest = (max((w for w in ways if w[0] < at), default=(0, ""))[1] for at in times[target])
                taken = source in latest
            self.edges.append(GraphEdge(source=ids[source], target=ids[target], label=label, taken=taken))

    def _add_states(self, sop: SOP, frame: str, visits: list[Span]) -> str:
        moves = [step for visit in visits for step in self._inside.get(visit.path, []) if step.type == "move"]
        done = [(move, move.data["output"]) for move in moves if move.status == "finished"]
        states, ids = sop._definition["states"], {}
        start = self._box(START, "start", frame, "", visits)
        self.nodes[-1]["status"] = "finished" if visits else None
        for name, state in states.items():
            arrivals = [move for move, row in done if row["to"] == name and not row.get("stays")]
            ids[name] = self._box(name, "state", frame, "final" if "final" in state else "", arrivals)
            if done and done[-1][1]["to"] == name and visits[-1].status != "finished":
                self.nodes[-1]["status"] = "failed" if visits[-1].status == "failed" else "waiting"
        first = ids[sop._definition["initial"]]
        self.edges.append(GraphEdge(source=start, target=first, label="", taken=bool(done)))
        made = {(row["from"], row["to"], _rule(row), row.get("guard")) for _, row in done}
        for name, state in states.items():
            ways = [(arrow, arrow.way.get("to", name)) for arrow in arrows(state)]
            for arrow, target in ways:
                rules = {(rule, guard) for source, to, rule, guard in made if (source, to) == (name, target)}
                has_twin = sum(other == target for _, other in ways) > 1
                own = ((arrow.trigger or "next").split()[-1], arrow.way.get("when"))
                label = arrow.trigger or arrow.way.get("when", "")
                taken = own in rules if has_twin else bool(rules)
                self.edges.append(GraphEdge(source=ids[name], target=ids[target], label=label, taken=taken))
        return frame

    def _steps_in(self, scope: Span, wanted: set[str]) -> Iterator[Span]:
        """Looking through the steps that only group others, such as a `parallel`."""
        for step in self._inside.get(scope.path, []):
            is_wanted = self._names[step.path] in wanted and step.type != "parallel"
            if is_wanted or step.path not in self._inside:
                yield step
            else:
                yield from self._steps_in(step, wanted)

    def _visits_among(self, steps: list[Span], name: str, speaks: bool) -> list[Span]:
        """A chat sub-agent, which `speaks`, takes no step of its own, so its model calls count."""
        if speaks:
            return [step for step in steps if step.type == "model" and step.data.get("agent") == name]
        named = (step for step in steps if self._names[step.path] == name)
        return [step for step in named if step.type not in ("model", "message")]

    def _box(
        self, name: str, kind: str, frame: str | None, note: str, visits: list[Span], is_frame: bool = False
    ) -> str:
        box = GraphNode(
            id=f"n{len(self.nodes)}",
            name=name,
            kind=kind,
            parent=frame,
            frame=is_frame,
            note=note,
            status=visits[-1].status if visits else None,
            visits=len(visits),
            steps=[visit.path for visit in visits[:_MOST_PATHS]],
        )
        self.nodes.append(box)
        return box["id"]


def _rule(row: dict[str, Any]) -> str:
    """The last word of its arrow's trigger."""
    return "fails" if "error" in row else str(row["rule"]).split()[-1]


def _node_names(spans: list[tuple[str, Span]]) -> dict[str, str]:
    """By path. A step goes by its node's name, except that a plan's steps go by their tasks."""
    names, workers, at_work = {}, dict[str, dict[str, str]](), dict[str, str]()
    for scope, span in spans:
        name, output = node_name(span.name), span.data.get("output")
        if name.startswith("plan:") and isinstance(output, dict) and "tasks" in output:
            workers.setdefault(scope, {}).update({task["id"]: task["worker"] for task in output["tasks"]})
        if span.type == "work":
            at_work[span.path] = scope
        if scope in at_work and not name.endswith(":confirm"):
            name = workers.get(at_work[scope], {}).get(name.partition(":")[0], name)
        names[span.path] = name
    return names
