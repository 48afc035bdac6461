"""The session's state as it stood at a step, found by taking later writes back."""

import json

from callboard.core.state import FORKED, RESERVED, VERSION, StateConflict, Writes, merged
from callboard.forking.prefix import Prefix
from callboard.journal.records import Run
from callboard.journal.store import Store


async def state_at(store: Store, run: Run, prefix: Prefix) -> Writes:
    """Format 1 kept no history, so what was written in it cannot be taken back."""
    state: Writes = dict(await store.state(run.app, run.session))
    # Read second, so that it covers every write that the state shows.
    latest = int(state.get(VERSION) or 0)
    writes = [write for write in await store.overwrites(run.app, run.session) if write.version <= latest]
    seen = [version for seq, version in run.facts.get("state_seen", []) if seq <= prefix.cut]
    own = [write.version for write in writes if write.run_id == run.id and write.seq < prefix.cut]
    then, in_flight, kept = max([0, *seen, *own]), prefix.in_flight, []
    for write in writes:
        if write.version > then:
            after, (length, rest) = state.get(write.key), json.loads(write.patch)
            state[write.key] = (after or "")[:length] + rest or None
            if write.run_id == run.id and write.path in in_flight:
                kept.append((write.key, state[write.key], after))
    for key, before, after in reversed(kept):
        try:
            state[key] = merged(key, before, after, state[key])
        except StateConflict:
            state[key] = after
    return {
        key: text for key, text in state.items() if text and (key in FORKED or not key.startswith(RESERVED))
    }
