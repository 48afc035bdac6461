import pytest

from callboard import CallboardError
from callboard.examples.finance import root_agent
from callboard.examples.finance.tools import calculator
from callboard.testing import ScriptedModel


async def test_the_tools_give_what_a_ratio_needs_and_the_reply_names_its_source(runner_for):
    steps = [
        "get_stock_price[苹果，MSFT]",
        "get_financial_statement[aapl]",
        "get_stock_price[TSLA]",
        "calculator[170 / 6.15, -(1 + 2)]",
        "finish[27.64]",
    ]
    model = ScriptedModel([f"Thought: Next.\nAction: {step}" for step in steps])
    result = await runner_for(root_agent, model=model).run("What is Apple's P/E?")
    price, earnings, unknown, ratio = (prompt.messages[-1].text for prompt in model.prompts[1:])
    assert (
        '"price":170.0' in price
        and '"earnings_per_share":6.15' in earnings
        and ratio.endswith("[27.64,-3.0]")
    )
    assert "It has AAPL, MSFT" in unknown
    assert result.output == "27.64\n(From sample data, not real figures.)"


@pytest.mark.parametrize("text", ["__import__('os')", "9 ** 9 ** 9", "price / eps", "1 +"])
def test_the_calculator_does_only_arithmetic(text):
    with pytest.raises(CallboardError, match="not arithmetic"):
        calculator(text)
