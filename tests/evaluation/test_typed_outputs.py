import json

import pytest

from callboard.evaluation import evaluate

REPLY = {"replies": [{"text": 'You get a full\nrefund on the 27" 显示器, see C:\\new.'}], "amount": 12}


@pytest.mark.parametrize("output", [REPLY, json.dumps(REPLY), {"body": json.dumps(REPLY)}])
async def test_checks_see_the_text_and_not_its_escapes(output):
    def draft(question: str):
        return output

    sought = [("contains", text) for text in ("full refund", '27" 显示器', "C:\\new", "12")]
    sought += [("matches", pattern) for pattern in (r"full\s+refund", r"^You get", r"new\.$")]
    cases = [{"input": "?", sign + check: [text]} for check, text in sought for sign in ("", "not_")]
    assert [one.passed for one in (await evaluate(draft, cases)).attempts] == [True, False] * len(sought)


async def test_a_curled_quote_is_the_plain_one():
    def draft(question: str):
        return "We can't refund “B2”."

    checks = [{"contains": "can’t"}, {"expected": 'we can’t refund "B2".'}, {"not_contains": "can’t"}]
    report = await evaluate(draft, [{"input": "?", **check} for check in checks])
    assert [one.passed for one in report.attempts] == [True, True, False]
