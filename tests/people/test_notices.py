import base64
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from callboard import CallboardError, node
from callboard.people import Webhook
from callboard.testing import FakeClock
from tests.helpers import lines, python


@node
async def gate(ctx):
    return await ctx.ask("可以吗？", bool)


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append((self.headers, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}/token-in-url"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("secret", ["sesame", "whsec_" + base64.b64encode(b"sesame").decode()])
async def test_a_webhook_is_signed_and_tried_again_across_restarts(runner_for, receiver, caplog, secret):
    clock, receiver.statuses = FakeClock(), [500, 503]

    def restarted():
        return runner_for(gate, clock=clock, notify=Webhook(receiver.url, secret=secret))

    (request,) = (await restarted().run()).requests
    for _ in range(4):
        clock.advance(minutes=10)
        await restarted().run_due()
    assert len(receiver.posts) == 3 and len({headers["webhook-id"] for headers, _ in receiver.posts}) == 1
    headers, body = receiver.posts[-1]
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    assert base64.b64decode(headers["webhook-signature"][3:]) == hmac.digest(b"sesame", signed, "sha256")
    assert json.loads(body)["request"]["id"] == request.id and "可以吗".encode() in body
    assert "HTTP 500" in caplog.text and "token-in-url" not in caplog.text


async def test_nobody_is_told_of_a_request_that_was_answered_meanwhile(runner_for):
    clock, tries = FakeClock(), []

    def broken(notice):
        tries.append(notice.event)
        raise OSError("down")

    @node
    async def twice(ctx):
        return [await ctx.ask("first", bool), await ctx.ask("name?", for_user=True)]

    runner = runner_for(twice, clock=clock, notify=broken)
    await runner.answer((await runner.run()).requests[0].id, True)
    clock.advance(days=1)
    await runner.run_due()
    assert tries == ["opened"] and await runner.run_due() == []


def test_a_notice_survives_a_kill_before_its_delivery(tmp_path):
    program = """
import asyncio, os, sys
from callboard import Runner
from tests.helpers import append
from tests.people.test_notices import gate

def notify(notice):
    os.kill(os.getpid(), 9) if sys.argv[1] == "start" else append("told", notice.request.title)

runner = Runner(gate, store="runs.db", notify=notify)
asyncio.run(runner.run() if sys.argv[1] == "start" else runner.run_due())
"""
    codes = [python("-c", program, word, cwd=tmp_path).wait() for word in ("start", "recover", "recover")]
    assert (codes, lines(tmp_path / "told")) == ([-9, 0, 0], ["可以吗？"])


@pytest.mark.parametrize(("url", "secret"), [("example", "s"), ("https://", "s"), ("http://127.0.0.1", "")])
def test_a_faulty_webhook_is_refused(url, secret):
    with pytest.raises(CallboardError):
        Webhook(url, secret=secret)
