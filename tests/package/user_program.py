"""What a user might write. It has to pass strict mypy against the installed package."""

from dataclasses import dataclass

from pydantic import BaseModel

from callboard import SOP, Agent, Budget, Context, Event, Join, Result, Runner, Workflow, node, tool
from callboard.memory import Window
from callboard.models import load_model
from callboard.patterns import fan_out, orchestrate, vote
from callboard.people import Assign, ask_user


@dataclass
class Bank:
    url: str


class Status(BaseModel):
    text: str


@tool(approval=Assign("finance", deadline="4h"))
def refund(amount: float, ctx: Context[Bank]) -> str:
    return f"{amount} through {ctx.deps.url}"


def classify(text: str) -> Event:
    return Event(route="bug", output=text)


@node
async def review(ctx: Context, draft: str) -> str:
    corrected = await ctx.correct("Check it", draft)
    return corrected.upper() if await ctx.approve("Send it?") else ""


orders = Agent(name="orders", mode="task", description="Orders", output_schema=Status, tools=[refund])
desk = Agent(name="desk", sub_agents=[orders], tools=[ask_user], memory=Window(messages=20))
flow = Workflow(name="flow", edges=[("START", (review, vote(orders)), Join("both"))])
others = [fan_out(classify, concurrency=4), orchestrate(desk, [orders]), SOP.from_file("a.yaml", actions={})]


async def main() -> Result:
    model = load_model("deepseek:deepseek-chat")
    async with Runner(desk, model=model, deps=Bank("bank"), budget=Budget(model_calls=20)) as runner:
        async for event in runner.stream("Hello", session="first"):
            print(event.kind, event.path)
        result = await runner.run("Refund me")
        return await runner.answer(result.requests[0].id, True, by="lead")
