"""Plans and workers for the tests of `orchestrate`."""

import asyncio
import os
import random
import signal
import sys

from callboard import Agent, Runner, tool
from callboard.patterns import Brief, orchestrate
from callboard.testing import ScriptedModel
from callboard.trace import trace
from tests.helpers import append, lines, stored


def task(id, worker="echo", brief=None, **fields):
    return {"id": id, "worker": worker, "brief": brief or f"do {id}", **fields}


def plan(*tasks):
    return {"tasks": list(tasks)}


def manager_saying(*replies):
    model = ScriptedModel(list(replies))
    return Agent("manager", model=model), model


def told(model, call=-1):
    return model.prompts[call].messages[-1].text


def recording(calls):
    """A worker that shows what it was given, and fails when its brief or item says so."""

    @tool(repeatable=True)
    async def echo(brief: Brief) -> str:
        """Repeats its brief."""
        calls.append(brief.text if brief.item is None else brief.item)
        if "fail" in str(calls[-1]):
            raise ValueError("no luck")
        return f"{calls[-1]}({', '.join(map(str, brief.results.values()))})"

    return echo


def results(brief: Brief) -> dict:
    return brief.results


async def versions(runner, run_id):
    (root,) = await trace(stored(runner), await stored(runner).run(run_id))
    return [span.data["output"] for span in root.children if span.type == "plan"]


def crashing_team(log, kill_at):
    """Ten chains with random delays, one of which fails and is planned again."""
    first = [task(f"a{n}", brief="fail" if n == 3 else f"a{n}") for n in range(10)]
    second = [task(f"b{n}", brief=f"b{n}", needs=[f"a{n}"]) for n in range(10)]

    @tool(repeatable=True)
    async def echo(brief: Brief) -> str:
        await asyncio.sleep(random.random() / 20)
        append(log, brief.text)
        if brief.text == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if brief.text == "fail":
            raise ValueError("no luck")
        return brief.text + "".join(brief.results.values())

    def script(prompt):
        append(log, "manager")
        again = "News:" in prompt.messages[-1].text
        return plan(task("a3", brief="mended"), second[3]) if again else plan(*first, *second)

    return orchestrate(Agent("manager", model=ScriptedModel(script)), [echo], writer=results, max_tasks=20)


if __name__ == "__main__":
    store, log, kill_at = sys.argv[1:]
    assert not lines(log)
    Runner(crashing_team(log, kill_at), store=store).run_sync("go")
