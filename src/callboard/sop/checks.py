"""The faults of a definition as a whole: dead ends, loops, and fields that nothing sets."""

from collections.abc import Iterator
from typing import NamedTuple

from callboard.base.options import closest
from callboard.sop.actions import needs
from callboard.sop.faults import Faults, suggest
from callboard.sop.reading import Json, Reader
from callboard.workflow.graph import loops_in, reachable, reverse


class Arrow(NamedTuple):
    trigger: str  # such as "resolved" or "after 72h"; "" for `next`
    way: Json
    is_automatic: bool  # taken without waiting for anything


def arrows(state: Json) -> Iterator[Arrow]:
    """Every transition of a state, those that stay in it too."""
    judge = state.get("judge", {})
    found = [Arrow("", way, "collect" not in state) for way in state.get("next", ())]
    found += [Arrow(f"agent: {label}", way, True) for label, way in judge.get("choices", {}).items()]
    found += [Arrow("otherwise", way, True) for way in judge.get("otherwise", ())]
    found += [Arrow("agent fails", {"to": judge["on_error"]}, True)] if "on_error" in judge else []
    collect = state.get("collect", {})
    for name, to in collect.get("corrected", {}).items():
        found.append(Arrow(f"corrected {name}", {"to": to}, False))
    found += [Arrow("gave up", {"to": collect["gave_up"]}, False)] if "gave_up" in collect else []
    for label, way in state.get("decide", {}).get("choices", {}).items():
        found.append(Arrow(f"person: {label}", way, False))
    for trigger, rule in (*state.get("events", {}).items(), *state.get("timers", {}).items()):
        found += [Arrow(trigger, way, False) for way in rule["ways"]]
    for arrow in found:
        yield arrow
        if "on_error" in arrow.way and ("to" in arrow.way or arrow.trigger in state["events"]):
            yield Arrow(f"{arrow.way.get('do')} fails", {"to": arrow.way["on_error"]}, arrow.is_automatic)


def in_order(definition: Json) -> list[str]:
    """The states, those nearest to the start first."""
    order = [definition["initial"]]
    for name in order:
        ways = (a.way for a in arrows(definition["states"][name]) if not a.trigger.startswith("corrected "))
        order += [to for to in dict.fromkeys(way.get("to", name) for way in ways) if to not in order]
    return order + [name for name in definition["states"] if name not in order]


def check_fields(definition: Json, reader: Reader, known: set[str]) -> None:
    """Without `case`, the input may bring any field, so only a likely slip is pointed out."""
    faults, is_typed = reader.faults, definition["case"] is not None
    for place, name in (pair for pair in reader.reads if pair[1] not in known):
        match = closest(name, known)
        if name and is_typed:
            declare = f"Declare it under `case`, as in `{name}: str | None`."
            fix = f"Did you mean {match}?" if match else declare
            faults.error(place, f"Nothing sets the field {name}. {fix}")
        elif match:
            faults.warn(place, f"Only the input can set {name}. Did you mean {match}?")
    for place, name in reader.texts:
        if name not in known and (match := closest(name, known)):
            faults.warn(place, f"{{{name}}} is no field, so it stays as it is. Did you mean {match}?")
    for place, action in reader.calls if is_typed else ():
        for name in (name for name in needs(reader.used[action]) if name not in known):
            faults.warn(place, f"{action} takes {name}, which nothing sets. {suggest(name, reader.known)}")


def check_states(definition: Json, may_wait: set[str], faults: Faults) -> None:
    states, initial = definition["states"], definition["initial"]
    for name, state in states.items():
        _check_state(name, state, may_wait, faults)
    targets = {name: [a.way["to"] for a in arrows(state) if "to" in a.way] for name, state in states.items()}
    sources, finals = reverse(targets), [name for name, state in states.items() if state.get("final")]
    reached, ending = reachable([initial], targets), reachable(finals, sources)
    if not finals:
        faults.error(("states",), "No state is final, so no case can end. Mark one with `final: true`.")
    for name, state in states.items():
        at = ("states", name)
        if name not in reached:
            faults.error(at, f"{name} is unreachable from {initial}. Add a transition to it, or remove it.")
        elif finals and name not in ending:
            ends = " or ".join(finals)
            faults.error(at, f"{name} has no way to an end. Add a transition that leads to {ends}.")
        if "collect" in state:
            before = [states[other] for other in sorted(reachable([name], sources) - {name})]
            listed = collected(state) | state["collect"]["corrected"]
            fixed = [field for other in before for field in collected(other) if field not in listed]
            if fixed and any("do" in arrow.way for other in before for arrow in arrows(other)):
                text = f"In {name}, a customer cannot change their {fixed[0]} after an action's effect."
                faults.warn((*at, "collect"), f"{text} Add `corrected: {{{fixed[0]}: STATE}}`.")
    _check_loops(definition, faults)


def collected(state: Json) -> Json:
    """The fields that a state asks the customer for."""
    return state.get("collect", {}).get("fields", {})  # type: ignore[no-any-return]


def _check_state(name: str, state: Json, may_wait: set[str], faults: Faults) -> None:
    at, judge = ("states", name), state.get("judge")
    events = [event for event in state.get("events", {}).values() if "everywhere" not in event]
    waits = bool(events or state.get("timers") or "decide" in state)
    if "collect" in state and (judge or "decide" in state or "next" not in state):
        text = f"Once its fields are in, {name} is left by `next`. Give it one, and no `judge` or `decide`."
        return faults.error((*at, "collect"), text)
    always_leaves = "next" in state and "when" not in state["next"][-1]
    # While one of these waits for a person, the state's events and timers are live.
    called = [arrow.way.get("do") for arrow in arrows(state) if arrow.is_automatic]
    can_be_held = "collect" in state or not may_wait.isdisjoint(called + (judge["tools"] if judge else []))
    is_unused = "decide" in state or (waits and not can_be_held)
    may_change = any("to" not in way for event in state.get("events", {}).values() for way in event["ways"])
    if always_leaves and (is_unused or judge):
        text = f"{name} is always left at once, so the rest of it is never used."
        faults.error((*at, "next"), f"{text} Give the last `next` a `when`.")
    elif "next" in state and not (always_leaves or waits or judge or may_change):
        text = f"A case is stuck in {name} if no guard holds. End `next` with a transition without `when`."
        faults.error((*at, "next"), text)
    if judge and is_unused:
        text = f"{name} is left as soon as its agent has judged. Wait in another state."
        faults.error((*at, "judge"), text)
    elif judge and "otherwise" not in judge and all("when" in way for way in judge["choices"].values()):
        faults.warn((*at, "judge"), f"A case fails in {name} if no choice's guard holds. Add `otherwise`.")


def _check_loops(definition: Json, faults: Faults) -> None:
    states = definition["states"].items()
    nexts: Json = {name: [] if "collect" in state else state.get("next", []) for name, state in states}
    forced = {name: [way["to"] for way in ways[:1] if "when" not in way] for name, ways in nexts.items()}
    idle = {name: [w["to"] for w in ways if not w.keys() & {"do", "set"}] for name, ways in nexts.items()}
    endless = [*loops_in(forced), *loops_in(idle)]
    for loop in endless:
        text = f"{' → '.join([*loop, loop[0]])} is an automatic loop that nothing can end."
        fix = "Wait in it for an event or a timer, or give it an action and a guard that lead out."
        faults.error(("states", loop[0]), f"{text} {fix}")
    automatic = {name: [a.way["to"] for a in arrows(state) if a.is_automatic] for name, state in states}
    for loop in () if endless else loops_in(automatic):
        limit = f"A case fails after {definition['max_moves']} moves."
        faults.warn(("states", loop[0]), f"{', '.join(loop)} can loop without waiting. {limit}")
