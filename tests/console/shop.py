"""A shop's desk whose model does what the customer's words name, and a few procedures and workflows."""

import threading
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, field_validator

from callboard import SOP, Agent, Context, node, tool
from callboard.guardrails import Block, Guardrail, Rule
from callboard.models import ModelError
from callboard.patterns import orchestrate
from callboard.people import Assign, hand_over
from callboard.testing import ScriptedModel, call


class Shop:
    def __init__(self):
        self.made, self.is_down, self.is_quick = [], False, threading.Event()
        self.is_quick.set()

        @tool(
            approval=Assign("finance", deadline="1h", then=Assign("cfo", deadline="1h")),
            allow=Rule(lambda amount: amount <= 2000, "Refunds stop at 2,000."),
        )
        def refund(order_id: str, amount: float) -> str:
            self.made.append(("refund", amount))
            return f"已退款 {amount:g}"

        @tool(confirm="Cancel order {order_id}?")
        def cancel_order(order_id: str) -> str:
            self.made.append(("cancel", order_id))
            return f"Cancelled {order_id}"

        @tool(approval=True)
        def exchange(order_id: Annotated[str, Field(pattern=r"^\w+$"), AfterValidator("{} (¥89)".format)]):
            return "Exchanged"

        @tool(repeatable=True)
        def look_up(order_id: str) -> str:
            self.is_quick.wait(60)
            return "On its way"

        @node
        async def which_order(ctx: Context) -> str:
            return await ctx.ask("Which order?", for_user=True)

        no_gambling = Guardrail(lambda text: Block("Gambling.") if "赌" in text else None, name="no_gambling")
        tools = [refund, cancel_order, exchange, look_up, which_order]
        tools.append(hand_over(Assign("finance"), say="One moment, please."))
        self.desk = Agent("desk", model=ScriptedModel(self._reply), tools=tools, guardrails=[no_gambling])

    def _reply(self, prompt):
        last = prompt.messages[-1]
        if last.role == "tool":
            return ModelError("The model is down.") if self.is_down else f"Result: {last.text}"
        verb, order, amount, *_ = [*last.text.split(), "", "", ""]
        return {
            "refund": call("refund", order_id=order, amount=float(amount) if amount.isdigit() else 0),
            "cancel": call("cancel_order", order_id=order),
            "exchange": call("exchange", order_id=order),
            "track": call("look_up", order_id=order),
            "help": call("which_order"),
            "person": call("hand_over", summary="The kettle leaks"),
        }.get(verb, "Noted.")


class Label(BaseModel):
    postcode: str

    @field_validator("postcode")
    @classmethod
    def _is_known(cls, postcode):
        if postcode == "000000":
            raise ValueError("没有这个邮编")
        return postcode


class Bench:
    """What a developer gets stuck on."""

    def __init__(self):
        self.charged, self.is_broken = [], True

        def charge(amount: int) -> str:
            if self.is_broken:
                raise ConnectionError("The bank hung up.")
            self.charged.append(amount)
            return f"Charged {amount}"

        def count(words: list[str]) -> int:
            return len(words)

        def add(a: int, b: int) -> int:
            return a + b

        def calculate(prompt):
            last = prompt.messages[-1]
            if last.text == "down":
                return ModelError("No such model.")
            return f"It is {last.text}." if last.role == "tool" else call("add", a=len(last.text), b=2)

        clerk = Agent("clerk", model=ScriptedModel(calculate), tools=[tool(add, repeatable=True)])
        steps = [("a", []), ("b", ["a"]), ("c", ["b"])]
        plan = {"tasks": [{"id": id, "worker": "work", "brief": id, "needs": needs} for id, needs in steps]}

        def work(brief: str) -> str:
            """Does a task."""
            return "done"

        manager = Agent("manager", model=ScriptedModel(lambda p: plan if p.output_schema else "All done."))
        self.project = orchestrate(
            manager,
            [work],
            approval=True,
            rules=lambda plan: "No task may be secret." if "secret" in str(plan) else None,
        )

        @node
        async def bench(ctx: Context, job: str):
            if job == "charge":
                return await ctx.call(charge, 5)
            if job == "count":
                return await ctx.call(count, [f"word-{number}" for number in range(400)]) + 1
            if job == "label":
                return (await ctx.approve("Print this label?", Label(postcode="310000"))).value.postcode
            if job == "wrench":
                return await ctx.ask("Lend it?", bool, payload={"tool": "wrench", "to": "李敏"})
            if job == "files":
                await ctx.save_artifact("订单.csv", "订单号,商品\nA1,电水壶和咖啡机\n".encode("gbk"))
                await ctx.save_artifact("long.log", b"".join(b"line %d\n" % n for n in range(100_000)))
                return "saved"
            return [await ctx.call(clerk, job) for _ in range(3 if job == "thrice" else 1)][-1]

        self.root = bench


def claims():
    decide = {
        "title": "Pay {amount}?",
        "assignee": ["李敏", "finance", "legal"],
        "need": 2,
        "deadline": "2d",
        "choices": {"approve": "APPROVED", "reject": "CLOSED"},
    }
    states = {
        "DRAFT": {"events": {"submit": {"fields": {"receipt": "file", "pay_on": "date"}, "to": "REVIEW"}}},
        "REVIEW": {"decide": decide},
        "APPROVED": {
            "events": {"annotate": {"fields": {"remark": "str", "seen_at": "datetime"}}, "close": "CLOSED"}
        },
        "CLOSED": {"final": True},
    }
    events = {"withdraw": {"by": "requester", "to": "CLOSED"}}
    return SOP(
        "claim", initial="DRAFT", states=states, case={"purpose": "str", "amount": "float"}, events=events
    )
