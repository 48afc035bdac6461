"""The team: a coordinator that reads each message, and four specialists."""

from pydantic import BaseModel

from callboard import Agent, Budget
from callboard.guardrails import redact
from callboard.limits import Fallback

from . import customers, instructions, tools


class OrderQuery(BaseModel):
    order_id: tools.OrderNumber


class ParcelQuery(BaseModel):
    tracking_no: tools.TrackingNumber


class NoInput(BaseModel):
    pass


order_agent = Agent(
    name="order_agent",
    mode="task",  # may ask the customer a question, then reports back
    description="Order status: has it shipped, why has it not come? 订单、发货、到哪了",
    instruction=instructions.ORDERS,
    input_schema=OrderQuery,
    output_schema=tools.OrderStatus,
    tools=[tools.get_order_status],
)

logistics_agent = Agent(
    name="logistics_agent",
    mode="single_turn",  # just answers
    description="Track a parcel by its tracking number (SF...). 快递、物流",
    instruction=instructions.LOGISTICS,
    input_schema=ParcelQuery,
    tools=[tools.track_parcel],
)

refund_agent = Agent(
    name="refund_agent",
    mode="task",
    description=(
        "Anything about returning a product or a refund: rules, time limits, requests. 退、退货、退款"
    ),
    instruction=instructions.refunds,
    tools=[tools.answer_question, tools.refund_now, tools.identify],
)

complaint_handler = Agent(
    name="complaint_handler",
    mode="chat",  # takes the conversation over, until it hands back
    description="Anger at the shop or its staff, or a wish for a person. 投诉、太差、生气、转人工",
    instruction=instructions.COMPLAINTS,
    input_schema=NoInput,
    tools=[tools.record_complaint, tools.fetch_person],
)

root_agent = Agent(
    name="front_desk",
    instruction=instructions.front_desk,
    tools=[tools.check_order_first],
    # Any node can be a sub-agent. A small model routes best when the catch-all is listed last.
    sub_agents=[refund_agent, order_agent, logistics_agent, complaint_handler, tools.small_talk],
    budget=Budget(model_calls=20),
    on_stop=Fallback(tools.give_up),
    guardrails=[redact()],  # phone numbers and the like never reach the store or the model
    memory=customers.memory,
)
