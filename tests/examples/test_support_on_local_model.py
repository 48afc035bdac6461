"""A short conversation with the real default model. benchmarks/support measures it properly."""

import pytest

from callboard.examples.support import root_agent


@pytest.mark.local_model
@pytest.mark.timeout(900)  # the first run downloads and converts the model
async def test_the_desk_asks_for_a_number_and_answers_in_both_languages(runner_for, tmp_path, monkeypatch):
    monkeypatch.setenv("SUPPORT_DB", str(tmp_path / "shop.db"))
    desk = runner_for(root_agent, model="local:")
    for message, fact in [
        ("我的订单到哪了？", "订单号"),
        ("ORD-20260901-002", "待发货"),
        ("Please track parcel SF1234567891", "is now out for delivery"),
    ]:
        assert fact in (await desk.run(message, session="customer")).output
