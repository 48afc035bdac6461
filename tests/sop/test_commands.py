"""An SOP file through the real command, with a new process for each step."""

import csv
import json
import os
import pty

import pytest

from tests.cli.conftest import Terminal
from tests.helpers import lines, wait_until

ACTIONS = """
import os, signal
from tests.helpers import append

def classify_issue(description):
    return {"category": "故障"}

def request_more_info(): append("done", "asked")
def assign_team(): append("done", "assigned")
def remind_lead(): append("done", "reminded")

def send_survey():
    append("done", "surveyed")
    if os.environ.get("DIE"):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def cli(tmp_path, tickets):
    (tmp_path / "actions.py").write_text(ACTIONS, encoding="utf-8")
    tickets.sop()
    return Terminal(tmp_path)


def test_a_case_is_sent_events_killed_listed_and_exported(cli, tmp_path):
    opened = cli("run", "ticket.yaml", "-m", '{"user_id": "u1", "description": "?"}').out
    case = opened.split("Case ")[1].split()[0]
    assert f"callboard send ticket.yaml {case} user_reply [description=…]" in opened
    refused = cli("send", "ticket.yaml", case, "resolved")
    assert (refused.code, "Legal events: user_reply" in refused.err) == (2, True)
    sent = cli("send", "ticket.yaml", case, "user_reply", f"description={'1' * 20}", "--by", "=1+1\x1b[2J")
    assert "CLASSIFIED → ASSIGNED" in sent.out
    assert "\x1b" not in sent.out
    assert [row["run_id"] for row in cli("cases", "--state", "ASSIGNED", "--json").json] == [case]

    assert cli("send", "ticket.yaml", case, "resolved", "--id", "7", env={"DIE": "1"}).code == -9
    (request,) = cli("send", "ticket.yaml", case, "resolved", "--id", "7", "--json").json["requests"]
    assert "in RESOLVED" in cli("answer", "ticket.yaml", request["id"], '{"result": null}').out
    assert lines(tmp_path / "done") == ["asked", "assigned", "surveyed"]

    assert "ASSIGNED → RESOLVED  event resolved" in cli("show", case).out
    assert "needs no app file" in cli("cases", "flow.yaml").err
    assert cli("cases", "--audit", "--out", "audit.csv").code == 0
    rows = list(csv.DictReader((tmp_path / "audit.csv").read_text("utf-8-sig").splitlines()))
    assert list(rows[0])[:8] == ["run_id", "time", "from", "to", "rule", "actor", "reason", "result"]
    assert rows[2]["actor"].startswith("'=1+1")
    assert json.loads(rows[3]["result"]) == {"category": "故障"}


def test_check_graph_and_migrate(cli, tickets):
    drawn = cli("graph", "ticket.yaml").out
    assert drawn.startswith("stateDiagram-v2\n  [*] --> NEW\n")
    assert "ASSIGNED --> RESOLVED: resolved / send_survey" in drawn
    case = cli("run", "ticket.yaml", "-m", json.dumps(tickets.case), "--json").json["run_id"]
    tickets.path.write_text(tickets.text.replace("to: ASSIGNED", "to: ASIGNED"), encoding="utf-8")
    checked = cli("check", "ticket.yaml")
    assert (checked.code, "ticket.yaml, line 13: There is no state ASIGNED" in checked.out) == (1, True)
    tickets.sop(("ASSIGNED", "处理中"))
    planned = cli("migrate", "ticket.yaml", "--dry-run")
    assert (planned.code, "0 cases would move, 1 blocked" in planned.out) == (1, True)
    assert (
        f"{case}  ASSIGNED → 处理中: moved."
        in cli("migrate", "ticket.yaml", "--state", "ASSIGNED=处理中").out
    )


def test_graph_keeps_names_from_being_read_as_mermaids_commands(cli, tickets):
    renamed = {
        "CLASSIFIED": "root",
        "RESOLVED": "TBD",
        "resolved": "'order:paid'",
        "confirmed": "direction LR",
    }
    tickets.sop(*renamed.items())
    drawn = cli("graph", "ticket.yaml").out
    assert 'state "root" as s2\n  state "TBD" as s4' in drawn
    assert "s4: order#58;paid / send_survey" in drawn
    assert "s4 --> CLOSED: direction#32;LR" in drawn
    assert "NEW --> s2: [len(description) ≥ 20] / classify_issue" in drawn


def test_run_stays_with_a_case_and_fires_its_timers(cli, tmp_path):
    process = cli.start("run", "ticket.yaml", "--time-scale", "400000")
    try:
        process.stdin.write("u1\nshort\nresolved\nuser_reply It's been on fire since Monday\n")
        process.stdin.flush()
        wait_until(lambda: "reminded" in lines(tmp_path / "done"), seconds=90)
        process.stdin.write("resolved\n")
        process.stdin.flush()
        assert process.wait(timeout=90) == 0
    finally:
        process.kill()
        out, err = process.communicate()
    assert "Legal events: user_reply" in err
    assert "It's been on fire since Monday" in out
    assert "RESOLVED → CLOSED  after 72h" in out


CLAIM = """
name: claim
initial: REVIEW
case: {amount: float, receipt: file | None, kind: [travel, meals], pay_on: date, centre: str = ops}
states:
  REVIEW: {decide: {title: Pay it, assignee: [a, b, c], need: 2, choices: {approve: END, reject: END}}}
  END: {final: true}
"""


def test_a_form_asks_again_for_a_slip_and_a_migration_warns_of_lost_votes(cli):
    (cli.folder / "claim.yaml").write_text(CLAIM, encoding="utf-8")
    ours, theirs = pty.openpty()
    os.write(ours, b"lots\n12\nfood\nmeals\nsoon\n2031/1/2\n\n\x04")
    out, err = cli.start("run", "claim.yaml", stdin=theirs).communicate()
    os.close(ours)
    os.close(theirs)
    assert all(f"{name}: '" in err for name in ("amount", "kind", "pay_on"))
    assert "kind (travel / meals): " in out + err and "centre (default ops): " in out + err
    assert '"amount":12,"kind":"meals","pay_on":"2031-01-02"' in out
    assert len({line for line in out.splitlines() if "true --by NAME" in line}) == 3

    (cli.folder / "claim.yaml").write_text(CLAIM.replace("END", "DONE"), encoding="utf-8")
    assert "votes are dropped" in cli("migrate", "claim.yaml", "--dry-run").out
