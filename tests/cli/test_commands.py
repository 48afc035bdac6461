import signal

import pytest

from tests.helpers import lines, wait_until
from tests.models.server import ModelServer, chat


def test_a_chat_shows_delegations_and_continues_after_a_restart(cli):
    first = cli("run", "app.py", "--session", "s", typed="你好\n\norder\n")
    assert "desk> You said 你好" in first.out
    assert first.out.index('→ orders(request="find")') < first.out.index("orders> Number?")
    second = cli("run", "app.py", "--session", "s", typed="12345\n")
    assert second.out.index("Number?") < second.out.index("desk> Result: 12345")


def test_a_refund_is_approved_from_another_process(cli):
    waiting = cli("run", "app.py", "-m", "refund")
    (request,) = cli("inbox", "--json").json
    assert waiting.code == 0 and f"callboard answer app.py {request['id']} true" in waiting.out
    assert "Approve refund(amount=9)?" in cli("inbox").out
    wrong = cli("answer", "app.py", request["id"], "maybe")
    assert wrong.code == 2 and "Expected true, false or" in wrong.err
    assert "Result: 已退款 9" in cli("answer", "app.py", request["id"], "同意", "--by", "值班经理").out
    assert cli("answer", "app.py", request["id"], "true").code == 2
    assert (lines(cli.folder / "paid"), cli("inbox", "--json").json) == (["9"], [])
    assert "answer by 值班经理: true" in cli("show").out


def test_a_number_stays_text_when_text_was_asked_for(cli):
    waiting = cli("run", "app.py", "-m", "order", "--json").json
    assert (waiting["status"], waiting["output"]) == ("waiting", "Number?")
    assert (
        cli("answer", "app.py", waiting["requests"][0]["id"], "42", "--json").json["output"] == "Result: 42"
    )


def test_show_gives_the_exact_prompts(cli):
    cli("run", "app.py", "-m", "refund", "--session", "s")
    run_id = cli("run", "app.py", "-m", "hello", "--session", "s", "--json").json["run_id"]
    shown = cli("show", run_id).out
    for words in (
        "turn:1/model",
        " ms",
        "tokens in",
        "system: 你是前台。",
        "tool refund:",
        "still pending",
        "user: hello",
    ):
        assert words in shown
    assert "system:" not in cli("show", run_id, "--brief").out
    prompt = cli("show", run_id, "--json").json["steps"][0]["children"][1]["prompt"]
    assert [message["role"] for message in prompt["messages"]] == ["user", "assistant", "tool", "user"]
    assert [run["status"] for run in cli("runs", "--json").json] == ["done", "waiting"]
    assert run_id in cli("runs", "--status", "done").out


@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
def test_a_run_in_progress_stops_cleanly(cli, how):
    with cli.start("run", "app.py", "-m", "hang") as process:
        wait_until(lambda: lines(cli.folder / "hanging"))
        if how == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            assert "is cancelled" in cli("cancel", cli("runs", "--json").json[0]["run_id"]).out
        out, err = process.communicate(timeout=30)
    assert (process.returncode, "→ hang()" in out, "Traceback" in err) == (1, True, False)
    assert cli("runs", "--json").json[0]["status"] == "cancelled"


def test_a_killed_run_is_resumed(cli):
    with cli.start("run", "app.py", "-m", "hang") as process:
        wait_until(lambda: lines(cli.folder / "hanging"))
        process.kill()
    assert "may or may not have taken effect" in cli("resume", "app.py").out
    request = cli("inbox", "--json").json[0]["id"]
    assert "Result: fine" in cli("answer", "app.py", request, '{"result": "fine"}').out
    assert "Nothing to resume" in cli("resume", "app.py").out


def test_a_stopped_run_exits_with_1_and_goes_on_with_a_larger_budget(cli):
    stopped = cli("run", "app.py", "-m", "hi", "--model-calls", "0", "--tokens", "0", "--json")
    assert (stopped.code, stopped.json["status"]) == (1, "stopped")
    resume = "resume", "app.py", stopped.json["run_id"], "--json"
    assert "0 tokens" in cli(*resume, "--model-calls", "1", "--seconds", "90.5").json["reason"]
    assert cli(*resume, "--tokens", "5000").code == 0


def test_escape_codes_and_markup_stay_text(cli):
    hostile = "\x1b[2J[bold]x[/bold]\x9b"
    for shown in (cli("run", "app.py", "-m", hostile).out, cli("show").out, cli("runs").out):
        assert "\\x1b[2J[bold]x[/bold]\\x9b" in shown
    exported = cli("show", "--json")
    assert "\x9b" not in exported.out and exported.json["output"].endswith(hostile)


def test_a_legacy_code_page_never_raises(cli):
    done = cli("run", "app.py", "-m", "好😀", env={"PYTHONIOENCODING": "gbk"}, encoding="gbk")
    assert (done.code, done.out.strip()) == (0, "You said 好?")


def test_a_new_project_runs_on_a_model_server_named_by_the_environment(cli):
    assert "agent.py" in cli("new", "商店").out
    assert "already exists" in cli("new", "商店").err
    assert "has no model" in cli("run", "商店", "-m", "hi").err
    with ModelServer(chat(calls=[("count_stock", {"product": "Kettles"})]), chat("Twelve.")) as server:
        done = cli(
            "run",
            "商店",
            "-m",
            "Kettles?",
            "--model",
            "openai-chat:m",
            env={"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "sk-secret"},
        )
    assert "← We have 12 in stock." in done.out and done.out.endswith("Twelve.\n")
    assert b"sk-secret" not in (cli.folder / ".callboard" / "callboard.db").read_bytes()


def test_an_app_can_be_a_folder_a_module_or_a_typed_function(cli):
    (cli.folder / "shop").mkdir()
    (cli.folder / "shop" / "rates.py").write_text("RATE = 3", encoding="utf-8")
    source = "from .rates import RATE\ndeps = 4\ndef root_agent(n: int, ctx): return n * RATE * ctx.deps"
    (cli.folder / "shop" / "agent.py").write_text(source, encoding="utf-8")
    for app in ("shop", "shop/agent.py", "shop.agent:root_agent"):
        assert cli("run", app, "-m", "2").out == "24\n"


def test_an_instruction_reaches_a_waiting_run(cli):
    waiting = cli("run", "app.py", "-m", "refund", "--json").json
    assert cli("instruct", "app.py", waiting["run_id"], "Be brief").code == 0
    assert "You said Be brief" in cli("answer", "app.py", waiting["requests"][0]["id"], "yes").out


def test_nothing_is_contacted_but_the_configured_model(cli):
    source = """
import sys
from callboard import Agent
from tests.helpers import append
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        append("contacted", arguments[1][0] if event == "socket.connect" else arguments[0])
sys.addaudithook(watch)
root_agent = Agent("a", model="openai-chat:gpt-4o")
"""
    (cli.folder / "watched.py").write_text(source, encoding="utf-8")
    with ModelServer(chat("Hello")) as server:
        settings = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "key"}
        assert cli("run", "watched.py", "-m", "hi", env=settings).out == "Hello\n"
    assert set(lines(cli.folder / "contacted")) == {"127.0.0.1"}


def test_what_the_app_prints_does_not_spoil_json(cli):
    (cli.folder / "noisy.py").write_text("def root_agent(text):\n    print('noise')\n", encoding="utf-8")
    done = cli("run", "noisy.py", "-m", "hi", "--json")
    assert (done.json["status"], done.err) == ("done", "noise\n")
