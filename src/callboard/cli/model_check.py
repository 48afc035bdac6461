"""`callboard check --model`: a few cheap calls that show what works on a model, and what does not."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic import BaseModel

from callboard.agents.agent import Agent
from callboard.base.values import count, one_line
from callboard.cli.terminal import print_json, say
from callboard.journal.budget import Budget, Usage
from callboard.journal.views import Result, RunEvent
from callboard.models import Model
from callboard.runner import Runner

_MOST_CALLS = 5  # for one message
_NO_CALLS = (
    "Use a model that calls tools. Your own server may need a switch (vLLM: --enable-auto-tool-choice "
    'and --tool-call-parser; llama.cpp: --jinja), or else load_model(..., tools="grammar").'
)
_NO_SHAPE = 'Ask for it another way: load_model(..., output="tool"), or "json", or "prompt".'
_NO_STREAM = 'If only streaming fails, use load_model(..., stream="never").'


class _Fault(Exception):
    def __init__(self, problem: str, fix: str = "") -> None:
        self.problem, self.fix = problem, fix


class Parcel(BaseModel):
    city: str
    kilograms: int


@dataclass
class _Outcome:
    name: str
    status: str  # ok, failed or skipped
    usage: Usage
    problem: str = ""
    fix: str = ""


class _Trials:
    """Each runs through a real agent, so that the requests are those which an app would send."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.usage = Usage()

    async def _ask(self, agent: Agent, message: str, fix: str = "", streams: bool = False) -> list[RunEvent]:
        """Raises unless it answers. A stream's events are given."""
        async with self._runner(agent) as runner:
            events = [event async for event in runner.stream(message)] if streams else []
            self._check(events[-1].result if streams else await runner.run(message), fix)
        return events

    def _runner(self, agent: Agent) -> Runner:
        return Runner(agent, store="memory", model=self._model, budget=Budget(model_calls=_MOST_CALLS))

    def _check(self, result: Result | None, fix: str = "") -> None:
        assert result is not None
        self.usage += result.usage
        if result.status == "stopped":
            raise _Fault(f"It gave no whole answer. {result.reason}", fix)
        if result.status != "done":
            raise _Fault(result.reason or result.status, fix)
        if not str(result.output).strip():
            raise _Fault("Its reply was empty.", "If it thinks first, raise max_tokens in load_model.")

    async def text(self) -> None:
        await self._ask(Agent("check", instruction="Answer in one word."), "Say hello.")

    async def stream(self) -> None:
        agent = Agent("check", instruction="Be brief.")
        *events, last = await self._ask(agent, "Count from one to five in Chinese.", _NO_STREAM, streams=True)
        if last.result and "".join(e.data["text"] for e in events if e.kind == "text") != last.result.output:
            raise _Fault("The pieces did not add up to the reply.", _NO_STREAM)

    async def two_tools(self) -> None:
        called = set()

        def get_price(product: str) -> str:
            """Look up what a product costs."""
            called.add("get_price")
            return "89 yuan"

        def get_stock(product: str) -> str:
            """Look up how many of a product are in stock."""
            called.add("get_stock")
            return "12 in stock"

        tools = [get_price, get_stock]
        agent = Agent("check", instruction="Use both tools, then answer briefly.", tools=tools)
        await self._ask(agent, "What does the kettle cost, and how many are in stock?", _NO_CALLS)
        if missing := sorted({"get_price", "get_stock"} - called):
            raise _Fault(f"It did not call {' or '.join(missing)}.", _NO_CALLS)

    async def typed_output(self) -> None:
        agent = Agent("check", instruction="Describe the parcel.", output_schema=Parcel)
        await self._ask(agent, "A parcel of 3 kg, for Hangzhou.", _NO_SHAPE)

    async def hand_over(self) -> None:
        refunds = Agent("refunds", description="Handles refunds.", instruction="Ask for the order number.")
        desk = Agent("check", instruction="Hand every refund over to refunds at once.", sub_agents=[refunds])
        events = await self._ask(desk, "I want a refund.", streams=True)
        if not any(event.data.get("to") == "refunds" for event in events):
            raise _Fault("It answered by itself.", f"A hand-over is a tool call. {_NO_CALLS}")

    async def second_turn(self) -> None:
        """Providers differ most in what they want back of an earlier turn's calls and reasoning."""

        def get_order(number: str) -> str:
            """Look up an order."""
            return "It has shipped."

        async with self._runner(Agent("check", instruction="Answer briefly.", tools=[get_order])) as runner:
            self._check(await runner.run("Where is order A1?", session="check"))
            fix = "If it is about earlier reasoning, see the options needs_reasoning and stale_thinking."
            self._check(await runner.run("Thanks. Which order was that?", session="check"), fix)


async def check_model(model: Model, as_json: bool) -> bool:
    """Print what works, and say whether everything does."""
    trials, outcomes = _Trials(model), list[_Outcome]()
    steps: dict[str, Callable[[], Awaitable[None]]] = {
        "text": trials.text,
        "stream": trials.stream,
        "two tools": trials.two_tools,
        "typed output": trials.typed_output,
        "hand-over": trials.hand_over,
        "second turn": trials.second_turn,
    }
    for name, trial in steps.items():
        trials.usage, status, fault = Usage(), "ok", _Fault("")
        if outcomes and outcomes[0].status == "failed":  # the rest would only repeat that error
            status = "skipped"
        else:
            try:
                await trial()
            except _Fault as error:
                status, fault = "failed", error
        outcomes.append(_Outcome(name, status, trials.usage, fault.problem, fault.fix))
        if not as_json:
            _print(outcomes[-1])
    usage, working = sum((each.usage for each in outcomes), Usage()), sum(o.status == "ok" for o in outcomes)
    if as_json:
        print_json({"model": model.name, "checks": outcomes, "usage": usage})
    else:
        say(f"{model.name}: {working} of {len(outcomes)} work. {_spent(usage)}.")
        if usage.input_tokens is None or usage.output_tokens is None:
            say('A budget of tokens needs counts. Some servers give them only with stream="never".', "yellow")
        elif usage.cost is None:
            say('For a cost, give load_model prices={"input": ..., "output": ...}.', "yellow")
    return working == len(outcomes)


def _print(outcome: _Outcome) -> None:
    style = {"ok": "green", "failed": "red"}.get(outcome.status, "dim")
    spent = _spent(outcome.usage) if outcome.usage.model_calls else ""
    say(f"{outcome.status:8}{outcome.name:14}{spent}".rstrip(), style)
    if outcome.problem:
        say(f"        {one_line(outcome.problem, 1000)}")
    if outcome.fix:
        say(f"        Fix: {outcome.fix}")


def _spent(usage: Usage) -> str:
    tokens = "tokens not reported"
    if usage.input_tokens is not None and usage.output_tokens is not None:
        tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    cost = "cost unknown" if usage.cost is None else f"${usage.cost:.5f}"
    return f"{count(usage.model_calls, 'call')}, {tokens}, {cost}"
