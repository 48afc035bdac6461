"""Streaming, hostile text, forks and signing in."""

import json
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.console.apps import HOSTILE
from tests.console.serving import APPS, press, say
from tests.models.server import STALL, chat, delta, error, sse


@pytest.fixture(scope="module")
def app(serve):
    return serve(f"{APPS}:assistant")


def test_markdown_streams_and_a_reload_loses_and_doubles_nothing(app, page):
    go_on = threading.Event()
    rest = " two\n\n| a | b |\n|---|--:|\n| `1` | [x](https://docs.invalid/x) |"
    pieces = delta(content="# Plan\n\n- **one**\n-"), lambda: go_on.wait(60), delta(content=rest)
    app.model.script(sse(*pieces, delta("stop"), "[DONE]"))
    page.goto(app.url)
    say(page, "Make a plan")
    expect(page.locator(".markdown li strong")).to_have_text("one")
    page.reload()
    expect(page.locator(".markdown li strong")).to_have_text("one")
    go_on.set()
    expect(page.get_by_role("link", name="View run")).to_be_visible()
    expect(page.locator(".markdown li")).to_have_text(["one", "two"])
    expect(page.locator(".markdown td a")).to_have_attribute("href", "https://docs.invalid/x")


def test_a_stream_goes_on_when_the_server_comes_back(app, page):
    app.model.script(sse(delta(content="A first try"), STALL), chat("A second try"))
    page.goto(app.url)
    say(page, "Hello")
    expect(page.locator(".markdown")).to_have_text("A first try")
    app.kill()
    app.start()
    expect(page.get_by_role("link", name="View run")).to_be_visible()
    expect(page.locator(".message .content")).to_have_text(["Hello", "A second try"])


def test_stop_keeps_what_was_said_and_a_failure_gives_its_reason(app, page):
    app.model.script(sse(delta(content="Once upon a time"), STALL), error(400, "No such model"))
    page.goto(app.url)
    say(page, "Tell a story")
    expect(page.locator(".markdown")).to_have_text("Once upon a time")
    press(page, "Stop")
    expect(page.get_by_role("log")).to_contain_text("This was cancelled.")
    expect(page.locator(".markdown")).to_have_text("Once upon a time")
    say(page, "Another")
    expect(page.get_by_role("alert")).to_contain_text("No such model")


def test_enter_sends_unless_it_confirms_an_input_methods_candidate(app, open_page):
    app.model.script(chat("你好！"))
    page = open_page(locale="zh-CN")
    page.goto(app.url)
    box = page.get_by_label("消息", exact=True)
    expect(box).to_be_focused()
    typing = page.context.new_cdp_session(page)
    typing.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
    typing.send(
        "Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229}
    )
    typing.send("Input.insertText", {"text": "你好"})
    page.keyboard.press("Shift+Enter")
    page.keyboard.insert_text("在吗")
    page.keyboard.press("Enter")
    expect(page.locator(".message .content")).to_have_text(["你好\n在吗", "你好！"])

    press(page, "English")
    press(page, "Switch between light and dark")
    page.reload()
    expect(page.get_by_role("link", name="Inbox")).to_be_visible()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def assert_inert(page, place):
    expect(place).to_contain_text("<script>window.breached = 1</script>")
    expect(place).to_contain_text("[click](javascript:window.breached=1)")
    assert page.locator("main :is(script, img, iframe, object, [onerror], [onload])").count() == 0
    addresses = page.locator("main a").evaluate_all("links => links.map(link => link.getAttribute('href'))")
    assert {one for one in addresses if not one.startswith("#/")} <= {"https://images.invalid/pixel.png"}
    assert page.evaluate("window.breached") is None


def test_hostile_text_stays_text_in_messages_tool_results_and_artifacts(app, page):
    app.model.script(chat(calls=[("fetch_page", {})]), chat(HOSTILE))
    page.goto(app.url)
    say(page, HOSTILE)
    expect(page.get_by_role("link", name="View run")).to_be_visible()
    for place in (".message.user", ".message.assistant", ".call"):
        assert_inert(page, page.locator(place))

    page.get_by_role("link", name="View run").click()
    page.get_by_role("treeitem", name="fetch_page").click()
    expect(page.get_by_role("heading", name="fetch_page")).to_be_visible()
    assert_inert(page, page.get_by_label("Step details"))
    page.get_by_role("link", name="Files").click()
    for name in ("page.html", "page.svg", "page.md"):
        assert_inert(page, page.locator(".card", has_text=name))
    with page.expect_download() as saved:
        press(page.locator(".card", has_text="page.html"), "Download")
    assert saved.value.path().read_text(encoding="utf-8").endswith(HOSTILE)


def test_an_attached_file_is_kept_with_the_run(app, page):
    app.model.script(chat("Got it"))
    page.goto(app.url)
    file = {"name": "说明.txt", "mimeType": "text/plain", "buffer": "七天无理由".encode()}
    page.locator("input[type=file]").set_input_files(file)
    say(page, "Read this")
    page.get_by_role("link", name="View run").click()
    page.get_by_role("link", name="Files").click()
    expect(page.locator(".card", has_text="说明.txt")).to_contain_text("七天无理由")


def test_a_fork_warns_of_effects_and_runs_with_the_edit(app, page):
    app.model.script(chat(calls=[("pay", {"amount": 5})]), lambda body: chat(body["messages"][-1]["content"]))
    run = app.run("Pay the bill", "done")
    page.goto(f"{app.url}#/run?id={run['id']}")
    page.get_by_role("treeitem", name="turn:1/pay").click()
    expect(page.get_by_role("heading", name="turn:1/pay")).to_be_visible()
    press(page, "Fork")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile(r"may happen again:\s*pay\(amount: 5\)"))
    dialog.get_by_label("Replace its output").check()
    expect(dialog).to_contain_text("No function with effects")
    dialog.get_by_label("Edit its input").check()
    dialog.get_by_label("amount").fill("7")
    press(dialog, "Fork as a new run")
    expect(page.get_by_role("link", name="Forked from another run")).to_be_visible()
    page.get_by_role("link", name="Result").click()
    expect(page.locator(".markdown")).to_have_text("paid 7")
    assert app.api(f"runs/{run['id']}")["output"] == "paid 5"


def test_a_token_decides_what_the_console_offers(serve, page, tmp_path):
    tokens = [
        {"name": role, "secret": f"{role}-0123456789abcdef", "roles": [role]} for role in ("user", "approver")
    ]
    (tmp_path / "tokens.json").write_text(json.dumps(tokens), encoding="utf-8")
    page.goto(serve(f"{APPS}:assistant", "--tokens", tmp_path / "tokens.json").url)

    def sign_in(secret):
        page.get_by_label("Access token").fill(secret)
        page.keyboard.press("Enter")

    sections = page.get_by_label("Sections").get_by_role("link")
    sign_in("a wrong one")
    expect(page.get_by_role("alert")).to_have_text("That token was not accepted.")
    sign_in(tokens[0]["secret"])
    expect(sections).to_have_text(["Chat"])
    say(page, "Hi")
    expect(page.locator(".markdown")).to_have_text("Hello")
    page.reload()
    press(page, "Sign out")
    sign_in(tokens[1]["secret"])
    expect(sections).to_have_text(["Inbox", "Runs"])
    sections.last.click()
    expect(page.get_by_role("row", name="Hi")).to_contain_text("user")
