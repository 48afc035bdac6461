"""A full inbox, a request with all that bears on it, and cases."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from callboard.testing import FakeClock
from tests.console.serving import PHONE, mounted, press
from tests.console.shop import Bench, Shop, claims


async def together(works):
    return await asyncio.gather(*works)


def test_a_full_inbox_is_searched_and_sorted_and_back_keeps_it(page):
    clock = FakeClock(datetime.now(UTC) - timedelta(minutes=90))
    with mounted(Shop().desk, tokens=True, clock=clock) as app:
        app.wait(together(app.runner.run("help", user=f"idle{n}") for n in range(51)))
        app.run("我的水壶漏水了", user="王芳", session="kettle")
        app.run("refund K7 1899", user="王芳", session="kettle")
        app.visit(page, "fay", "inbox")
        expect(page.locator(".nav .count")).to_have_text("1")
        expect(page.locator(".entry")).to_have_text([re.compile("王芳1,899.*K7.*finance")])

        clock.advance(3601)
        expect(page.locator(".passing")).to_contain_text("overdue with finance, so it was escalated to cfo")
        expect(page.get_by_role("button", name="Approve")).to_be_hidden()
        app.wait(together(app.runner.run(f"refund A{n} {n + 1}", user=f"u{n}") for n in range(55)))
        page.get_by_label("Search").fill("漏水")
        expect(page.locator(".entry .who")).to_have_text(["王芳"])
        page.get_by_label("Search").fill("")
        page.get_by_label("Overdue").check()
        expect(page.locator(".entry .deadline.late")).to_have_count(1)
        expect(page.locator(".entry")).to_have_count(1)
        page.get_by_label("Overdue").uncheck()
        page.get_by_label("Mine").check()
        page.get_by_label("Sort by").select_option("Largest amount")
        expect(page.locator(".entry .amount").first).to_have_text("55")
        press(page, "Show more")
        page.locator(".entry", has_text="u0").click()
        page.get_by_label("Reason").fill("Checked the receipt")
        page.get_by_role("link", name="View run").click()
        expect(page.get_by_role("tree")).to_be_visible()
        page.go_back()
        expect(page.locator(".entry")).to_have_count(55)
        expect(page.locator(".entry[aria-current]")).to_be_in_viewport()
        expect(page.get_by_label("Mine")).to_be_checked()
        expect(page.get_by_label("Reason")).to_have_value("Checked the receipt")

        page.get_by_role("link", name="Runs", exact=True).click()
        page.get_by_label("Search").fill("水壶")
        expect(page.locator("tbody a")).to_have_text(["我的水壶漏水了"])
        page.get_by_role("link", name="我的水壶漏水了").click()
        page.get_by_role("link", name="Back").click()
        expect(page.get_by_label("Search")).to_have_value("水壶")
        expect(page.locator("tbody a")).to_have_text(["我的水壶漏水了"])


def test_a_request_shows_what_led_to_it_refuses_a_bad_edit_and_says_how_it_ended(page, open_page):
    shop, clock = Shop(), FakeClock()
    with mounted(shop.desk, tokens=True, clock=clock) as app:
        story = "The kettle leaks. " * 20 + "That is why."
        for text in (story, "cancel B2", "yes", "refund A1 1899"):
            clock.advance(1)
            run = app.run(text, user="ann", session="s")
        app.visit(page, "fay", "inbox")
        expect(page.locator(".context .message.user")).to_have_text(
            [story, "cancel B2", "yes", "refund A1 1899"]
        )
        expect(page.locator(".request .effects")).to_contain_text("cancel_order(order_id: B2) Done")
        press(page, "Edit")
        page.get_by_label("amount", exact=True).fill("2500")
        press(page, "Approve as edited")
        expect(page.get_by_role("alert")).to_contain_text(re.compile("not recorded.*Refunds stop at 2,000."))
        page.get_by_role("link", name="View run").click()
        page.get_by_role("link", name="Inbox").click()
        expect(page.get_by_label("amount", exact=True)).to_have_value("2500")

        phone = app.visit(open_page(locale="zh-CN", **PHONE), "李敏", f"inbox?request={run.requests[0].id}")
        expect(phone.get_by_text("此请求须由其他人处理。")).to_be_visible()
        press(page, "Reassign")
        page.get_by_role("dialog").get_by_label("Assignee").fill("李敏")
        press(page.get_by_role("dialog"), "Reassign")
        expect(phone.locator(".passing")).to_contain_text("fay 已转交给 李敏。")
        assert phone.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
        press(phone, "编辑")
        phone.get_by_label("amount", exact=True).fill("1500")
        press(phone, "按修改批准")
        expect(page.locator(".closure")).to_contain_text(
            re.compile("李敏 approved this request.*1899 → 1500.*Done")
        )
        assert shop.made[1:] == [("refund", 1500)]

        fork = app.wait(app.runner.fork(run.run_id, run.requests[0].path))
        page.goto(f"{app.url}#/inbox?request={fork.requests[0].id}")
        expect(page.locator(".request")).to_contain_text(
            "This is a fork, and what you approve really happens."
        )
        for shown in ("escalated to cfo", "This request expired with no answer"):
            clock.advance(3601)
            expect(page.locator(".request")).to_contain_text(shown)

        app.run("exchange C3", user="bob")
        page.get_by_role("link", name="exchange").click()
        expect(page.locator(".request .actions .button")).to_have_text(["Approve", "Reject"])
        page.goto(f"{app.url}#/run?id={app.run('refund A2 9000').run_id}")
        page.get_by_role("treeitem", name="Refused").click()
        expect(page.get_by_label("Step details")).to_contain_text("Refused by a rule: Refunds stop at 2,000.")


def test_an_edit_that_a_validator_or_a_plans_rule_refuses_is_not_lost(page, open_page):
    bench = Bench()
    with mounted(bench.root) as app:
        run = app.run("label")
        press(app.visit(page, None, "inbox"), "Edit")
        page.get_by_label("postcode").fill("000000")
        press(page, "Approve as edited")
        expect(page.get_by_role("alert")).to_contain_text("没有这个邮编")
        assert app.wait(app.runner.inbox()) == run.requests
        page.goto(f"{app.url}#/inbox?request={app.run('wrench').requests[0].id}")
        expect(page.locator("form .pairs")).to_have_text("toolwrenchto李敏")

    with mounted(bench.project) as app:
        run, page = app.run("Ship it"), app.visit(open_page(), None, "inbox")
        press(page, "Edit")
        press(page.get_by_role("group", name="b", exact=True), "Remove this task")
        last = page.get_by_role("group", name="c", exact=True)
        expect(last.get_by_role("checkbox", name="a", exact=True)).to_be_checked()
        last.get_by_label("Brief").fill("a secret")
        press(page, "Approve as edited")
        expect(page.get_by_role("alert")).to_contain_text("No task may be secret.")
        last.get_by_label("Brief").fill("Tell everyone")
        press(page, "Approve as edited")
        expect(page.get_by_text("Your answer is recorded")).to_be_visible()
        page.goto(f"{app.url}#/run?id={run.run_id}&tab=graph")
        expect(page.locator(".run-head")).to_contain_text("Done")
        expect(page.locator(".edge text.taken")).to_contain_text(["summed up"])
        expect(page.locator(".edge text:not(.taken)")).to_contain_text(["feedback", "replan"])


def test_cases_are_paged_searched_sent_events_voted_on_and_charted(open_page):
    clock, page = FakeClock(), open_page(timezone_id="Asia/Shanghai")
    with mounted(claims(), tokens=True, clock=clock) as app:
        claimed = [{"purpose": f"出差 {number}", "amount": number} for number in range(52)]
        runs = [app.run(claim, user="ann") for claim in claimed]
        clock.advance(hours=36)
        app.visit(page, "fay", "cases?state=DRAFT")
        expect(page.locator("tbody tr")).to_have_count(50)
        receipt = [("发票.pdf", b"%PDF")]
        app.wait(app.runner.send(runs[49].run_id, "submit", {"pay_on": "2030-01-05"}, files=receipt))
        press(page, "Show more")
        expect(page.locator("tbody tr")).to_have_count(52)

        page.get_by_label("Search").fill("出差 37")
        expect(page.locator("tbody tr")).not_to_have_count(52)
        page.get_by_role("link", name="purpose: 出差 37 · amount: 37").click()
        press(page, "submit")
        page.get_by_label("receipt").set_input_files({"name": "机票.png", "mimeType": "", "buffer": b"x"})
        page.get_by_label("pay_on").fill("2030-01-05")
        press(page, "Send")
        expect(page.locator(".pending")).to_have_count(3)
        expect(page.locator(".pairs").first).to_contain_text("机票.png")
        page.locator(".pending", has_text="finance").click()
        expect(page.locator(".request")).to_contain_text("Nobody has voted yet.")
        with page.expect_download() as saved:
            press(page.locator(".request"), "机票.png")
        assert saved.value.path().read_bytes() == b"x"
        (theirs,) = [r for r in app.wait(app.runner.get(runs[37].run_id)).requests if r.assignee == "李敏"]
        app.wait(app.runner.answer(theirs.id, True, by="李敏", reason="属实"))
        expect(page.locator(".request .trail")).to_have_text(re.compile("^Approved李敏.*属实$"))
        press(page, "Approve")
        page.get_by_role("link", name="Open case").click()
        press(page, "annotate")
        page.get_by_label("remark").fill("A remark that is far longer than the purpose of the claim")
        page.get_by_label("seen_at").fill("2030-01-02T09:30")
        press(page, "Send")
        expect(page.locator(".pairs").first).to_contain_text("2030-01-02T09:30:00+08:00")
        press(page, "close")
        page.get_by_label("Note").fill("已打款")
        press(page, "Send")
        expect(page.locator(".trail > li").last).to_contain_text("已打款")
        expect(page.get_by_role("heading", level=1)).to_have_text("purpose: 出差 37 · amount: 37")
        page.get_by_role("link", name="Back").click()
        expect(page.get_by_label("Search")).to_have_value("出差 37")

        page.get_by_role("link", name="Where cases stick").click()
        expect(page.get_by_role("row", name="DRAFT")).to_have_text(re.compile(r"^DRAFT501\.5 days"))
        expect(page.get_by_role("row", name="legal")).to_be_visible()

        theirs = app.visit(open_page(**PHONE), "ann", f"chat?session={runs[49].session}")
        expect(theirs.locator(".standing .badge")).to_have_text("REVIEW")
        press(theirs, "withdraw")
        press(theirs.get_by_role("dialog"), "Send")
        expect(theirs.locator(".standing .badge")).to_have_text("CLOSED")
