"""Every sentence that states a fact, in English and Chinese. A small model would get them wrong."""

import re
from typing import Any

from pydantic import BaseModel

from callboard import Context

SENTENCES = {
    "welcome": (
        "This is the Yunxiao service desk. I can help with orders, parcels, refunds and complaints.",
        "这里是云销客服，可以帮您查订单、查物流、办退款或处理投诉。",
    ),
    "ask_order": ("What is your order number?", "请告诉我您的订单号。"),
    "last_order": ("Last time, you asked about {order_id}.", "您上次咨询的订单是 {order_id}。"),
    "give_up": (
        "Sorry, I could not handle that. Please try again, in one short message.",
        "抱歉，这次没能处理好。请用一句简短的话再说一次。",
    ),
    "ask_parcel": ("What is your tracking number or order number?", "请告诉我快递单号或订单号。"),
    "not_found": ("I cannot find {number}. Please check the number.", "没有找到 {number}，请核对单号。"),
    # An order's status
    "preparing": (
        "Order {order_id} ({item}) has not shipped yet: the warehouse is preparing it.",
        "订单 {order_id}（{item}）待发货，仓库正在备货。",
    ),
    "shipped": (
        "Order {order_id} ({item}) has shipped: {carrier} {tracking_no}.",
        "订单 {order_id}（{item}）已发货：{carrier} {tracking_no}。",
    ),
    "delivered": (
        "Order {order_id} ({item}) was delivered on {delivered_on}.",
        "订单 {order_id}（{item}）已于 {delivered_on} 签收。",
    ),
    "parcel": (
        "Parcel {tracking_no} is now {event}. Route: {route}.",
        "包裹 {tracking_no} 当前：{event}。轨迹：{route}。",
    ),
    # Policies
    "unopened": (
        "You can return {name} within {days} days of delivery, if unopened.",
        "{name}签收后 {days} 天内可退，商品须未拆封。",
    ),
    "intact": (
        "You can return {name} within {days} days of delivery, if the item and its packaging are intact.",
        "{name}签收后 {days} 天内可退，商品及包装须完好。",
    ),
    # Refunds
    "ask_digits": (
        "What are the last four digits of the phone number on order {order_id}?",
        "请告诉我订单 {order_id} 预留手机号的后四位。",
    ),
    "wrong_digits": (
        "Those digits do not match order {order_id}. What are the last four digits of its phone number?",
        "这与订单 {order_id} 的记录不符。请再告诉我一次预留手机号的后四位。",
    ),
    "not_identified": (
        "I cannot verify that order {order_id} is yours, so nothing was paid. You can ask for a person.",
        "无法确认订单 {order_id} 是您本人的，所以没有退款。您可以要求转人工。",
    ),
    "confirm": (
        "Shall I refund {currency}{amount:.2f} for order {order_id} ({item})?",
        "确认为订单 {order_id}（{item}）退款 {currency}{amount:.2f} 吗？",
    ),
    "paid": (
        "I have refunded {currency}{amount:.2f} for order {order_id} ({item}).",
        "订单 {order_id}（{item}）已退款 {currency}{amount:.2f}。",
    ),
    "under_way": (
        "A refund of order {order_id} ({item}) has been requested already.",
        "订单 {order_id}（{item}）的退款申请已提交，无需重复申请。",
    ),
    "declined": (
        "A supervisor declined the refund of order {order_id}, so nothing was paid.",
        "订单 {order_id} 的退款申请未通过主管审批。",
    ),
    "allowed": (
        "Order {order_id} ({item}) qualifies for {currency}{amount:.2f} back. "
        'To go ahead, say "refund {order_id}".',
        "订单 {order_id}（{item}）可退 {currency}{amount:.2f}。如需办理，请说“我要退款 {order_id}”。",
    ),
    "already_refunded": (
        "Order {order_id} ({item}) has already been refunded.",
        "订单 {order_id}（{item}）此前已退款。",
    ),
    "in_transit": (
        "Order {order_id} cannot be refunded while it is on its way. Please ask again once it arrives.",
        "订单 {order_id} 正在运输中，暂时无法退款，请签收后再申请。",
    ),
    "no_policy": (
        "Order {order_id} cannot be refunded: no return policy covers {item}.",
        "订单 {order_id} 无法退款：{item}不在退货范围内。",
    ),
    "too_late": (
        "Order {order_id} cannot be refunded: it was delivered on {delivered_on}, too long ago.",
        "订单 {order_id} 无法退款：已于 {delivered_on} 签收，超过了退货期限。",
    ),
    "bad_condition": (
        "Order {order_id} cannot be refunded: our records show that it was opened or damaged.",
        "订单 {order_id} 无法退款：记录显示商品已拆封或有损坏。",
    ),
    "complaint": (
        "I am sorry about this. I have recorded it as complaint {number}. You can also ask for a person.",
        "非常抱歉，已为您登记投诉，编号 {number}。如有需要，可以为您转人工。",
    ),
    "fetching": ("One moment, I am fetching a colleague.", "请稍等，正在为您转接人工客服。"),
}

_NO_LANGUAGE = re.compile(
    r"(?im)^\[Attached: .*|\b(yes|ok|okay|sure|please|thanks|thank you|go ahead)\b"
    r"|^([好是对嗯行的]|确认|可以|谢谢|[^\w\n])+$"
)


def say(ctx: Context, sentence: str, row: BaseModel | None = None, **facts: Any) -> str:
    """A sentence in the customer's language, filled in from a row of the database."""
    fields = {name: translated(ctx, row, name) for name, _ in row} if row else {}
    return SENTENCES[sentence][speaks_chinese(ctx)].format_map(fields | facts)


def translated(ctx: Context, row: BaseModel, column: str) -> Any:
    return (speaks_chinese(ctx) and getattr(row, f"{column}_zh", "")) or getattr(row, column)


def speaks_chinese(ctx: Context) -> bool:
    """Goes by the latest message that shows a language. A number, a file or a mere yes shows none."""
    for said in reversed(ctx.user_messages):
        message = _NO_LANGUAGE.sub("", said)
        chinese = len(re.findall(r"[一-鿿]", message))
        english = sum(word.isalpha() for word in re.findall(r"[A-Za-z0-9-]+", message))
        if chinese or english > 1:
            return chinese >= english
    return False
