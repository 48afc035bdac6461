"""The desk's prompts and grammars on a real engine. benchmarks/support tells how well it answers."""

import re

import pytest

from callboard.examples.support import root_agent


@pytest.mark.local_model
async def test_any_model_gives_a_reply_in_the_customers_language(
    runner_for, tmp_path, monkeypatch, tiny_model
):
    monkeypatch.setenv("SUPPORT_DB", str(tmp_path / "shop.db"))
    desk = runner_for(root_agent, model=tiny_model)
    for message, is_chinese in [("我的订单到哪了？", True), ("Please track parcel SF1234567891", False)]:
        result = await desk.run(message, session=message)
        assert result.status == "done" and result.output
        assert bool(re.search("[一-鿿]", result.output)) == is_chinese
