"""What a customer is told, on one device or two."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.serving import PHONE, mounted, press, say, sign_in
from tests.console.shop import Shop


@pytest.fixture
def shop(browser):
    shop = Shop()
    with mounted(shop.desk, tokens=True) as shop.app:
        yield shop
        shop.is_quick.set()


def lines(page):
    return page.locator(".log :is(.message .content, .receipt strong)")


def test_a_chat_reads_in_order_on_two_devices_and_keeps_its_title_and_draft(shop, page, open_page):
    app = shop.app
    say(app.visit(page, "ann"), "refund A1 89")
    expect(page.locator(".outcome")).to_contain_text("A colleague has to look at this first.")
    phone = app.visit(open_page(**PHONE), "ann", page.url.partition("#/")[2])
    say(phone, "cancel B2")
    question = page.get_by_role("group", name="Cancel order B2?")
    expect(question.get_by_role("button")).to_have_text(["Yes", "No"])
    (asked, approval) = sorted(app.wait(app.runner.inbox()), key=lambda request: not request.for_user)
    with page.expect_request(lambda request: request.method == "POST") as sent:
        press(question, "Yes")
    assert sent.value.post_data_json["reply_to"] == asked.id
    expect(phone.locator(".receipt")).to_contain_text("Confirmed: Cancel order B2?")
    expect(phone.get_by_role("button", name="Yes")).to_have_count(0)

    page.get_by_label("Message", exact=True).fill("Half a thought")
    app.wait(app.runner.answer(approval.id, True))
    order = ["refund A1 89", "cancel B2", "Cancel order B2?", "Yes", "Done: cancel order"]
    order += ["Result: Cancelled B2", "Done: refund", "Result: 已退款 89"]
    for device in (page, phone):
        expect(lines(device)).to_have_text(order)
        expect(lines(device).last).to_be_in_viewport()
        expect(device.locator(".about")).to_have_text(["About: refund A1 89"])
    page.reload()
    expect(lines(page)).to_have_text(order)
    expect(page.locator(".entry .clip")).to_have_text(["refund A1 89"])
    expect(page.get_by_label("Message", exact=True)).to_have_value("Half a thought")
    assert shop.made == [("cancel", "B2"), ("refund", 89)]

    theirs = page.url
    press(page, "Sign out")
    sign_in(page, "bob")
    expect(page.get_by_label("Message", exact=True)).to_have_value("")
    page.goto(theirs)  # nor does the last person's address, from the browser's history, get in the way
    expect(page).to_have_url(re.compile("#/chat$"))
    say(page, "hello")
    expect(lines(page)).to_have_text(["hello", "Noted."])


def test_in_chinese_a_failure_a_refusal_a_file_and_a_slow_reply_are_explained(shop, open_page):
    app, page = shop.app, open_page(locale="zh-CN", **PHONE)
    page.clock.install()
    app.visit(page, "ann")

    def send(text):
        page.get_by_label("消息", exact=True).fill(text)
        press(page, "发送")

    shop.is_down = True
    send("cancel B2")
    press(page, "是")
    told = ["助手暂时无法回复，此事未能办完。", "上面标为已完成的操作仍然有效。"]
    expect(page.get_by_role("alert").locator("p")).to_have_text([*told, re.compile("你可以重试")])
    expect(page.locator(".receipt strong")).to_have_text("已完成：cancel order")
    shop.is_down = False
    press(page, "重试")
    expect(lines(page).last).to_have_text("Result: Cancelled B2")
    assert shop.made == [("cancel", "B2")]

    send("我想赌一把")
    expect(page.get_by_role("alert")).to_have_text(
        "此事无法在这里办理。没有执行任何操作。你可以再发一条消息。"
    )
    picker = page.locator("input[type=file]")
    picker.set_input_files({"name": "发票.txt", "mimeType": "text/plain", "buffer": b"89"})
    press(page, "发送")
    expect(lines(page).last).to_have_text("Noted.")
    expect(page.locator(".message.user").last).to_have_text("发票.txt")
    expect(page.get_by_role("button", name="发票.txt")).to_have_count(1)
    picker.set_input_files({"name": "..", "mimeType": "text/plain", "buffer": b"89"})
    press(page, "发送")
    expect(page.locator(".composer").get_by_role("alert")).to_contain_text("附件添加失败。")
    press(page, "..")

    shop.is_quick.clear()
    send("track A1")
    expect(page.locator(".outcome .spinner")).to_be_visible()
    expect(page.locator(".message.user").last).to_have_text("track A1")
    page.clock.fast_forward(11_000)
    expect(page.get_by_text("这次比平时慢一些")).to_be_visible()

    shop.is_down = True
    shop.is_quick.set()
    expect(page.get_by_role("button", name="重试")).to_be_visible()
    shop.is_down = False
    app.wait(app.runner.resume(app.runs()[0].id))  # by staff, elsewhere
    expect(lines(page).last).to_have_text("Result: On its way")
    expect(page.get_by_role("button", name="重试")).to_have_count(0)


def test_a_colleague_takes_a_hand_over_talks_and_hands_it_back(shop, page, open_page):
    say(shop.app.visit(page, "ann"), "person")
    expect(page.locator(".outcome")).to_contain_text("A colleague is being fetched.")
    shop.app.run("refund A1 5", user="bob")
    desk = shop.app.visit(open_page(), "fay", "inbox")
    desk.get_by_role("link", name="Hand-overs").click()
    expect(desk.locator(".entry .title")).to_have_text(["The kettle leaks"])
    press(desk, "Take it")
    expect(desk.locator(".passing")).to_contain_text("fay took it.")
    say(desk, "Hello, I am Fay.")
    expect(page.locator(".outcome")).to_contain_text("You are talking with fay.")
    expect(page.locator(".message").last).to_have_text("fay (staff)Hello, I am Fay.")
    say(page, "水壶漏水")
    expect(lines(desk)).to_have_text(["person", "One moment, please.", "Hello, I am Fay.", "水壶漏水"])
    press(desk, "Hand back")
    desk.get_by_label("Note").fill("A new one is on its way.")
    press(desk.get_by_role("dialog"), "Hand back")
    expect(desk.locator(".closure")).to_contain_text("fay handed the conversation back")
    expect(page.locator(".message .speaker").last).to_have_text("desk")
    expect(page.get_by_text("You are talking with")).to_have_count(0)
