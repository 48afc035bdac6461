"""What counts as a yes, on model-labelled replies."""

import gzip
import itertools
import json
import re

import pytest

from callboard.policies.conversation.assent import is_no, is_yes
from tests.helpers import ROOT

AIRLINE = ROOT.parent / "shared/data/airline/conversations.jsonl.gz"
ENGLISH, CHINESE = "Cancel order A1 and refund $1,299.00?", "确认取消订单 A1 并退款 ¥1299.00 吗？"

PLAIN = {
    ENGLISH: """
        yes sir | Yes, continue | yes thanks a lot | Yes, that's the one | Yes I'm sure
        yes | Yes. | YES!! | y | yep | Yeah, go ahead | ok | Okay, thanks | sure | Sure thing | confirm
        Confirmed, thank you | Yes please | Please do | Do it | That's right | Correct | Sounds good to me
        👍 | Yes, cancel it | Yes, cancel order A1 | Yes, please proceed with the cancellation | I confirm
        Absolutely | Yes, refund the $1299 | Go for it | Alright, let's do it | That works for me
        Yes I do | ｙｅｓ
    """,
    CHINESE: """
        好的呢 | 恩 | 確認 | 沒問題 | 确认，退1299元
        好 | 好的 | 好的，谢谢 | 是 | 是的 | 对 | 对的对的 | 嗯嗯 | 可以 | 可以的 | 行 | 行吧 | 确认 | 确定
        确认取消 | 没问题 | 没错 | 同意 | 是的，请取消 | 好的，帮我取消订单 A1 | 麻烦了，确认 | 嗯，退款吧
        OK，谢谢 | 就这样吧 | 确认无误 | 好嘞 | 当然可以 | 是的，麻烦你了 | 确认，请办理 | 好呀
    """,
}
OTHERS = {
    ENGLISH: """
        I do want the order | I want to correct my order | Go ahead with my order | you sure | No - problem
        I'd like to confirm the details | I want to be sure | I will confirm | Yes I want the order
        no | No thanks | Don't | Not yet | Yes? | yes, the other one | Yes, cancel A2 | Yes, cancel A11
        Yes, but refund $1,399 | Yes if it is free | Yes, cancel both | Yes, cancel all of them
        Yes, cancel everything | Yes, refund $12.99 | OK, wait | ok so what is the fee | Is that right
        Yeah right | I'm ok | Thanks | Hello | Maybe | Cancel | yes no | Yes, do not cancel
        Sure, tomorrow | Yes, and A2 as well | Make sure | A1 | .
    """,
    CHINESE: """
        我确认一下 | 这是我的订单 | 你确定 | 对了 | 订单没问题 | 是我 | 你行你办 | 确认订单
        这个我要的 | 不確認
        不 | 不要 | 不用了 | 不可以 | 不确认 | 不对 | 先不取消 | 别取消 | 好吗 | 可以吗 | 是吗？ | 确定？
        好的，但是等一下 | 对，另一个 | 是的，取消 A2 | 好的，都取消 | 可以，如果免费 | 好像不对 | 行不行
        有问题 | 没确认 | 谢谢 | 你好 | 算了 | 好了 | 对吧 | 我再想想 | 好的，退款 1399 | 确认个屁 | 是不是
    """,
}


def replies(table):
    return [(one.strip(), asked) for asked, text in table.items() for one in re.split("[|\n]", text.strip())]


def test_plain_assents_count_and_nothing_else_does():
    missed = [reply for reply, question in replies(PLAIN) if not is_yes(reply, question)]
    assert len(missed) <= len(replies(PLAIN)) / 10, missed
    assert [reply for reply, question in replies(OTHERS) if is_yes(reply, question)] == []
    assert [reply for reply, question in replies(PLAIN) if is_no(reply, question)] == []


# Of the airline's distinct replies, by their order: those that assent and add nothing to the question.
AIRLINE_PLAIN = {
    4, 5, 13, 16, 22, 61, 63, 87, 88, 126, 154, 172, 175, 184, 186, 195, 233, 241, 249, 270, 279, 283, 286,
    289, 301, 313, 346, 351, 356, 363, 372, 381, 382, 386, 389, 391, 411, 420, 440, 444, 453, 456, 472, 483,
    487, 489, 524, 537, 538, 552, 576, 578, 580, 588, 591, 594, 610, 628, 646
}  # fmt: skip


@pytest.mark.skipif(not AIRLINE.exists(), reason="needs ../shared/data")
def test_together_with_the_replies_of_the_airlines_customers():
    asked = {}
    with gzip.open(AIRLINE, "rt", encoding="utf-8") as file:
        for messages in (json.loads(line)["messages"] for line in file):
            for question, reply in itertools.pairwise(messages):
                if reply["role"] == "user":
                    asked.setdefault(reply["content"], question["content"] or "")
    counted = {number for number, pair in enumerate(asked.items()) if is_yes(*pair)}
    assert len(asked) > 500 and counted <= AIRLINE_PLAIN
    written = [is_yes(*pair) for pair in replies(PLAIN)]
    assert len(counted) + sum(written) >= 0.9 * (len(AIRLINE_PLAIN) + len(written))
