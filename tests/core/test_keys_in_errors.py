import logging
import re
from pathlib import Path

import httpx2 as httpx
import pytest

import callboard
from callboard import Agent, Context, node
from callboard.base.scrubbing import LOGGERS, scrub
from callboard.testing import ScriptedModel, call

KEY = "TOPSECRET42"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"for url 'https://a.test/r?c=EUR&api_key={KEY}'.", "for url 'https://a.test/r?c=***&api_key=***'."),
        (f"postgresql://ann:p@/{KEY}@db.test/x", None),
        (f"redis://:a/{KEY}@db.test:6379/0", "redis://***@db.test:6379/0"),
        (f"https://{KEY}@a.test/x", "https://***@a.test/x"),
        (
            f"Max retries exceeded with url: /r?k={KEY} (Caused",
            "Max retries exceeded with url: /r?k=*** (Caused",
        ),
        (f"with url: /services/T01/B02/{KEY} (Caused", "with url: /services/*** (Caused"),
        (f"https://hooks.slack.com/services/T01/B02/{KEY}", "https://hooks.slack.com/***"),
        (f"https://discord.com/api/webhooks/123/{KEY}", "https://discord.com/api/webhooks/***"),
        (f"https://api.telegram.org/bot123:{KEY}/sendMessage", "https://api.telegram.org/bot***"),
        (f"请求https://open.feishu.cn/open-apis/bot/v2/hook/{KEY}，失败", None),
        (f"https://a.test/v3/{KEY * 3}/blocks", "https://a.test/v3/***/blocks"),
        (f"https://a.test/cb#access_token={KEY}", "https://a.test/cb#access_token=***"),
        (f"https://a.test/?{KEY}", "https://a.test/?***"),
        (f"{KEY} is wrong: a.test/?token={KEY}", "*** is wrong: a.test/?token=***"),
        ("Is it at http://a.test:80/@ann/orders/ORD-1? Or /repo/hooks/x?",) * 2,
    ],
)
def test_what_a_url_loses(text, expected):
    assert KEY not in (clean := scrub(text))
    assert clean == (expected or clean) == scrub(clean)


class Refusal(Exception):
    def __init__(self, key, page):
        super().__init__({"key": key}, page)
        self.key, self.page = key, page

    def __str__(self):
        return f"https://a.test/?key={self.key}&page={self.page}"


def status_error():
    transport = httpx.MockTransport(lambda _: httpx.Response(500))
    httpx.Client(transport=transport).get("http://127.0.0.1/r", params={"k": KEY}).raise_for_status()


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("kind", "work"),
    [
        (httpx.HTTPStatusError, status_error),
        (KeyError, lambda: {}[f"https://ann:{KEY}@a.test"]),
        (ConnectionError, lambda: fail(ConnectionError(111, f"https://a.test?k={KEY}"))),
        (Refusal, lambda: fail(Refusal(KEY, 2))),
    ],
)
async def test_no_key_is_stored_logged_or_told_and_the_class_stays(runner_for, store, caplog, kind, work):
    def rate() -> str:
        """Look up a rate."""
        return work()

    model, caught = ScriptedModel([call("rate"), "Sorry."]), []

    @node
    async def root(ctx: Context) -> None:
        try:
            await ctx.call(rate)
        except kind as error:
            caught.append(str(error))
        await ctx.call(Agent("desk", tools=[rate], model=model), "The euro?")
        await ctx.ask("Go on?")

    caplog.set_level(logging.DEBUG, "callboard")
    waiting = await runner_for(root).run()
    await runner_for(root).answer(waiting.requests[0].id, "yes")
    assert len(caught) == 2 and caught[0] == caught[1]
    assert "***" in model.prompts[-1].messages[-1].text and "***" in caplog.text
    assert KEY not in caplog.text + repr(model.prompts)
    files = list(Path(store).parent.glob(Path(store).name + "*"))
    assert files and not any(KEY.encode() in file.read_bytes() for file in files)


def test_every_logger_is_scrubbed():
    source = "".join(path.read_text("utf-8") for path in Path(callboard.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'getLogger\("(callboard[\w.]*)"', source)) <= set(LOGGERS)
