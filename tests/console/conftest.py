import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.serving import Served, launch

# The console asks for news every 2 to 5 seconds, which is what most of these tests would spend their time on.
SOONER = """{
    const later = setTimeout;
    setTimeout = (action, ms) => later(action, ms >= 2000 && ms <= 5000 ? ms / 5 : ms);
}"""


@pytest.fixture(scope="module")
def browser():
    """One for each module: while Playwright is open, its event loop keeps async tests from running."""
    if not shutil.which("chromium"):
        give_up = pytest.fail if os.environ.get("CALLBOARD_REQUIRE_BROWSER") == "1" else pytest.skip
        give_up("There is no chromium on PATH.")
    expect.set_options(timeout=40_000)
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def open_page(browser):
    """Opens pages. A script error, a breach of the CSP or a request to another host fails the test."""
    contexts, faults = [], []

    def on_console(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def on_request(request):
        if not request.url.removeprefix("blob:").startswith("http://127.0.0.1:"):
            faults.append(request.url)

    def make(**options):
        contexts.append(browser.new_context(**{"locale": "en-GB"} | options))
        contexts[-1].add_init_script(SOONER)
        page = contexts[-1].new_page()
        page.set_default_timeout(40_000)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", on_console)
        page.on("request", on_request)
        return page

    yield make
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(open_page):
    return open_page()


@pytest.fixture(scope="module")
def serve(browser, tmp_path_factory):
    """Starts `callboard web` processes, each with a store and a model server of its own."""
    started = []

    def start(app, *arguments):
        started.append(Served(app, tmp_path_factory.mktemp("web"), *arguments))
        started[-1].start()
        return started[-1]

    yield start
    for served in started:
        served.close()
