"""Each kind of request, and the screens for runs."""

import contextlib
import re

import httpx2
import pytest
from playwright.sync_api import expect

from tests.console.apps import SHIPMENT
from tests.console.serving import APPS, press


@pytest.fixture(scope="module")
def app(serve):
    return serve(f"{APPS}:desk")


@pytest.fixture
def asked(app, page):
    def start(job):
        run = app.run(job)
        page.goto(app.request_page(run))
        return run

    return start


def test_a_proposal_is_edited_in_a_form_made_from_its_schema(app, page, asked):
    run = asked("ship")
    expect(page.locator(".request .meta")).to_contain_text("logistics")
    expect(page.locator(".request .deadline")).to_contain_text("in 4 hours")
    expect(page.locator(".request")).to_contain_text(str(2**63 - 1))
    press(page, "Edit")
    expect(page.get_by_text("No changes yet")).to_be_visible()
    page.get_by_label("speed").select_option("express")
    page.get_by_label("insured").select_option("Yes")
    page.get_by_label("floor").fill("3")
    page.keyboard.press("Enter")  # which must not approve
    press(page, "Add sender")
    page.keyboard.insert_text("上海")
    page.get_by_role("button", name="Remove", exact=True).first.click()
    press(page, "Add")
    page.keyboard.insert_text("椅子")
    page.get_by_label("Type of code").select_option("string")
    page.get_by_label("code", exact=True).fill("A7")
    page.get_by_label("extras").fill("{broken")
    press(page, "Approve as edited")
    expect(page.get_by_label("extras")).to_be_focused()
    page.get_by_label("extras").fill('{"tape": "two"}')
    press(page, "Approve as edited")
    expect(page.get_by_role("alert")).to_contain_text("does not fit")
    page.get_by_label("extras").fill('{"tape": 2}')
    press(page, "Edit as JSON")
    press(page, "Edit as a form")
    press(page, "Approve as edited")
    assert app.reaches(run)["output"]["value"] == SHIPMENT.model_dump() | {
        "speed": "express",
        "insured": True,
        "address": {"city": "杭州", "floor": 3},
        "sender": {"city": "上海", "floor": None},
        "items": ["desk", "椅子"],
        "code": "A7",
        "extras": {"tape": 2},
    }


def test_a_rejection_carries_its_reason_and_another_screen_says_who_gave_it(app, page, asked, open_page):
    run = asked("ship")
    late = open_page()
    late.goto(app.request_page(run))
    expect(late.get_by_role("button", name="Approve")).to_be_visible()
    press(page, "Reject")
    page.keyboard.insert_text("地址不全")
    press(page.get_by_role("dialog"), "Reject")
    output = app.reaches(run)["output"]
    assert (output["approved"], output["reason"]) == (False, "地址不全")
    expect(late.locator(".closure")).to_contain_text(re.compile("local rejected this request.*地址不全"))
    expect(late.get_by_role("button", name="Approve")).to_be_hidden()


def test_a_question_offers_its_choices(app, page, asked):
    run = asked("ask")
    page.get_by_label("EMS").check()
    press(page, "Send answer")
    assert app.reaches(run)["output"] == "EMS"


def test_a_correction_shows_the_words_and_characters_that_changed(app, page, asked):
    run, text = asked("correct"), "Your parcel leaves on Friday. 包裹将于周五发出。"
    page.get_by_label("Draft").fill(text)
    expect(page.locator(".diff del")).to_have_text(["Monday", "一"])
    expect(page.locator(".diff ins")).to_have_text(["Friday", "五"])
    press(page, "Accept")
    assert app.reaches(run)["output"] == text


def test_a_tie_is_broken_side_by_side_by_keyboard(app, page, asked):
    run = asked("tie")
    expect(page.locator(".candidate")).to_have_count(2)
    left, right = (candidate.bounding_box() for candidate in page.locator(".candidate").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]
    page.get_by_role("radio").first.focus()
    for key in ("ArrowRight", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert app.reaches(run)["output"].startswith("Offer a **new one**")


def test_a_person_settles_an_interrupted_payment_and_changed_code(app, page):
    changed = app.run("pay a changing amount")
    (app.folder / "crash").touch()
    with contextlib.suppress(httpx2.TransportError):  # it may die before it replies
        app.api("runs", {"input": "pay"})
    app.process.wait(60)
    app.start(AMOUNT="6")  # so the first run no longer matches its journal
    interrupted = app.api("runs")["items"][0]
    app.api(f"requests/{changed['requests'][0]['id']}/answer", {"value": "thanks"})
    page.goto(app.request_page(app.reaches(changed, "waiting")))
    expect(page.locator(".diff ins")).to_have_text("6")
    press(page, "Keep the recorded result")
    assert app.reaches(changed)["output"] == "paid 5, thanks"

    page.goto(f"{app.url}#/inbox")
    page.get_by_role("link", name="Unknown outcome").click()
    page.get_by_label("Its result").fill("paid by hand")
    press(page, "It finished: use this result")
    page.locator(".entry", has_text="What should the receipt say?").click()
    page.get_by_label("Your answer").fill("谢谢")
    press(page, "Send answer")
    assert app.reaches(interrupted)["output"] == "paid by hand, 谢谢"


def test_a_long_run_draws_only_the_rows_in_view_and_works_by_keyboard(app, page):
    page.goto(f"{app.url}#/run?id={app.run('many', 'done')['id']}")
    page.get_by_role("tree").press("End")
    expect(page.get_by_label("Step details")).to_contain_text("3998")
    expect(page.get_by_role("treeitem", selected=True)).to_be_in_viewport()
    assert page.get_by_role("treeitem").count() < 100
    page.reload()
    expect(page.get_by_role("treeitem", selected=True)).to_be_in_viewport()
    for key in ("Home", "ArrowLeft"):
        page.get_by_role("tree").press(key)
    expect(page.get_by_role("treeitem")).to_have_count(1)


def test_runs_are_filtered_and_a_wrong_address_says_so(app, page):
    app.run("dance", "failed")
    waiting = app.run("ask")
    page.goto(f"{app.url}#/runs")
    page.get_by_label("Status").select_option("failed")
    expect(page.locator("tbody a")).to_have_text(["dance"])
    page.get_by_label("User").fill("nobody")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    page.goto(f"{app.url}#/run?id=run_0")
    expect(page.locator(".empty")).to_contain_text("run_0")
    page.goto(f"{app.url}#/run?id={waiting['id']}")
    press(page, "Cancel run")
    press(page.get_by_role("dialog"), "Cancel run")
    expect(page.locator(".run-head")).to_contain_text("Cancelled")


def test_a_failed_run_is_resumed_once_its_cause_is_mended(app, page):
    run = app.run("查库存", "failed")
    page.goto(f"{app.url}#/run?id={run['id']}&tab=result")
    expect(page.get_by_role("alert")).to_contain_text("stock.txt")
    (app.folder / "stock.txt").write_text("还有三件", encoding="utf-8")
    press(page, "Resume")
    press(page.get_by_role("dialog"), "Resume")
    expect(page.locator(".markdown")).to_have_text("还有三件")
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)


def test_show_more_gives_the_rest_and_the_inbox_still_keeps_up(app, page):
    """Pages of two, so that a few runs fill several."""
    page.route(
        re.compile(r"/api/(inbox|runs|history)(\?|$)"),
        lambda route: route.continue_(url=str(httpx2.URL(route.request.url).copy_set_param("limit", 2))),
    )
    for earlier in app.api("runs?status=waiting")["items"]:
        app.api(f"runs/{earlier['id']}/cancel", {})
    runs = [app.reaches(app.api("runs", {"input": "ask", "session": "张三"}), "waiting") for _ in range(3)]
    places = {"runs?session=张三": "tbody tr", "chat?session=张三": ".message.user", "inbox": ".entry"}
    for address, rows in places.items():
        page.goto(f"{app.url}#/{address}")
        expect(page.locator(rows)).to_have_count(2)
        press(page.get_by_role("log") if "chat" in address else page, "Show more")
        expect(page.locator(rows)).to_have_count(3)
    app.api(f"runs/{runs[0]['id']}/cancel", {})
    app.run("tie")
    expect(page.locator(".entry")).to_contain_text(["courier", "courier", "reviewers"])
    expect(page.locator(".entry")).to_have_count(3)


def test_markdown_becomes_the_expected_elements(app, page):
    cases = [
        (
            "1. a\n   - b\n\n2. c",
            '<ol start="1"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
        ),
        ("```py\n**a** <b>", '<pre tabindex="0"><code>**a** &lt;b&gt;</code></pre>'),
        (
            "> **注意：**七天 *a* ~~b~~",
            "<blockquote><p><strong>注意：</strong>七天 <em>a</em> <del>b</del></p></blockquote>",
        ),
        (r"refund_now_x 2 * 3 * 4 \*a\*", "<p>refund_now_x 2 * 3 * 4 *a*</p>"),
        ("[a](JaVaScRiPt:x) [b](vbscript:x)", "<p>[a](JaVaScRiPt:x) [b](vbscript:x)</p>"),
        (
            "2*3*4 [a](//b.invalid) notes.md <ftp://c>",
            "<p>2*3*4 [a](//b.invalid) notes.md &lt;ftp://c&gt;</p>",
        ),
        ("![图](图.png)", '<p><span data-picture="图.png">![图](图.png)</span></p>'),
        ("# a\n[1]: b\nc", "<h3>a</h3><p>[1]: b\nc</p>"),
        (
            "见https://a.invalid/x。",
            '<p>见<a href="https://a.invalid/x" title="https://a.invalid/x" target="_blank" '
            'rel="noopener noreferrer">https://a.invalid/x</a>。</p>',
        ),
    ]
    page.goto(app.url)
    render = "async text => (await import('./static/js/ui/markdown.js')).markdown(text).innerHTML"
    assert [(text, page.evaluate(render, text)) for text, _ in cases] == cases
    for mark in ("> ", "- ", "[", "**a ", "a``", "_a "):
        assert "end" in page.evaluate(render, f"{mark * 20_000} end")
    assert "end" in page.evaluate(render, f"{'*' * 20_000}end{'*' * 20_000}")


def test_the_consoles_files_have_their_types_and_are_revalidated(app, page):
    files = {"": "text/html", "static/vendor/markdown-it.js": "text/javascript"}
    for path, kind in (
        files | {"static/css/base.css": "text/css", "static/icon.svg": "image/svg+xml"}
    ).items():
        headers = page.request.get(url := f"{app.url.rstrip('/')}/{path}").headers
        assert headers["content-type"].startswith(kind) and headers["cache-control"] == "no-cache"
        assert headers["x-content-type-options"] == "nosniff" and "content-security-policy" in headers
        assert page.request.get(url, headers={"if-none-match": headers["etag"]}).status == 304
    for path in ("js", "none.js", "..%2Fapp.py"):
        assert page.request.get(f"{app.url.rstrip('/')}/static/{path}").status == 404
