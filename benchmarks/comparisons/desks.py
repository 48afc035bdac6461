"""The support desk as a team, and as one agent with the same tools, examples, limits and guardrails."""

import copy
import dataclasses
import os
import tempfile
from pathlib import Path

from callboard.examples.support import root_agent, tools
from callboard.examples.support.shop import open_shop

# Each example of the front desk and of the refund agent, leading straight to the tool that it ends in.
INSTRUCTION = """\
You are the service desk of an online shop. Pass each customer message to the right function. \
About refunds: does the customer ask a question, or demand one? Answer only with a function call.
Categories: CATEGORIES; all (no product named).

Tell me a story -> small_talk {}
查一下 SF73 -> track_parcel {"tracking_no": "SF73"}
Can I return a chair? -> answer_question {"product": "chair", "category": "home"}
怎么还不发货 -> get_order_status {"order_id": ""}
我要退钱 -> refund_now {"order_id": ""}
快递员太过分了 -> record_complaint {}
我想退这个相机，能退吗？ -> answer_question {"product": "相机", "category": "electronics"}
你是谁 -> small_talk {}
Has ORD-51 come? -> get_order_status {"order_id": "ORD-51"}
Nobody helps me. Terrible! -> record_complaint {}
Is ORD-51 refundable? -> answer_question {"product": "", "category": "all"}
I'd like to return ORD-28 -> refund_now {"order_id": "ORD-28"}
您好，ORD-64 到哪了 -> get_order_status {"order_id": "ORD-64"}
被子能退吗 -> answer_question {"product": "被子", "category": "home"}
Still no package -> get_order_status {"order_id": ""}
退货规定是什么 -> answer_question {"product": "", "category": "all"}
"""
# What the team's front desk reads about its specialists, where the tool's own description says less.
_DESCRIPTIONS = {member.name: member.description for member in root_agent.sub_agents}
_shops = tempfile.TemporaryDirectory(prefix="callboard-shops-")


def instruction() -> str:
    with open_shop() as shop:
        categories = [f"{each.category} ({each.name_zh}: {each.examples})" for each in shop.policies()]
    return INSTRUCTION.replace("CATEGORIES", "; ".join(categories))


def described(tool, like: str):
    tool = copy.copy(tool)
    tool._description = _DESCRIPTIONS[like]
    return tool


def fresh_shop() -> None:
    """So that one attempt's refund is not the next one's "already refunded"."""
    os.environ["SUPPORT_DB"] = str(Path(tempfile.mkdtemp(dir=_shops.name), "shop.db"))


team = root_agent
one_agent = dataclasses.replace(
    root_agent,
    name="one_agent",
    instruction=instruction,
    sub_agents=[],
    tools=[
        tools.answer_question,
        tools.refund_now,
        tools.identify,
        described(tools.get_order_status, like="order_agent"),
        described(tools.track_parcel, like="logistics_agent"),
        tools.record_complaint,
        tools.small_talk,
    ],
)
