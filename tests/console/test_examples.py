"""The bundled examples, each taken through the console as a person would."""

import contextlib
import json
import sqlite3

import pytest
from playwright.sync_api import expect

from callboard import SOP, tool
from tests.console.serving import PHONE, mounted, press, say
from tests.examples.research_script import reply
from tests.models.server import chat

SMALL, LARGE = "ORD-20260905-004", "ORD-20260905-005"


@pytest.fixture(scope="module")
def support(serve):
    return serve("support")


def refunding(order_id):
    return chat(calls=[("refund_agent", {"request": "refund"})]), chat(
        calls=[("refund_now", {"order_id": order_id})]
    )


def identifying(order_id):
    again = refunding(order_id)[1]
    return again, chat(calls=[("identify", {"order_id": order_id})]), again


def give_digits_and_confirm(page):
    expect(page.locator(".message.assistant").last).to_contain_text("last four digits")
    say(page, "5678")
    expect(page.locator(".message.assistant").last).to_contain_text("Shall I refund")
    press(page, "Yes")


def test_a_chat_shows_who_works_and_goes_on_after_a_question(support, page):
    support.model.script(*refunding(""), *identifying(SMALL))
    page.goto(support.url)
    say(page, "I want a refund")
    expect(page.locator(".message.assistant .speaker")).to_have_text("refund_agent")
    say(page, SMALL)
    give_digits_and_confirm(page)
    expect(page.locator(".message.assistant").last).to_contain_text("I have refunded ¥89.00")
    expect(page.locator(".message.user")).to_have_text(["I want a refund", SMALL, "5678", "Yes"])
    expect(page.locator(".call .name")).to_contain_text(["refund_agent", "refund_now"])
    said = page.locator(".message").all_text_contents()
    page.reload()
    expect(page.locator(".message")).to_have_text(said)

    page.get_by_role("link", name="View run").click()
    expect(page.get_by_label("Step details")).to_contain_text("You are the front desk of an online shop.")
    page.get_by_role("link", name="Graph").click()
    expect(page.locator(".node.visited", has_text="refund_now")).to_be_visible()
    expect(page.locator(".node:not(.visited)", has_text="track_parcel")).to_be_visible()
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("link", name="Cost").click()
    expect(page.get_by_role("row", name="refund_agent")).to_contain_text("→")


def test_a_refund_is_approved_on_a_phone_after_the_server_was_killed(support, page, open_page):
    support.model.script(refunding(LARGE)[0], *identifying(LARGE))
    page.goto(support.url)
    say(page, f"Please refund {LARGE}")
    give_digits_and_confirm(page)
    expect(page.locator(".pending")).to_contain_text("¥1899.00")
    support.kill()
    expect(page.get_by_text("The server cannot be reached. Trying again")).to_be_visible()
    support.start()

    phone = open_page(**PHONE)
    phone.goto(f"{support.url}#/inbox")
    phone.get_by_role("link", name=LARGE).click()
    expect(phone.locator(".context .message.user")).to_have_text([f"Please refund {LARGE}", "5678", "Yes"])
    assert phone.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
    expect(phone.locator(".request .actions .button")).to_have_text(["Approve", "Reject"])
    press(phone, "Approve")
    expect(phone.get_by_text("Your answer is recorded")).to_be_visible()

    expect(page.locator(".message.assistant").last).to_contain_text("I have refunded ¥1899.00")
    expect(page.get_by_text("The server cannot be reached. Trying again")).to_be_hidden()
    phone.goto(f"{support.url}#/run?id={support.api('runs')['items'][0]['id']}&tab=graph")
    expect(phone.locator(".node", has_text="front_desk")).to_be_in_viewport(ratio=0.9)
    with contextlib.closing(sqlite3.connect(support.folder / ".callboard/shop.db")) as shop:
        assert shop.execute("SELECT amount FROM refunds WHERE order_id = ?", [LARGE]).fetchall() == [
            ("1899.00",)
        ]


def researching(body):
    fields = body["response_format"]["json_schema"]["schema"]["properties"]
    return chat(json.dumps(reply(fields, body["messages"][-1]["content"])))


def test_a_research_plan_is_edited_and_the_edit_is_what_runs(serve, page):
    research = serve("research")
    research.model.script(researching)
    page.goto(research.url)
    say(page, "A report on smart coffee machines")
    page.locator(".pending").click()
    press(page, "Edit")

    def task(name):
        return page.get_by_role("group", name=name, exact=True)

    expect(task("competitors").get_by_label("A person confirms")).to_be_visible()  # what is set is not folded
    press(task("question_2"), "Remove this task")
    task("question_1").get_by_label("Brief").fill("How fast does the market grow?")
    task("competitors").get_by_label("Name").fill("rivals")
    task("rivals").get_by_label("chart").check()
    expect(task("rivals")).to_contain_text("waits for itself")
    press(page, "Approve as edited")
    task("rivals").get_by_label("chart").uncheck()
    press(page, "Approve as edited")

    page.locator(".closure").get_by_role("link", name="Correction").click()
    page.get_by_role("button", name="Remove").last.click()
    expect(page.locator(".diff del")).to_contain_text("Morrowcup")
    press(page, "Accept")
    expect(page.get_by_text("Your answer is recorded")).to_be_visible()
    run = research.reaches(research.api("runs")["items"][0])
    names = {step["name"] for step in research.api(f"runs/{run['id']}/steps")["steps"]}
    assert {"question_1", "rivals", "analyses:2"} <= names and not {"question_2", "analyses:3"} & names
    assert any("How fast does the market grow?" in str(body) for body in research.model.bodies)

    page.goto(f"{research.url}#/chat?session={run['session']}")
    expect(page.get_by_role("heading", name="Smart coffee machines", exact=True)).to_be_visible()
    expect(page.get_by_role("img", name="chart.png")).not_to_have_js_property("naturalWidth", 0)


def judging(body):
    fields = body["response_format"]["json_schema"]["schema"]["properties"]
    return chat(json.dumps({name: field.get("enum", ["It crashes."])[0] for name, field in fields.items()}))


def test_a_ticket_is_opened_and_moved_to_closed(serve, page):
    tickets = serve("tickets")
    tickets.model.script(judging)
    page.goto(tickets.url)
    press(page, "New case")
    page.get_by_label("user_id").fill("u-17")
    page.get_by_label("description").fill("The app crashes whenever I open an invoice.")
    press(page, "Start")
    events = page.locator(".standing").get_by_role("button")
    expect(events).to_have_text(["responded", "resolved"])
    press(page, "resolved")
    page.get_by_label("note").fill("已修复")
    press(page, "Send")
    expect(events).to_have_text(["confirmed", "reopened"])
    press(page, "confirmed")
    page.get_by_label("rating").select_option("5")
    press(page, "Send")
    states = ["NEW", "CLASSIFYING", "CLASSIFIED", "ASSIGNED", "RESOLVED", "CLOSED"]
    expect(page.locator(".trail strong")).to_have_text(states)
    expect(page.locator(".trail > li").last).to_contain_text("local")
    expect(events).to_have_count(0)

    page.get_by_role("link", name="Back").click()
    page.get_by_role("link", name="CLOSED 1").click()
    expect(page.get_by_role("row", name="u-17")).to_contain_text("CLOSED")
    [case] = tickets.api("cases?state=CLOSED")["items"]
    assert (case["data"]["note"], case["data"]["rating"]) == ("已修复", 5)


def test_under_a_prefix_a_case_past_its_timer_is_marked_overdue(page):
    waiting = {"events": {"完成": {"to": "已关闭"}}, "after": {"1s": {"set": {"late": True}}}}
    states = {"处理中": waiting, "已关闭": {"final": True}}
    sop = SOP("工单", initial="处理中", states=states, case={"title": "str", "owner": "str"})
    with mounted(sop, "/ops/console") as app:
        url = app.url
        page.goto(url)
        press(page, "New case")
        page.get_by_label("title").fill("打印机坏了")
        page.get_by_label("owner").fill("user-1024")
        press(page, "Start")
        expect(page.get_by_role("heading", level=1)).to_have_text("打印机坏了")
        expect(page.locator(".standing")).to_contain_text("Overdue")
        page.get_by_role("link", name="Back").click()
        page.get_by_role("link", name="处理中 1").click()
        expect(page.get_by_role("row", name="打印机坏了")).to_contain_text("Overdue")
        page.close()


def test_a_stale_screen_sends_nothing_and_the_trail_tells_what_people_did(page):
    pay = tool(lambda amount: None, name="pay", approval=True)
    states = {
        "OPEN": {
            "next": [{"do": pay, "to": "PAID"}],
            "events": {"amend": {"fields": ["amount"]}, "close": "END"},
        },
        "PAID": {"events": {"close": "END"}},
        "END": {"final": True},
    }
    with mounted(SOP("claim", initial="OPEN", states=states, case={"amount": "int"}), "/c") as app:
        url = app.url
        page.goto(url)
        press(page, "New case")
        page.get_by_label("amount").fill("9000")
        press(page, "Start")
        press(page, "amend")
        page.get_by_label("amount").fill("5000")
        press(page, "Send")
        expect(page.locator(".trail")).to_contain_text("Withdrawn")
        press(page, "close")
        (request,) = page.request.get(f"{url}api/inbox").json()["items"]
        edit = {"value": {"edit": {"amount": 1200}}, "reason": "超出标准"}
        assert page.request.post(f"{url}api/requests/{request['id']}/answer", data=edit).ok
        with page.expect_response("**/events") as sent:
            press(page, "Send")
        assert sent.value.status == 409
        expect(page.get_by_role("dialog")).to_contain_text("the case has changed")
        press(page, "Cancel")
        expect(page.locator(".standing")).to_contain_text("PAID")
        expect(page.locator(".trail > li").nth(-2)).to_contain_text("Approved as edited")
        expect(page.locator(".trail > li").last).to_contain_text("1200")
        page.close()
