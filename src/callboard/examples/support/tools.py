"""What the agents can do. A model chooses the tool; the tool finds the facts and words the reply."""

import asyncio
import re
from typing import Annotated
from unicodedata import normalize

from pydantic import AfterValidator, BaseModel, Field

from callboard import Blocked, Context, Quoted, node, tool
from callboard.guardrails import Rule, signed_in
from callboard.people import Assign, hand_over

from .customers import last_order, remember_order
from .shop import APPROVAL_ABOVE, Assessment, open_shop
from .tables import NUMBER
from .wording import say, translated


async def ask_order(ctx: Context) -> str:
    question, earlier = say(ctx, "ask_order"), await last_order(ctx)
    return f"{question} {say(ctx, 'last_order', order_id=earlier)}" if earlier else question


Word = Annotated[str, Field(max_length=40)]
# A number that the customer never gave does not reach a tool: the customer is asked for it.
Number = Annotated[str, Field(pattern=f"^({NUMBER})?$", max_length=40)]
OrderNumber = Annotated[Number, Quoted(ask=ask_order)]
TrackingNumber = Annotated[Number, Quoted(ask=lambda ctx: say(ctx, "ask_parcel"))]


class OrderStatus(BaseModel):
    status: str
    message: str


@tool(repeatable=True, reply="{result}")
def small_talk(ctx: Context) -> str:
    """Greetings, or chat that has nothing to do with shopping. 你好、谢谢、闲聊"""
    return say(ctx, "welcome")


@tool(repeatable=True, reply="{message}")
async def get_order_status(order_id: OrderNumber, ctx: Context) -> OrderStatus:
    """Look an order up."""
    found = await asyncio.to_thread(_status, order_id, ctx)
    if found.status != "not_found":
        await remember_order(ctx, order_id.upper())
    return found


@tool(repeatable=True, reply="{message}", final=False)
async def check_order_first(order_id: OrderNumber, ctx: Context) -> OrderStatus:
    """Only if a second request depends on an order's status: "if it has not shipped, refund it". 如果…就"""
    status: OrderStatus = await get_order_status(order_id, ctx)
    return status


def _status(order_id: str, ctx: Context) -> OrderStatus:
    with open_shop() as shop:
        if (order := shop.order(order_id)) is None:
            return OrderStatus(status="not_found", message=say(ctx, "not_found", number=order_id))
        status = "already_refunded" if shop.is_refunded(order) else order.status
    return OrderStatus(status=status, message=say(ctx, status, order))


@tool(repeatable=True, reply="{result}")
def track_parcel(tracking_no: TrackingNumber, ctx: Context) -> str:
    """Look a parcel up, by its tracking number or its order's number."""
    with open_shop() as shop:
        order = shop.order(tracking_no)
        events = shop.route(order.tracking_no or "" if order else tracking_no)
    status = _status(tracking_no, ctx).message
    if not events:
        return status
    where = say(ctx, "parcel", events[-1], route=" → ".join(translated(ctx, e, "event") for e in events))
    return f"{status}\n{where}" if order and order.order_id == tracking_no.upper() else where


@tool(repeatable=True, reply="{result}")
def answer_question(product: Word, category: Word, ctx: Context) -> str:
    """A question: can I, how long, what if, what is the policy?
    能退吗、可以吗、什么、多久、是否、怎样、规定
    """
    with open_shop() as shop:
        for number in re.findall(NUMBER, ctx.user_messages[-1]):
            if case := shop.assess(number):
                return _explain(ctx, case)
    # Naming the product first is what lets a small model get its category right.
    return _policies(ctx, category if product else "all")


def ask_which_order(ctx: Context) -> str:
    """A model may take a question for a demand. Then the question is answered as well."""
    question = say(ctx, "ask_order")
    return f"{_policies(ctx, 'all')}\n{question}" if re.search("[?？吗]", ctx.user_messages[-1]) else question


def with_price(order_id: str) -> str:
    """An approver is shown the call's arguments, so the number is followed by what is at stake."""
    with open_shop() as shop:
        order = shop.order(order_id)
    return f"{order.order_id} ({order.item}, {order.currency}{order.amount:.2f})" if order else order_id


@tool(signs_in=True, repeatable=True, once=False)
def check_digits(order_id: str, digits: str, ctx: Context) -> str | None:
    """Whose order it is, if these are the last four digits of its phone number."""
    with open_shop() as shop:
        return shop.owner_if_right(order_id, digits, ctx.idempotency_key)


@node(allow=Rule(lambda ctx: ctx.customer is None, "They are identified already. Call refund_now."))
async def identify(order_id: Annotated[Number, Quoted(ask=ask_which_order)], ctx: Context) -> str:
    """Find out whether the order is this customer's. It asks them what it needs."""
    for sentence in ("ask_digits", "wrong_digits"):
        reply = await ctx.ask(say(ctx, sentence, order_id=order_id.upper()), str, for_user=True)
        if not (digits := re.search(r"(?<![\w-])\d{4}(?![\d-])", normalize("NFKC", reply), re.ASCII)):
            return f"The customer gave no digits, and said: {reply}"
        if await ctx.call(check_digits, order_id, digits[0]):
            break
    return "Now call refund_now."


def _assess(order_id: str) -> Assessment | None:
    with open_shop() as shop:
        return shop.assess(order_id.split()[0])


def qualifies(order_id: str) -> bool:
    case = _assess(order_id)
    return case is not None and case.verdict == "allowed"


def is_theirs(order_id: str, ctx: Context) -> bool:
    case = _assess(order_id)
    return case is not None and case.order.owner == ctx.customer


def question(order_id: str, ctx: Context) -> str:
    case = _assess(order_id)
    return say(ctx, "confirm", case.order if case else None)


def needs_supervisor(order_id: str) -> bool:
    case = _assess(order_id)
    return case is not None and case.order.amount > APPROVAL_ABOVE


def why_not(order_id: str, ctx: Context) -> str | None:
    if (case := _assess(order_id)) is None:
        return say(ctx, "not_found", number=order_id)
    if case.verdict != "allowed":
        return _explain(ctx, case)
    if is_theirs(order_id, ctx):
        return say(ctx, "under_way", case.order)
    if ctx.customer or len(ctx.calls("check_digits")) >= 2 or not case.order.phone:
        return say(ctx, "not_identified", case.order)
    return None  # the model reads the rule's reason, and goes on


@tool(
    allow=[
        Rule(qualifies, "The shop's return policy must allow it."),
        Rule(signed_in.predicate, "The customer must be identified. Call identify first."),
        Rule(is_theirs, "The order must be this customer's."),
    ],
    confirm=question,
    once="order_id",  # whoever asks, in whichever session, and however often
    approval=needs_supervisor,
    repeatable=True,  # safe after a crash, because the shop pays once for each key
    reply="{result}",
    blocked=why_not,
    rejected=lambda order_id, ctx: say(ctx, "declined", order_id=order_id.split()[0]),
)
def refund_now(
    order_id: Annotated[Number, AfterValidator(with_price), Quoted(ask=ask_which_order)], ctx: Context
) -> str:
    """A demand: I want to return it, please refund, cancel. 我要退、帮我退、申请退款、不要了、退钱"""
    with open_shop() as shop:
        case = shop.refund(order_id.split()[0], ctx.idempotency_key)
    if case is None or case.verdict != "allowed":
        raise Blocked("The shop refused the refund.")
    return say(ctx, "paid", case.order)


@tool(repeatable=True, once=False, reply="{result}")  # each message is a complaint of its own
def record_complaint(ctx: Context) -> str:
    """The customer is angry, and tells what went wrong. 投诉、太差、生气"""
    with open_shop() as shop:
        number = shop.add_complaint(ctx.user_messages[-1], ctx.idempotency_key)
    return say(ctx, "complaint", number=number)


fetch_person = hand_over(Assign("support", deadline="10m"), say=lambda ctx: say(ctx, "fetching"))


def give_up(ctx: Context) -> str:
    return say(ctx, "give_up")


def _explain(ctx: Context, case: Assessment) -> str:
    verdict = say(ctx, case.verdict, case.order)
    return f"{verdict}\n{say(ctx, case.policy.condition, case.policy)}" if case.policy else verdict


def _policies(ctx: Context, category: str) -> str:
    """Those that the customer named in the shop's own words, or else the model's choice, or else all."""
    with open_shop() as shop:
        policies = shop.policies()
    named = [policy for policy in policies if policy.is_named_in(ctx.user_messages[-1])]
    chosen = [policy for policy in policies if policy.category == category.lower()]
    return "\n".join(say(ctx, policy.condition, policy) for policy in named or chosen or policies)
