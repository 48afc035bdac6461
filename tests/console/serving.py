"""A real `callboard web` process, and the browser to look at it with."""

import asyncio
import contextlib
import re
import shutil
import threading
from pathlib import Path

import httpx2
from starlette.applications import Starlette
from starlette.routing import Mount

from callboard import Runner
from callboard.runner import host_of
from callboard.web import create_app
from tests.helpers import python, wait_until
from tests.models.server import ModelServer, chat
from tests.web.served import TOKENS, serving

APPS = Path(__file__).with_name("apps.py")
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


def launch(playwright):
    return playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=[*_OFFLINE, "--no-first-run"]
    )


class Served:
    def __init__(self, app, folder, *arguments):
        self.folder = folder
        self.model = ModelServer(chat("Hello")).__enter__()
        self.url = "http://127.0.0.1:0/"
        self._arguments = ["-m", "callboard", "web", app, "--requests-per-minute", 100_000, *arguments]
        self._client = httpx2.Client(trust_env=False, timeout=60)

    def start(self, **env):
        """On the same port as before, so that an open page finds it again."""
        env |= {
            "CALLBOARD_MODEL": "openai-chat:test",
            "OPENAI_BASE_URL": self.model.url,
            "OPENAI_API_KEY": "test",
        }
        port, log = self.url.rstrip("/").rpartition(":")[2], self.folder / "server.log"
        with log.open("w", encoding="utf-8") as file:
            self.process = python(
                *self._arguments, "--port", port, env=env, cwd=self.folder, stdout=file, stderr=file
            )

        def address():
            said = log.read_text(encoding="utf-8")
            assert self.process.poll() is None, said
            return re.search(r"Serving .* at (\S+/) ", said)

        self.url = wait_until(address, 90)[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        self.model.__exit__()
        self._client.close()

    def api(self, path, body=None):
        response = self._client.request("GET" if body is None else "POST", f"{self.url}api/{path}", json=body)
        assert response.is_success, response.text
        return response.json()

    def run(self, input, status="waiting"):
        return self.reaches(self.api("runs", {"input": input}), status)

    def reaches(self, run, status="done"):
        return wait_until(lambda: (now := self.api(f"runs/{run['id']}"))["status"] == status and now, 60)

    def request_page(self, run):
        return f"{self.url}#/inbox?request={run['requests'][0]['id']}&run={run['id']}"


class Mounted:
    """The console inside a user's own app, in a thread because Playwright has this one's event loop."""

    def __init__(self, root, prefix, tokens, options):
        self._loop = asyncio.new_event_loop()
        self._stack = contextlib.AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self.pages = []
        self.wait(self._start(root, prefix, tokens, options))

    async def _start(self, root, prefix, tokens, options):
        self.runner = await self._stack.enter_async_context(Runner(root, store="memory", **options))
        console = create_app(self.runner, tokens=TOKENS if tokens else (), requests_per_minute=100_000)
        await self._stack.enter_async_context(console.router.lifespan_context(console))
        site = Starlette(routes=[Mount(prefix, console)])
        self.url = f"{await self._stack.enter_async_context(serving(site))}{prefix}/"

    def wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(90)

    def run(self, input, **options):
        return self.wait(self.runner.run(input, **options))

    def runs(self):
        return self.wait(host_of(self.runner).store.runs(limit=99))

    def visit(self, page, name=None, address=""):
        """Signed in as the token of that name."""
        self.pages.append(page)
        page.goto(f"{self.url}#/{address}")
        if name:
            sign_in(page, name)
        return page

    def close(self):
        for page in self.pages:
            page.close()
        self.wait(self._stack.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def mounted(root, prefix="/console", tokens=False, **options):
    return contextlib.closing(Mounted(root, prefix, tokens, options))


def sign_in(page, name):
    page.locator("input[type=password]").fill(next(token.secret for token in TOKENS if token.name == name))
    page.keyboard.press("Enter")
    page.locator(".shell").wait_for()


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.get_by_role("button", name="Send", exact=True).click()
