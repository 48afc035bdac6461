import csv
import json
import shutil
import signal
from collections import Counter

import pytest

from tests.helpers import lines, wait_until
from tests.models.server import STALL, ModelServer, Response, chat, error

APP = """
import asyncio, os
from pydantic import BaseModel
from callboard import Context, tool
from tests.helpers import append

class Size(BaseModel):
    text: str
    letters: int

async def root_agent(text: str, ctx: Context) -> Size:
    append("calls", text)
    while text.startswith("slow") and not os.path.exists("go"):
        await asyncio.sleep(0.02)
    if text == "bad" and not os.path.exists("mended"):
        raise ValueError("坏了")
    assert "seen" not in ctx.state, "rows share no state"
    ctx.state["seen"] = True
    return Size(text=text, letters=len(text))

@tool(approval=lambda amount: amount > 100)
def pay(account: str, amount: int) -> str:
    append("calls", account)
    return f"=paid {amount}"

def letters(size: Size) -> int:
    return size.letters
"""
AGENT = """
from callboard import Agent
from callboard.models import load_model
prices = {{"input": 1000, "output": 0}}
root_agent = Agent("echo", model=load_model("openai-chat:test", base_url="{url}", prices=prices))
"""
WORDS = ("batch", "app.py", "in.csv", "--column", "text", "--out", "out.csv")


@pytest.fixture
def folder(cli):
    (cli.folder / "app.py").write_text(APP, encoding="utf-8")
    return cli.folder


def give(folder, *texts):
    content = "id,text\n" + "".join(f"{number:03},{text}\n" for number, text in enumerate(texts))
    (folder / "in.csv").write_text(content, encoding="utf-8")


def output(folder):
    with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_cell_may_hold_an_object_and_its_error_names_the_field(cli, folder):
    cells = ['{""text"": ""好"", ""letters"": 1}', '{""text"": ""好"", ""letters"": ""many""}']
    give(folder, *(f'"{cell}"' for cell in cells))
    cli("batch", "app.py:letters", *WORDS[2:])
    good, bad = output(folder)
    assert (good["result"], "size.letters" in bad["error"]) == ("1", True), bad


def test_the_output_keeps_the_input_and_adds_results_and_errors(cli, folder):
    give(folder, "你好", "bad", "")
    finished = cli(*WORDS)
    assert output(folder) == [
        {"id": "000", "text": "你好", "result": '{"text":"你好","letters":2}', "error": ""},
        {"id": "001", "text": "bad", "result": "", "error": "ValueError: 坏了"},
        {"id": "002", "text": "", "result": "", "error": "Skipped: the input is empty."},
    ]
    assert (finished.code, "Row 3: ValueError: 坏了" in finished.err) == (1, True)

    (folder / "mended").touch()
    assert cli(*WORDS).code == 1  # a function that may have acted is not repeated unasked
    assert cli(*WORDS, "--redo-failed").code == cli(*WORDS, "--redo-failed").code == 0
    assert Counter(lines(folder / "calls")) == {"你好": 1, "bad": 2}


def test_a_changed_file_costs_only_its_changed_rows(cli, folder):
    give(folder, "a", "bb", "a")
    cli(*WORDS)
    give(folder, "new", "bb", "a", "a", "a")
    assert cli(*WORDS, "--json").json["done_earlier"] == 3
    assert Counter(lines(folder / "calls")) == {"a": 3, "bb": 1, "new": 1}
    assert [json.loads(row["result"])["text"] for row in output(folder)] == ["new", "bb", "a", "a", "a"]


def test_rows_whose_runs_were_pruned_keep_their_results_and_are_not_done_again(cli, folder):
    give(folder, "a", "=b", "bad", "a")
    cli(*WORDS)
    before = output(folder)
    assert cli("prune", "--older-than", "0s", "--json").json["runs"] == 4
    give(folder, "a", "=b", "bad", "a", "a")
    (folder / "mended").touch()
    assert cli(*WORDS, "--json").json["done_earlier"] == 3
    assert output(folder) == [*before, before[0] | {"id": "004"}]

    (folder / "out.csv").rename(folder / "moved")
    refused = cli(*WORDS)
    assert (refused.code, "Row 2 and 3 more ran before" in refused.err) == (2, True)
    (folder / "moved").rename(folder / "out.csv")
    assert cli(*WORDS, "--redo-failed").code == 0
    assert Counter(lines(folder / "calls")) == {"a": 3, "=b": 1, "bad": 2}


def test_a_batch_whose_app_or_output_has_moved_does_not_run_its_rows_again(cli, folder):
    give(folder, "a", "b")
    cli(*WORDS)
    shutil.copy(folder / "app.py", folder / "renamed.py")
    shutil.copy(folder / "out.csv", folder / "renamed.csv")
    for words in (("batch", "renamed.py", *WORDS[2:]), (*WORDS[:-1], "renamed.csv")):
        refused = cli(*words)
        assert (refused.code, "was at another path" in refused.err) == (2, True)
    assert sorted(lines(folder / "calls")) == ["a", "b"]
    assert cli(*WORDS[:-1], "afresh.csv").code == 0
    assert sorted(lines(folder / "calls")) == ["a", "a", "b", "b"]


def test_jsonl_keeps_types_and_existing_columns(cli, folder):
    (folder / "in.jsonl").write_text('{"text": 5, "result": [1]}\n{"text": "a"}\n', encoding="utf-8")
    cli("batch", "app.py", "in.jsonl", "--column", "text", "--out", "out.jsonl")
    assert [json.loads(line) for line in lines(folder / "out.jsonl")] == [
        {"text": 5, "result": [1], "result_2": {"text": "5", "letters": 1}, "error": None},
        {"text": "a", "result_2": {"text": "a", "letters": 1}, "error": None},
    ]


def test_a_row_waits_for_a_person_while_the_others_finish(cli, folder):
    (folder / "in.csv").write_text("Account,Amount\na,500\nb,5\nc,many\n", encoding="utf-8")
    words = ("batch", "app.py:pay", "in.csv", "--column", "account", "--column", "amount", "--out", "out.csv")
    printed = cli(*words).out
    [request] = cli("inbox", "--json").json
    assert f"answer app.py:pay {request['id']} true" in printed
    assert [row["error"][:7] for row in output(folder)] == ["Waiting", "", "Wrong a"]
    cli("answer", "app.py:pay", request["id"], "true")
    cli(*words)
    assert [row["result"] for row in output(folder)] == ["'=paid 500", "'=paid 5", ""]
    assert lines(folder / "calls") == ["b", "a"]


def test_after_a_kill_only_the_model_calls_in_flight_are_repeated(cli, folder):
    def echo(body):
        return chat(body["messages"][-1]["content"].upper())

    with ModelServer(*[echo] * 10, Response((STALL,))) as server:
        (folder / "app.py").write_text(AGENT.format(url=server.url), encoding="utf-8")
        give(folder, *(f"row {n}" for n in range(30)))
        process = cli.start(*WORDS, "--concurrency", "4")
        wait_until(lambda: len(server.requests) == 14)
        process.kill()
        process.communicate()
        assert not (folder / "out.csv").exists()
        server.script(echo)
        assert "30 model calls, $0.3000" in cli(*WORDS).out
    assert len(server.requests) == 34
    assert [row["result"] for row in output(folder)] == [f"ROW {n}" for n in range(30)]


def test_a_function_caught_by_a_kill_is_not_repeated_unasked(cli, folder):
    give(folder, "slow", "quick")
    process = cli.start(*WORDS, "--concurrency", "1")
    wait_until(lambda: lines(folder / "calls"))
    process.kill()
    process.communicate()
    assert "repeatable=True" in cli(*WORDS).out
    assert "may or may not have taken effect" in output(folder)[0]["error"]
    assert lines(folder / "calls") == ["slow", "quick"]


def test_ctrl_c_finishes_the_rows_under_way_and_writes_what_there_is(cli, folder):
    give(folder, "slow", "later")
    process = cli.start(
        *WORDS, "--concurrency", "1", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until(lambda: lines(folder / "calls"))
    process.send_signal(signal.SIGINT)
    assert "Finishing" in process.stderr.readline()
    (folder / "go").touch()
    process.communicate()
    assert (process.returncode, [row["error"][:7] for row in output(folder)]) == (1, ["", "Not run"])
    assert cli(*WORDS).code == 0
    assert lines(folder / "calls") == ["slow", "later"]


def test_an_outage_stops_the_batch_early_and_the_same_command_retries(cli, folder):
    with ModelServer(error(401, "Wrong key")) as server:
        (folder / "app.py").write_text(AGENT.format(url=server.url), encoding="utf-8")
        give(folder, *range(50))
        assert "Stopped early" in cli(*WORDS, "--concurrency", "1").err
        assert len(server.requests) == 20
        server.script(chat("fine"))
        assert cli(*WORDS).code == 0
    assert {row["result"] for row in output(folder)} == {"fine"}


@pytest.mark.parametrize(
    ("out", "message"),
    [("./in.csv", "the input file"), ("out.pdf", ".xlsx"), ("app.py/x.csv", "Cannot write")],
)
def test_a_bad_output_is_refused_before_any_work(cli, folder, out, message):
    give(folder, "a")
    finished = cli(*WORDS[:-1], out)
    assert (finished.code, message in finished.err, lines(folder / "calls")) == (2, True, [])
