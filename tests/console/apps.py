"""Apps that make the console show everything that it can."""

import os
import signal
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from callboard import Agent, Context, node, tool
from callboard.people import Assign

HOSTILE = (
    "<script>window.breached = 1</script> <img src=x onerror='window.breached = 1'>\n\n"
    "[click](javascript:window.breached=1) [data](data:text/html,x) [near](//127.0.0.1:1/x) [own](api/me)\n\n"
    "![pixel](https://images.invalid/pixel.png) <iframe src=api/me></iframe> </pre><svg onload=alert(1)>"
)


class Address(BaseModel):
    city: str
    floor: int | None = None


class Shipment(BaseModel):
    number: int
    speed: Literal["standard", "express"]
    insured: bool
    address: Address = Field(description="Where it goes.")
    sender: Address | None = None
    items: list[str]
    weight: float = 1.0
    code: int | str = 0
    extras: dict[str, int] = {}


SHIPMENT = Shipment(
    number=2**63 - 1, speed="standard", insured=False, address=Address(city="杭州"), items=["lamp", "desk"]
)


def pay(amount: int) -> str:
    if Path("crash").exists():
        Path("crash").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return f"paid {amount}"


def double(number: int) -> int:
    return 2 * number


@tool(repeatable=True)
def count_stock() -> str:
    return Path("stock.txt").read_text(encoding="utf-8")


@node
async def desk(ctx: Context, job: str):
    if job == "ship":
        assign = Assign("logistics", deadline="4h")
        decision = await ctx.approve("Send this shipment?", SHIPMENT, Shipment, assign=assign)
        value = decision.value and decision.value.model_dump()
        return {"approved": decision.approved, "value": value, "reason": decision.reason}
    if job == "ask":
        return await ctx.ask("Which courier should take it?", choices=["SF", "EMS", "DHL"])
    if job == "correct":
        return await ctx.correct("Check this reply.", "Your parcel leaves on Monday. 包裹将于周一发出。", str)
    if job == "tie":
        candidates = ["**Refund** in full: it came broken.", "Offer a **new one**, sent by express."]
        return await ctx.break_tie("The reviewers disagree. Which is right?", candidates)
    if job in ("pay", "pay a changing amount"):
        paid = await ctx.call(pay, 5 if job == "pay" else int(os.environ.get("AMOUNT", "5")))
        return f"{paid}, {await ctx.ask('What should the receipt say?', str)}"
    if job == "查库存":
        return await ctx.call(count_stock)
    if job == "many":
        return sum(await ctx.map(double, range(int(os.environ.get("STEPS", "2000")))))
    raise ValueError(f"There is no job called {job}.")


async def fetch_page(ctx: Context) -> str:
    """Read a page that someone else wrote."""
    for name, kind in [
        ("page.html", "text/html"),
        ("page.svg", "image/svg+xml"),
        ("page.md", "text/markdown"),
    ]:
        await ctx.save_artifact(name, f"{name}\n\n{HOSTILE}", kind)
    return HOSTILE


assistant = Agent(name="assistant", instruction="Be brief.", tools=[fetch_page, pay])
