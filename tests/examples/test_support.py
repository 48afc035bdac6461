"""The desk's own code, with a scripted model that does exactly as each test says."""

import shutil
import sqlite3
from contextlib import closing
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

from callboard import CallboardError
from callboard.examples import support
from callboard.examples.support import root_agent
from callboard.examples.support.shop import open_shop
from callboard.models import constrained
from callboard.testing import ScriptedModel, call

SMALL, LARGE = "ORD-20260905-004", "ORD-20260905-005"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(support.__file__).parent / "data", tmp_path / "data")
    monkeypatch.setenv("SUPPORT_DATA", str(folder))
    monkeypatch.delenv("SUPPORT_DB", raising=False)
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def desk(runner_for):
    return lambda *script: runner_for(root_agent, model=ScriptedModel(script))


def refunding(order_id):
    return call("refund_agent", request="refund"), call("refund_now", order_id=order_id)


def identifying(order_id):
    return *refunding(order_id), call("identify", order_id=order_id), call("refund_now", order_id=order_id)


async def chat(runner, *messages, session="s"):
    return [await runner.run(message, session=session) for message in messages]


def refunds():
    with closing(sqlite3.connect(".callboard/shop.db")) as db:
        return db.execute("SELECT order_id, amount FROM refunds").fetchall()


def edit(file, old, new):
    text = file.read_text(encoding="utf-8")
    assert old in text
    file.write_text(text.replace(old, new), encoding="utf-8")


async def test_a_small_refund_is_paid_once_at_the_shops_price_after_the_digits_and_a_yes(desk):
    runner = desk(*identifying(SMALL))
    asked = await chat(runner, f"Refund {SMALL}, all ¥9999 of it", "It ends in 5678")
    assert [result.output for result in asked] == [
        f"What are the last four digits of the phone number on order {SMALL}?",
        f"Shall I refund ¥89.00 for order {SMALL} (towel set)?",
    ]
    assert refunds() == []
    [paid] = await chat(runner, "Yes please")
    assert paid.output == f"I have refunded ¥89.00 for order {SMALL} (towel set)."
    second = await desk(*refunding(SMALL)).run(f"我要退款 {SMALL}")
    assert "此前已退款" in second.output
    assert refunds() == [(SMALL, "89.00")]


async def test_signing_in_leaves_a_local_models_prompt_as_it_was_read(runner_for):
    model = ScriptedModel(identifying(SMALL))
    await chat(runner_for(root_agent, model=model), f"Refund {SMALL}", "5678")
    before, after = model.prompts[-2:]
    assert before.system != after.system
    assert constrained.system_text(before) == constrained.system_text(after)


async def test_wrong_digits_pay_nothing_and_guesses_run_out_across_conversations(desk):
    for session, guesses in enumerate([("1111", "2222"), ("3333", "4444"), ("5555", "5678")]):
        said = await chat(desk(*identifying(SMALL)), f"Refund {SMALL}", *guesses, session=f"s{session}")
        assert "do not match" in said[1].output and "cannot verify" in said[2].output
    assert refunds() == []


async def test_another_customers_order_is_not_refunded(desk, data):
    edit(data / "orders.csv", "unopened,C-1001", "unopened,C-1002")
    runner = desk(*identifying(SMALL), *refunding(LARGE))
    *_, other = await chat(runner, f"Refund {SMALL}", "５６７８", "ok", f"Refund {LARGE} too")
    assert other.status == "done" and "cannot verify" in other.output
    assert refunds() == [(SMALL, "89.00")]


async def test_one_message_can_need_two_specialists_in_turn(desk):
    lamp = "ORD-20260901-002"
    runner = desk(call("check_order_first", order_id=lamp), *identifying(lamp))
    first, _, last = await chat(runner, f"Check {lamp}, and if it has not shipped, refund it", "5678", "yes")
    assert "has not shipped yet" in first.said[0] and "last four digits" in first.output
    assert "refunded ¥129.00" in last.output


async def test_a_complaint_can_reach_a_person(desk):
    result = await desk(call("complaint_handler"), call("hand_over")).run("我要找人工客服")
    assert (result.said, result.requests[0].assignee) == (["请稍等，正在为您转接人工客服。"], "support")


def test_a_repeated_attempt_reports_the_same_payment():
    for key, verdict in [("one", "allowed"), ("one", "allowed"), ("two", "already_refunded")]:
        with open_shop() as shop:
            assert shop.refund(SMALL, key).verdict == verdict
    assert len(refunds()) == 1


@pytest.mark.parametrize(
    ("approved", "reply", "paid"),
    [(True, "已退款 ¥1899.00", [(LARGE, "1899.00")]), (False, "未通过主管审批", [])],
)
async def test_a_large_refund_waits_for_a_person_while_the_chat_goes_on(desk, approved, reply, paid):
    [request] = (await chat(desk(*identifying(LARGE)), f"我要退款 {LARGE}", "尾号5678", "确认"))[-1].requests
    assert request.kind == "approval" and f"{LARGE} (tablet, ¥1899.00)" in request.title
    await desk(call("small_talk")).run("在吗？", session="s")
    assert refunds() == []
    assert reply in (await desk().answer(request.id, approved)).output
    assert refunds() == paid


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("today-2,unopened", "today-8,unopened", "too long ago"),
        ("today-2,unopened", "today-2,intact", "opened or damaged"),
        ("1899.00,delivered,,,", "1899.00,shipped,,,SF5", "on its way"),
        ("平板电脑,electronics", "平板电脑,food", "no return policy"),
    ],
)
async def test_nobody_is_asked_about_a_refund_that_the_policy_refuses(desk, data, old, new, why):
    edit(data / "orders.csv", old, new)
    result = await desk(*refunding(LARGE)).run(f"Please refund {LARGE}")
    assert result.status == "done" and why in result.output
    assert refunds() == []


def test_the_last_day_of_the_window_counts(data):
    edit(data / "orders.csv", "today-2,", "today-7,")
    with open_shop() as shop:
        assert shop.assess(LARGE).verdict == "allowed"


@pytest.mark.parametrize("order_id", [SMALL, LARGE])
async def test_a_question_pays_nothing_even_if_the_model_calls_the_refund(desk, order_id):
    script = *identifying(order_id), call("answer_question", product="", category="all"), "Goodbye."
    await chat(desk(*script), f"Can {order_id} be refunded?", "5678", "I was only asking")
    assert refunds() == [] and await desk().inbox() == []


async def test_an_invented_number_is_asked_for_in_the_customers_language(desk):
    runner = desk(*refunding(SMALL), *identifying(SMALL)[1:])
    assert (await runner.run("我要退款", session="s")).output == "请告诉我您的订单号。"
    assert refunds() == []
    *_, paid = await chat(runner, SMALL.lower(), "5678", "好的")
    assert paid.output == f"订单 {SMALL}（毛巾套装）已退款 ¥89.00。"


async def test_a_parcel_is_found_by_its_orders_number(desk):
    number = {"tracking_no": "ORD-20260901-001"}
    runner = desk(call("logistics_agent", **number), call("track_parcel", **number))
    output = (await runner.run("Where is ORD-20260901-001?")).output
    assert "has shipped" in output and "now at the Guangzhou transit centre" in output


async def test_a_complaint_is_kept_in_the_customers_own_words(desk):
    assert "编号 1" in (await desk(call("complaint_handler"), call("record_complaint")).run("太差了")).output
    with closing(sqlite3.connect(".callboard/shop.db")) as db:
        assert db.execute("SELECT text FROM complaints").fetchall() == [("太差了",)]


async def test_a_returning_customer_is_reminded_of_their_own_last_order(desk):
    for number in (LARGE, SMALL):
        script = call("order_agent", order_id=number), call("get_order_status", order_id=number)
        await desk(*script).run(f"Where is {number}?", user="u1")
    asked = [
        await desk(call("order_agent", order_id="")).run("我的订单呢", user=user)
        for user in ("u1", "u2", None)
    ]
    assert [result.output for result in asked] == [
        f"请告诉我您的订单号。 您上次咨询的订单是 {SMALL}。",
        *["请告诉我您的订单号。"] * 2,
    ]


async def test_a_phone_number_is_kept_out_of_a_complaint(desk):
    await desk(call("complaint_handler"), call("record_complaint")).run("太差了，打13812345678找我")
    with closing(sqlite3.connect(".callboard/shop.db")) as db:
        assert db.execute("SELECT text FROM complaints").fetchall() == [("太差了，打[phone]找我",)]


async def test_a_model_that_gets_nowhere_ends_in_an_apology_within_the_budget(desk):
    result = await desk(*(call(f"unknown_{n}") for n in range(99))).run("Can you help me?")
    assert (result.output.startswith("Sorry"), result.usage.model_calls) == (True, 20)


def test_edited_files_are_followed_and_paid_refunds_stay(data):
    with open_shop() as shop:
        shop.refund(SMALL, "key")
    edit(data / "orders.csv", "towel set", "bath mat")
    with open_shop() as shop:
        case = shop.assess(SMALL)
    assert (case.order.item, case.verdict) == ("bath mat", "already_refunded")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk", "utf-16"])
def test_a_spreadsheets_export_is_read(data, encoding):
    lines = [
        "九月订单",
        "",
        "Order ID;Item;Category;Amount;Status;Delivered On;Condition",
        ";;;;;;",
        "a-1; 台灯 ;Home;1.299,50;已签收;2026/9/6;完好",
    ]
    (data / "orders.csv").write_bytes("\r\n".join(lines).encode(encoding))
    with open_shop() as shop:
        order = shop.order("A-1")
    assert (order.item, order.amount, order.delivered_on) == ("台灯", Decimal("1299.50"), date(2026, 9, 6))


@pytest.mark.parametrize(
    ("day", "other", "amount"),
    [
        ("9/6/2026", "9/16/2026", "$1,299.50"),
        ("06.09.26 14:30", "31.08.2026", "1.299,50 €"),
        ("46271", "46272.5", "1.2995E+03"),
        ("46271", "46272", "1299.5000"),
        ("46271", "46272", "1299.4999999999998"),
        ("6-Sep-26", "9/9/2026", "￥1 299.5"),
        ("Sunday, September 6th, 2026", "20260907", "1299.50元"),
    ],
)
def test_dates_and_amounts_are_read_as_spreadsheets_save_them(data, day, other, amount):
    rows = [f"A-{n};lamp;home;{amount};delivered;{each};intact" for n, each in enumerate([day, other])]
    lines = ["order_id;item;category;amount;status;delivered_on;condition", *rows]
    (data / "orders.csv").write_text("\n".join(lines), encoding="utf-8")
    with open_shop() as shop:
        order = shop.order("A-0")
    assert (order.amount, order.delivered_on) == (Decimal("1299.50"), date(2026, 9, 6))
    edit(data / "orders.csv", f"A-1;lamp;home;{amount}", "A-1;lamp;home;£5 or $6")
    with pytest.raises(CallboardError, match="Use one currency"), open_shop():
        pass


@pytest.mark.parametrize("category", ["Home.", "ｈｏｍｅ"])
def test_a_loosely_typed_row_still_finds_its_policy(data, category):
    edit(data / "orders.csv", "towel set,毛巾套装,home", f"towel\xa0set\0,毛巾套装,{category}")
    edit(data / "policies.csv", ",15,", ",１５,")
    with open_shop() as shop:
        case = shop.assess(SMALL)
    assert (case.order.item, case.policy.days, case.verdict) == ("towel set", 15, "allowed")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "2026-09-06",
            "06/09/2026",
            r"line 4: delivered_on is '06/09/2026': write a date with the year first",
        ),
        ("399.00", "1.399", r"line 2: amount is '1.399'"),
        ("preparing", "lost", r"line 3: status is 'lost'.*'shipped'"),
        ("ORD-20260901-002", "ORD-20260901-001", r"line 3: ORD-20260901-001 is listed twice"),
        ("today-3,intact", "today-3,", r"line 5: .*needs delivered_on and condition"),
        (",amount,", ",price,", r"has no column 'amount'"),
        ("399.00", "", r"line 2: amount is empty"),
        ("ORD-20260907-007", "TOTAL", r"line 8: order_id is 'TOTAL': .* like ORD-51"),
        ("desk lamp", '"desk lamp', r"double quote that is not closed .* line 3"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line_and_cause(data, old, new, message):
    edit(data / "orders.csv", old, new)
    with pytest.raises(CallboardError, match=rf"orders\.csv.*{message}"), open_shop():
        pass


async def test_a_missing_file_fails_the_run_before_any_model_can_improvise(desk, data):
    (data / "parcels.csv").unlink()
    result = await desk().run("hello")
    assert result.status == "failed" and "parcels.csv" in result.reason


async def test_asking_twice_opens_one_approval(desk):
    *_, first = await chat(desk(*identifying(LARGE)), f"Refund {LARGE}", "5678", "yes")
    [same] = await chat(desk(*refunding(LARGE)), f"Refund {LARGE}")
    _, other = await chat(desk(*identifying(LARGE)), f"Refund {LARGE}", "5678", session="t")
    assert "requested already" in same.output and "requested already" in other.output
    assert [request.id for request in await desk().inbox()] == [first.requests[0].id]
    await desk().answer(first.requests[0].id, True)
    assert (
        "already been refunded" in (await desk(*refunding(LARGE)).run(f"Refund {LARGE}", session="s")).output
    )
    assert refunds() == [(LARGE, "1899.00")]


async def test_each_complaint_of_a_session_is_recorded(desk):
    await desk(call("complaint_handler"), call("record_complaint")).run("太差了", session="s")
    assert "编号 2" in (await desk(call("record_complaint")).run("还很慢", session="s")).output


async def test_the_customer_and_the_approver_are_shown_the_files_own_currency(desk, data):
    edit(data / "orders.csv", "1899.00", "$1899.00")
    _, asked, held = await chat(desk(*identifying(LARGE)), f"Refund {LARGE}", "5678", "yes")
    assert "refund $1899.00" in asked.output and "$1899.00" in held.requests[0].title
