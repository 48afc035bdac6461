import email.policy
import json
import logging
import re
import socket
from typing import Annotated

import pytest
import requests
from aiosmtpd.controller import Controller
from playwright.async_api import expect
from pydantic import AfterValidator

from callboard import CallboardError, Context, node
from callboard.people import Assign, Notify
from callboard.sop import SOP
from callboard.testing import FakeClock
from tests.doors.browser import chromium
from tests.doors.shop import shop
from tests.helpers import eventually

CONSOLE = "http://console.test"


class Mailbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def url(self, to="kim@shop.test"):
        return f"mailto://127.0.0.1:{self.port}?from=app@shop.test&to={to}"

    def text(self, number=-1):
        return self[number].get_body().get_content().replace("\r", "")

    def link(self, api, number=-1):
        found = re.search(r"/answer/\S+", self.text(number))
        return found and api.url + found[0]


@pytest.fixture
def mail():
    box = Mailbox()
    with socket.create_server(("127.0.0.1", 0)) as free:
        box.port = free.getsockname()[1]
    server = Controller(
        box, hostname="127.0.0.1", port=box.port, server_hostname="localhost", ready_timeout=30
    )
    server.start()
    yield box
    server.stop()


@pytest.fixture
def serve(api_for, mail, paid):
    async def start(assign=None, channels=None, root=None, clock=None, **options):
        notify = Notify(
            channels or {"kim": mail.url(), "lee": mail.url("lee@shop.test")}, console=CONSOLE, **options
        )
        root = root or shop(paid.append, confirm=None, approval=assign or Assign("kim"))
        return await api_for(root, tokens=True, runner={"notify": notify, "clock": clock or FakeClock()})

    return start


async def test_a_mail_leads_to_an_approval_on_a_phone(serve, mail, paid):
    api = await serve()
    await api.runner.run("refund <b>A1</b>")
    assert mail[0]["subject"] == "shop · Approval" and mail[0].get_content_type() == "text/plain"
    assert "order: <b>A1</b>" in mail.text() and f"{CONSOLE}/#/inbox?request=req_" in mail.text()
    link = mail.link(api)
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 375, "height": 667})
        for altered in (link[:-1] + "10"[link[-1] == "1"], link.replace("/answer/W", "/answer/X")):
            assert (await page.goto(altered)).status == 403
            assert (await api.http.post(altered, data={"choice": "0"})).status_code == 403
        await page.goto(link)
        await expect(page.locator("dd")).to_have_text("<b>A1</b>")
        assert len(await api.runner.inbox()) == 1
        await page.get_by_label("Reason").fill("收据无误")
        await page.get_by_role("button", name="Approve").click()
        await expect(page.locator("h1")).to_have_text("Your answer is recorded.")
        await eventually(lambda: len(mail) == 2)
        assert (await page.goto(link)).status == 410
    assert (await api.http.post(link, data={"choice": "1"})).status_code == 410
    assert paid == ["<b>A1</b>"] and "Approved by kim." in mail.text() and "Closed" in mail[1]["subject"]


async def test_a_link_ends_with_its_time_its_assignee_and_its_request(serve, mail, paid):
    clock = FakeClock()
    chain = Assign("kim", deadline="1h", then=Assign("lee", deadline="1h", then=Assign("kim")))
    api = await serve(chain, clock=clock)
    run = await api.runner.run("refund 订单")
    assert mail[0]["subject"] == "shop · 审批"
    for sent in (2, 3):
        clock.advance(hours=1)
        await eventually(lambda sent=sent: len(mail) == sent)
    assert [(await api.http.get(mail.link(api, n))).status_code for n in range(3)] == [410, 410, 200]
    assert (await api.http.post(link := mail.link(api))).status_code == 400
    clock.advance(days=3)
    assert "已过期" in (await api.http.post(link, data={"choice": "0"})).text
    await api.runner.cancel(run.run_id)
    await eventually(lambda: len(mail) == 4)
    assert "已无需答复" in mail.text() and paid == []


async def test_a_request_that_is_passed_on_needs_the_new_link(serve, mail, paid):
    api = await serve(Assign(["kim", "lee"], need=2))
    run = await api.runner.run("refund A1")
    kims = next(number for number in (0, 1) if "kim" in mail[number]["to"])
    [request] = [one for one in run.requests if one.assignee == "kim"]
    for name in ("max", "kim"):
        await api.runner.reassign(request.id, name, by="root")
    await eventually(lambda: len(mail) == 3)
    for link, status in [(mail.link(api, n), 410 if n == kims else 200) for n in range(3)]:
        assert (await api.http.post(link, data={"choice": "0"})).status_code == status
    await eventually(lambda: paid)


async def test_a_group_gets_no_authority(serve, mail, runner_for):
    two = mail.url("a@shop.test,b@shop.test")
    for options in (
        {"channels": {"kim": two}},
        {"channels": {"kim": [mail.url(), mail.url("b@shop.test")]}},
        {"channels": {"*": mail.url()}},
        {"channels": {"kim": mail.url()}, "groups": ["kim"]},
    ):
        root = shop(print, confirm=None, approval=Assign("kim"))
        await runner_for(root, store="memory", notify=Notify(**options, console=CONSOLE)).run("refund A1")
        assert "/#/inbox" in mail.text() and not any("/answer/" in mail.text(n) for n in range(len(mail)))
        mail.clear()
    for name, user in (("finance", None), ("kim", "kim")):  # a role of the tokens, and one's own run
        api = await serve(Assign(name), {name: mail.url()})
        await api.runner.run("refund A1", user=user)
        assert (await api.http.post(mail.link(api), data={"choice": "0"})).status_code == 403


async def test_an_earlier_rejection_is_told_in_the_notices_language(mail, runner_for):
    root = shop(print, confirm=None, approval=Assign("kim"))
    runner = runner_for(root, store="memory", notify=Notify({"kim": mail.url()}))
    [request] = (await runner.run("refund 订单", session="s")).requests
    await runner.answer(request.id, False, by="kim", reason="无收据")
    await runner.run("refund 订单", session="s")
    assert mail.text().startswith("批准 refund？相同的调用此前已被拒绝。") and "无收据" in mail.text()


async def test_a_link_takes_a_choice_and_a_text(serve, mail):
    @node
    async def flow(ctx: Context, text: str) -> list:
        size = await ctx.ask("Size?", choices=["S", "L"], assign=Assign("kim"))
        return [size, await ctx.ask("Name?", assign=Assign("kim"))]

    api = await serve(root=flow)
    run = await api.runner.run("go")
    await api.http.post(mail.link(api), data={"choice": "1"})
    await eventually(lambda: len(mail) == 3)
    await api.http.post(mail.link(api, 1) or mail.link(api, 2), data={"text": "大号"})
    assert (await api.as_("root").to_rest(run.run_id))[-1]["run"]["output"] == ["L", "大号"]


async def test_a_link_refuses_a_text_that_the_run_would_and_keeps_it_in_the_form(serve, mail):
    def known(code):
        if not code.startswith("SF"):
            raise ValueError("A parcel's number begins with SF.")
        return code

    @node
    async def flow(ctx: Context, text: str) -> str:
        return await ctx.ask("Number?", Annotated[str, AfterValidator(known)], assign=Assign("kim"))

    api = await serve(root=flow)
    run = await api.runner.run("go")
    refused = await api.http.post(mail.link(api), data={"text": "<顺丰>1"})
    assert refused.status_code == 400 and "begins with SF" in refused.text
    assert "&lt;顺丰&gt;1</textarea>" in refused.text and await api.runner.inbox() == run.requests
    assert (await api.http.post(mail.link(api), data={"text": "SF1"})).status_code == 200
    assert (await api.as_("root").to_rest(run.run_id))[-1]["run"]["output"] == "SF1"


async def test_a_procedures_decision_shows_its_case(serve, mail):
    decide = {"title": "Pay {amount}?", "assignee": "kim", "choices": {"pay": "PAID", "hold": "HELD"}}
    states = {"REVIEW": {"decide": decide}, "PAID": {"final": True}, "HELD": {"final": True}}
    api = await serve(root=SOP("expense", initial="REVIEW", states=states, case={"amount": "int"}))
    run = await api.runner.run({"amount": 9})
    assert "Pay 9?" in mail.text() and "amount: 9" in mail.text()
    assert "hold" in (await api.http.post(mail.link(api), data={"choice": "1"})).text
    assert (await api.as_("root").to_rest(run.run_id))[-1]["run"]["state"] == "HELD"
    assert "Answered by kim." in mail.text()


async def test_users_text_stays_text_in_chat_services(serve, monkeypatch, caplog):
    def stand_in(session, request, **_):
        reply = requests.Response()
        reply.status_code = 500 if "feishu" in request.url and not posts.get("is_up") else 200
        reply._content = b"ok" if "slack" in request.url else b'{"errcode": 0}'
        posts.setdefault(request.url, []).append(json.dumps(json.loads(request.body), ensure_ascii=False))
        return reply

    posts, clock = {}, FakeClock()
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(requests.Session, "send", stand_in)
    urls = ["feishu://hidden-1", "dingtalk://abc123", "wecombot://key", "slack://T1ABC/B1ABC/Cabc123/#a"]
    api = await serve(channels={"kim": [*urls, "workflows://teams.test/flow/signature"]}, clock=clock)
    await api.runner.run("refund <!channel><at>all</at>@all[pay](https://evil.test)[*a*](//b)" + "长" * 3000)
    assert "Feishu did not take" in caplog.text and not re.search("hidden-1|abc123", caplog.text)
    for [body] in posts.values():
        assert "channel" in body and "inbox" in body and "/answer/" not in body
        assert not re.search(r"<!|&lt;!|<at|@all|://evil|\]\(|\*a", body)
    posts["is_up"] = [1]
    clock.advance(minutes=1)
    await eventually(lambda: sorted(map(len, posts.values())) == [1, 1, 1, 1, 1, 2])


def test_a_wrong_url_is_refused_and_not_shown(caplog):
    with pytest.raises(CallboardError, match="URL of 'kim'") as caught:
        Notify({"kim": "fieshu://hidden-token-1"})
    assert "hidden-token-1" not in f"{caught.value}{caplog.text}"
