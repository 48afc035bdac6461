"""A ReAct agent that compares companies' P/E ratios. `callboard show` prints each of its thoughts."""

from callboard import Agent

from .tools import calculator, get_financial_statement, get_stock_price

# The worked example is for small models, which copy a pattern better than they follow a description.
INSTRUCTION = """\
You compare the P/E ratios of companies. P/E is the price divided by the earnings per share. \
Get every number from a tool. For example:

Question: Compare the P/E of Nike and Sony.
Thought: First I need both prices.
Action: get_stock_price[Nike, Sony]
Observation: {"Nike":{"price":80.0},"Sony":{"price":90.0}}
Thought: Now I need their earnings per share.
Action: get_financial_statement[Nike, Sony]
Observation: {"Nike":{"earnings_per_share":4.0},"Sony":{"earnings_per_share":3.0}}
Thought: Now I divide each price by its earnings per share.
Action: calculator[80.0 / 4.0, 90.0 / 3.0]
Observation: [20.0,30.0]
Thought: I have both ratios, so I can finish.
Action: finish[Nike has a P/E of 20.0, and Sony has a P/E of 30.0.]"""

root_agent = Agent(
    name="analyst",
    protocol="react",
    instruction=INSTRUCTION,
    tools=[get_stock_price, get_financial_statement, calculator],
    reply="{result}\n(From sample data, not real figures.)",
    max_turns=10,
)
