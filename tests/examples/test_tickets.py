import email
import email.policy
import json
import socket
from importlib.resources import files

import pytest
from aiosmtpd.controller import Controller

from callboard import SOP
from callboard.examples.tickets import actions, root_agent
from callboard.testing import FakeClock, ScriptedModel
from tests.helpers import python

TICKET = {
    "user_id": "u-1",
    "description": "应用一打开就崩溃，重装以后还是一样，请尽快处理",
    "email": "ann@example.com",
}


def judging(choice):
    return ScriptedModel(lambda _: {"choice": choice, "reason": "It says so."})


def parsed(data):
    return email.message_from_bytes(data, policy=email.policy.default)


@pytest.fixture(autouse=True)
def outbox(tmp_path, monkeypatch):
    """Gives the mail sent since the last look, as (address, subject)."""
    monkeypatch.setenv("TICKETS_OUTBOX", str(tmp_path / "outbox"))
    monkeypatch.delenv("TICKETS_SMTP", raising=False)

    def taken():
        mails = [(parsed(path.read_bytes()), path.unlink())[0] for path in tmp_path.glob("outbox/*.eml")]
        return sorted((mail["To"].partition("@")[0], mail["Subject"].partition("] ")[2]) for mail in mails)

    return taken


def test_the_flow_takes_45_lines_or_fewer():
    lines = files("callboard.examples.tickets").joinpath("flow.yaml").read_text("utf-8").splitlines()
    assert len(lines) <= 45
    assert max(map(len, lines)) <= 110


async def test_a_ticket_from_its_first_message_to_its_close(runner_for, outbox):
    clock = FakeClock()
    runner = runner_for(root_agent, model=judging("technical_fault"), clock=clock)

    async def hours_later(hours):
        clock.advance(hours=hours)
        await runner.run_due()
        return outbox()

    case = (await runner.run("help")).run_id
    result = await runner.send(case, "user_reply", TICKET | {"user_id": "not an id"})
    assert result.state == "WAITING_USER_INPUT"
    assert outbox() == [("ann", "We need more details"), ("support", "We need more details")]
    assert (await runner.send(case, "user_reply", {"user_id": "u-1"})).state == "ASSIGNED"
    assert outbox() == [("urgent", "A ticket for the urgent queue")]
    assert await hours_later(4) == [("urgent", "A ticket is overdue")]
    assert await hours_later(20) == await hours_later(24) == [("lead", "A ticket has had no response")]
    await runner.send(case, "responded")
    assert await hours_later(48) == []
    await runner.send(case, "resolved", {"note": "Fixed in 2.1"})
    assert (await runner.send(case, "reopened")).state == "ASSIGNED"
    assert outbox() == [("ann", "How did we do?"), ("urgent", "A ticket for the urgent queue")]
    assert ("lead", "A ticket has had no response") in await hours_later(24)
    await runner.send(case, "resolved")
    await hours_later(72)
    assert (await runner.get(case)).state == "CLOSED"


@pytest.mark.parametrize("blank", [{}, {"note": None}, {"note": ""}])
async def test_the_customer_is_mailed_only_the_note_of_the_resolution(runner_for, tmp_path, outbox, blank):
    runner = runner_for(root_agent, model=judging("billing"))
    case = (await runner.run(TICKET)).run_id

    async def survey(fields):
        outbox()
        await runner.send(case, "resolved", fields)
        [path] = tmp_path.glob("outbox/*.eml")
        assert path.stat().st_mode & 0o777 == 0o600
        text = parsed(path.read_bytes()).get_content()
        await runner.send(case, "reopened", {"note": "Ask legal"})
        return text

    await runner.send(case, "responded", {"note": "A fraudster?", "staff_note": "Surely"})
    assert (await survey(blank)).startswith("Your ticket")
    await runner.send(case, "responded")
    assert (await survey({"note": "Refunded"})).startswith("Refunded")
    assert (await survey(blank)).startswith("Your ticket")


async def test_a_ticket_under_a_flow_with_one_note_keeps_it_from_the_customer(runner_for, tmp_path):
    flow = files("callboard.examples.tickets").joinpath("flow.yaml").read_text("utf-8")
    flow = flow.replace("staff_note", "note").replace(", note: null, notes_apart: true", "")
    (tmp_path / "flow.yaml").write_text(flow, "utf-8")
    before = runner_for(SOP.from_file(tmp_path / "flow.yaml", actions=actions), model=judging("billing"))
    await before.send(case := (await before.run(TICKET)).run_id, "responded", {"note": "A fraudster?"})
    assert (await runner_for(root_agent, model=judging("billing")).send(case, "resolved")).state == "RESOLVED"
    assert not any(b"fraudster" in path.read_bytes() for path in tmp_path.glob("outbox/*.eml"))


@pytest.mark.parametrize(
    ("choice", "queue", "hours"), [("billing", "routine", 48), ("feature_question", "catch-all", 72)]
)
async def test_each_queue_has_its_own_deadline(runner_for, outbox, choice, queue, hours):
    clock = FakeClock()
    runner = runner_for(root_agent, model=judging(choice), clock=clock)
    await runner.send((await runner.run(TICKET)).run_id, "responded")
    for step, mail in [(hours - 1, f"A ticket for the {queue} queue"), (1, "A ticket is overdue")]:
        clock.advance(hours=step)
        assert [case.overdue for case in await runner.cases()] == [step == 1]
        await runner.run_due()
        assert outbox() == [(queue, mail)]


async def test_mail_goes_by_smtp_and_a_ticket_survives_its_outage(runner_for, outbox, monkeypatch):
    class Server:
        async def handle_DATA(self, server, session, envelope):
            if is_down:
                return "451 Try again later"
            received.append((envelope.rcpt_tos, parsed(envelope.content).get_content()))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Controller(Server(), hostname="127.0.0.1", port=port, server_hostname="test", ready_timeout=60)
    received, is_down, runner = [], True, runner_for(root_agent, model=judging("billing"))
    server.start()
    try:
        monkeypatch.setenv("TICKETS_SMTP", f"smtp://desk:hunter2@127.0.0.1:{port}")
        result = await runner.run(TICKET | {"email": "ann@example.com\nBcc: other@example.com"})
        assert "in the clear" in result.reason
        assert "hunter2" not in result.reason
        monkeypatch.setenv("TICKETS_SMTP", f"smtp://127.0.0.1:{port}")
        assert "Try again later" in (await runner.resume(result.run_id, retry=True)).reason
        is_down = False
        assert (await runner.resume(result.run_id, retry=True)).state == "ASSIGNED"
        await runner.send(result.run_id, "resolved")
    finally:
        server.stop()
    assert [to for to, _ in received] == [["routine@example.com"], ["support@example.com"]]
    assert TICKET["description"] in received[0][1]
    assert outbox() == []


@pytest.mark.local_model
def test_a_ticket_lives_on_the_local_model_with_a_new_process_for_each_step(
    tmp_path, monkeypatch, tiny_model
):
    monkeypatch.setenv("CALLBOARD_MODEL", tiny_model)

    def callboard(*words):
        out, err = python("-m", "callboard", *words, "--json", cwd=tmp_path).communicate()
        assert out, err
        return json.loads(out)

    case = callboard("run", "tickets", "-m", '{"user_id": "u-1", "description": "help"}')["run_id"]
    reply = "description=I was charged twice on my last invoice and want a refund."
    assert callboard("send", "tickets", case, "user_reply", reply)["state"] == "ASSIGNED"
    assert callboard("send", "tickets", case, "resolved")["state"] == "RESOLVED"
    closed = callboard("send", "tickets", case, "confirmed", "rating=5")
    assert closed["status"] == "done" and closed["output"]["queue"] in ("routine", "urgent")
    assert [row["actor"] for row in callboard("cases", case) if row["reason"]] == ["judge"]
