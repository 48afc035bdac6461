import signal

from tests.helpers import lines, wait_until

CASES = """\
- {input: 你好, expected: You said 你好}
- {input: refund, answers: [true], tools: refund, contains: fake}
- {input: "\\e[31m[red]", agent: orders}
"""
SLOW = """
import os, time
from tests.helpers import append

def root_agent(text: str) -> str:
    append("ran", text)
    while text == "c" and not os.path.exists("go"):
        time.sleep(0.02)
    return text
"""


def write(cli, name, text):
    (cli.folder / name).parent.mkdir(exist_ok=True)
    (cli.folder / name).write_text(text, encoding="utf-8")


def test_eval_reports_and_sets_the_exit_code(cli):
    write(cli, "cases.yaml", CASES)
    write(cli, "own.py", "def pay(amount): return f'fake {amount}'\ndef is_text(output): return bool(output)")
    words = ("eval", "app.py", "cases.yaml", "--scorer", "own.py:is_text")
    shown = cli(*words, "--replace", "refund=own.py:pay", "--threshold", "70%", "--html", "report.html")
    assert shown.code == 1
    assert "desk passed 2 of 3 cases (67%)." in shown.out
    assert "went to desk, not orders" in shown.out
    assert "\\x1b[31m[red]" in shown.out
    assert "<svg" in (cli.folder / "report.html").read_text(encoding="utf-8")
    again = cli(*words, "--replace", "refund=fake", "--threshold", "0.6", "--repeats", "2", "--json")
    assert (again.code, again.json["pass_hat"]["2"], again.json["usage"]["cost"]) == (0, 2 / 3, None)
    refused = cli(*words, "--replace", "refunds=fake")
    assert (refused.code, "Did you mean 'refund'?" in refused.err) == (2, True)
    assert not (cli.folder / "paid").exists()
    assert not (cli.folder / ".callboard" / "callboard.db").exists()


def test_eval_goes_on_after_a_kill(cli):
    write(cli, "slow.py", SLOW)
    write(cli, "cases.csv", "input,expected\na,a\nb,x\nc,c\nd,d\n")
    words = ("eval", "slow.py", "cases.csv", "--concurrency", "1", "--json")
    process = cli.start(*words)
    wait_until(lambda: "c" in lines(cli.folder / "ran"), 90)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    write(cli, "go", "")
    assert [attempt["passed"] for attempt in cli(*words).json["attempts"]] == [True, False, True, True]
    assert lines(cli.folder / "ran") == ["a", "b", "c", "c", "d"]


def test_compare_keeps_two_versions_of_an_app_apart(cli):
    for version in ("old", "new"):
        write(cli, f"{version}/near.py", f"WORD = {version!r}")
        write(cli, f"{version}/far.py", f"WORD = {version!r}")
        code = "import far\nfrom . import near\ndef root_agent(text: str) -> str: return near.WORD + far.WORD"
        write(cli, f"{version}/agent.py", code)
    write(cli, "cases.csv", "input,expected\n" + "a,newnew\n" * 8)
    found = cli("compare", "old", "new", "cases.csv", "--json")
    assert (found.code, found.json["difference"]) == (0, 1)
    assert found.json["verdict"].startswith("new is better than old, by 100 points")


def test_a_setup_resets_the_objects_of_both_apps(cli):
    code = "seen = []\ndef a(text: str) -> int:\n    seen.append(text)\n    return len(seen)"
    write(cli, "both.py", code + "\nb, reset = a, seen.clear")
    write(cli, "cases.csv", "input,expected\nx,1\ny,1\n")
    found = cli("compare", "both.py:a", "both.py:b", "cases.csv", "--setup", "both.py:reset", "--json").json
    assert (found["a"]["pass_rate"], found["b"]["pass_rate"], found["winner"]) == (1, 1, None)


def test_a_run_becomes_a_regression_test(cli):
    result = cli("run", "app.py", "-m", "refund", "--json").json
    cli("answer", "app.py", result["requests"][0]["id"], "true")
    assert "2 turns, 2 model calls" in cli("record", result["run_id"]).out
    replay = ("eval", "app.py", "cases.yaml", "--replay")
    assert cli(*replay).code == 0
    assert lines(cli.folder / "paid") == ["9"]
    write(cli, "app.py", (cli.folder / "app.py").read_text(encoding="utf-8").replace("已退款", "已退还了"))
    changed = cli(*replay, "--live", "all")
    assert changed.code == 1
    assert 'desk/turn:1/refund: the result was "已退款 9", and is now "已退还了 9"' in changed.out
