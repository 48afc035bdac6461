"""The promises, held against the outside ledger once all runs are at rest."""

from collections import Counter

from tests.faults.hostile.people import is_over
from tests.faults.hostile.world import ONCE, plain


def broken_promises(ledger, results, by_model):
    found = [*paid_twice(ledger, Kin(ledger, results, by_model)), *unrecorded(ledger, results)]
    return found + [f"wedged: {result}" for result in results if not is_over(result)]


class Kin:
    """Which two equal calls are one action. Code means each of its runs, but a model may not."""

    def __init__(self, ledger, results, by_model):
        self.runs, self.by_model = {result.run_id: result for result in results}, by_model
        self.listings = {run_id: [] for run_id in self.runs}
        for fork in ledger.read("forked"):
            self.listings[fork["run"]] = ledger.read("listed", key=fork["key"])

    def origin(self, run_id):
        parent = self.runs[run_id].forked_from
        return self.origin(parent) if parent else run_id

    def is_repeat(self, first, second):
        if self.origin(first["run"]) == self.origin(second["run"]):
            return True
        session = self.runs[first["run"]].session
        if not self.by_model or session != self.runs[self.origin(second["run"])].session:
            return False
        # A fork leaves its session, and answers only for what had been done there by then.
        listings = self.listings[second["run"]]
        return not listings or first["receipt"] in listings[0]["known"]

    def was_listed(self, first, second):
        listings = [*self.listings[first["run"]], *self.listings[second["run"]]]
        calls = [call for listing in listings for call in listing["calls"]]
        # One that is only possible has no arguments yet, and a node stands for the tools that it hides.
        names = [[second["tool"], second["order"]], [second["tool"], None], ["flow", None]]
        is_named = any(name in calls for name in names)
        return is_named and first["run"] != second["run"]


def paid_twice(ledger, kin):
    standing, consents, used, undos = {}, {}, set(), Counter()
    for line in ledger.read("made", "undone", "agreed"):
        if line["kind"] == "undone":
            standing.pop(line["receipt"], None)
            undos[line["key"]] += 1
            continue
        call = line["tool"], line["order"]
        # If a crash catches a repeat that was agreed to, a model's later run may be the one to make it.
        place = kin.runs[line["run"]].session if kin.by_model else line["run"]
        unused = consents.setdefault((place, *call), set())
        if line["kind"] == "agreed":
            unused |= {line["request"]} - used
            continue
        equal = [made for made in standing.values() if (made["tool"], made["order"]) == call]
        repeated = [made for made in equal if kin.is_repeat(made, line) and not kin.was_listed(made, line)]
        if equal and line["tool"] in ONCE:
            yield f"a once= key was used twice: {equal[-1]} and {line}"
        elif repeated and unused:
            used.add(unused.pop())
        elif repeated:
            yield f"repeated unasked: {repeated[-1]} and {line}"
        standing[line["receipt"]] = line
    yield from (f"undone twice: {key}" for key, times in undos.items() if times > 1)


def unrecorded(ledger, results):
    """Each effect needs a record of its own: one with its receipt, or else one that leaves it open."""
    undone = {undo["receipt"] for undo in ledger.read("undone")}
    effects = [(result.run_id, effect) for result in results for effect in result.effects]
    open_ones = [(run, effect) for run, effect in effects if effect.status in ("failed", "in_doubt")]
    open_ones.sort(key=lambda pair: pair[1].status)  # "failed" first, since fewer effects can have it
    for made in ledger.read("made"):
        allowed = ("done", "undone") if made["receipt"] in undone else ("done",)
        if any(effect.result == made["receipt"] and effect.status in allowed for _, effect in effects):
            continue
        has_raised = bool(ledger.read("raised", key=made["key"]))
        for run, effect in open_ones:
            is_it = (run, plain(effect.tool), effect.arguments) == (
                made["run"],
                made["tool"],
                {"order": made["order"]},
            )
            is_denial = effect.status == "failed" and (not has_raised or "a person" in (effect.error or ""))
            if is_it and not is_denial:
                open_ones.remove((run, effect))
                break
        else:
            equal = [(run, effect) for run, effect in effects if plain(effect.tool) == made["tool"]]
            yield f"not in the record: {made}, which has {equal}"
