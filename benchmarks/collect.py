"""A refund that asks for three things on a real model, with corrections, a side question and giving up.

Run `python benchmarks/collect.py [--model local:]`. The customers' lines are fixed, and model-written.
"""

import argparse
import asyncio
import time

from callboard import SOP, Runner, tool

ORDERS = {"A1": "ann@example.com", "A2": "ann@example.com"}
refunds: list[tuple[str, str]] = []


@tool(repeatable=True)
def refund_policy() -> str:
    """How long a refund takes, and what it costs."""
    return "A refund is free, and takes five working days."


@tool(repeatable=True)
def look_up(email: str, order_id: str) -> dict:
    return {"found": ORDERS.get(order_id) == email}


def refund(order_id: str, method: str) -> None:
    refunds.append((order_id, method))


def asking(field: str, what: str, then: object, **corrected: str) -> dict:
    collect = {"fields": [field], "instruction": f"You arrange a refund. Find out {what}."}
    return {
        "collect": collect | {"tools": [refund_policy], "corrected": corrected, "gave_up": "LEFT"},
        "next": then,
    }


root_agent = SOP(
    "refund",
    initial="WHO",
    message="text",
    case={"text": str, "email": str, "order_id": str, "method": ["card", "credit"]},
    states={
        "WHO": asking("email", "their email address", "WHICH"),
        "WHICH": asking("order_id", "the order number", "VERIFY", email="WHICH"),
        "VERIFY": {"next": {"do": look_up, "to": "VERIFIED"}},
        "VERIFIED": {"next": [{"when": "found", "to": "HOW"}, "WHICH"]},
        "HOW": asking(
            "method",
            "whether they want it on their card or as store credit",
            {"do": refund, "to": "DONE"},
            email="VERIFY",
            order_id="VERIFY",
        ),
        "DONE": {"final": True},
        "LEFT": {"final": True},
    },
)
TALKS = {
    "correction": (
        ["I want a refund. I am ann@example.com", "Order A1", "Sorry, it is A2, not A1.", "To my card."],
        [("A2", "card")],
    ),
    "chinese": (
        ["我要退款，邮箱是 ann@example.com，订单 A1", "不对，是 A2，不是 A1", "退到银行卡"],
        [("A2", "card")],
    ),
    "side question": (
        ["Refund order A1 please, I am ann@example.com", "How long does a refund take?", "Store credit."],
        [("A1", "credit")],
    ),
    "leaving": (["I want a refund.", "Forget it, I will keep it."], []),
}


async def main(model: str, only: list[str]) -> None:
    async with Runner(root_agent, store="memory", model=model) as runner:
        for name in only or TALKS:
            (lines, expected), began = TALKS[name], time.perf_counter()
            refunds.clear()
            for line in lines:
                result = await runner.run(line, session=name)
                where = f"{time.perf_counter() - began:.0f} s, {result.state}"
                print(f"> {line}\n  [{where}] {result.reason or result.output}", flush=True)
                if result.status != "waiting":
                    break
            verdict = "right" if (result.status, refunds) == ("done", expected) else "WRONG"
            took = f"{result.usage.model_calls} model calls, {time.perf_counter() - began:.0f} s"
            print(f"{name}: {verdict}, refunded {refunds}, {took}\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local:")
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(TALKS)}")
    asyncio.run(main(**vars(parser.parse_args())))
