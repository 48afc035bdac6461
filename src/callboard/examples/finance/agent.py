"""A ReAct agent that compares companies' P/E ratios. `callboard show` prints each of its thoughts."""

from callboard import Agent

from .tools import calculator, get_financial_statement, get_stock_price

# The worked example is for small models, which copy a pattern better than they follow a description.
INSTRUCTION = """\
You compare the P/E ratios of companies. P/E is the price divided by the earnings per share. \
Get every number from a tool. For example:

Question: Compare the P/E of XX and YY.
Thought: I need the price of XX.
Action: get_stock_price[XX]
Observation: {"ticker":"XX","price":80.0}
Thought: I need the earnings of XX.
Action: get_financial_statement[XX]
Observation: {"ticker":"XX","earnings_per_share":4.0}
Thought: I divide to get the P/E of XX.
Action: calculator[80.0 / 4.0]
Observation: 20.0
Thought: XX is done. I need the price of YY.
Action: get_stock_price[YY]
Observation: {"ticker":"YY","price":90.0}
Thought: I need the earnings of YY.
Action: get_financial_statement[YY]
Observation: {"ticker":"YY","earnings_per_share":3.0}
Thought: I divide to get the P/E of YY.
Action: calculator[90.0 / 3.0]
Observation: 30.0
Thought: I have both. 20.0 is less than 30.0.
Action: finish[XX has a P/E of 20.0, and YY has a P/E of 30.0. XX has the lower one.]"""

root_agent = Agent(
    name="analyst",
    protocol="react",
    instruction=INSTRUCTION,
    tools=[get_stock_price, get_financial_statement, calculator],
    reply="{result}\n(From sample data, not real figures.)",
    max_turns=12,
)
