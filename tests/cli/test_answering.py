from tests.helpers import lines

FORMS = """
from callboard import node
from callboard.people import Assign

@node
async def root_agent(ctx, text: str):
    await ctx.save_artifact("报告.md", "second")
    lead = Assign("主管", deadline="1d")
    choice = ctx.break_tie("Which?", ["甲", "乙"], assign=lead)
    return await ctx.parallel(ctx.correct("Check", "draft"), choice)
"""


def test_a_person_goes_through_the_inbox(cli):
    for _ in range(3):
        cli("run", "app.py", "-m", "refund")
    gone_through = cli("inbox", "app.py", "--by", "lead", typed="\nwhat\ne\nfour\ne\n4\nn\n太多\n")
    assert "'four' is not of type 'integer'" in gone_through.err and "Type one of these" in gone_through.err
    assert "太多" in gone_through.out and "1 request skipped" in gone_through.out
    assert (lines(cli.folder / "paid"), len(cli("inbox", "--json").json)) == (["4"], 1)


def test_corrections_tie_breaks_and_files(cli):
    (cli.folder / "forms.py").write_text(FORMS, encoding="utf-8")
    (cli.folder / "报告.md").write_text("first", encoding="utf-8")
    run_id = cli("run", "forms.py", "-m", "go", "--attach", "报告.md", "--json").json["run_id"]
    listed = cli("inbox", "--assignee", "主管").out
    assert "1: 乙" in listed and "for 主管, due" in listed and "draft" not in listed
    assert '["定稿","乙"]' in cli("inbox", "forms.py", typed="e\n定稿\n1\n").out
    exported = cli("artifacts", run_id, "--out", "out", "--json").json
    assert [lines(cli.folder / file["path"]) for file in exported] == [["first"], ["second"]]
    assert exported[1]["path"] == "out/报告.md"


TYPED = """
from callboard import SOP, node, tool

@node
async def ask(order: dict, ctx) -> str:
    return await ctx.ask("Order number?", for_user=True)

@tool(approval=True)
def pay(): ...

paying = SOP("paying", initial="A", states={"A": {"next": [{"do": pay, "to": "B"}]}, "B": {"final": True}})
"""


def test_a_reply_that_looks_like_json_still_answers_the_question(cli):
    (cli.folder / "typed.py").write_text(TYPED, encoding="utf-8")
    chat = cli("run", "typed.py:ask", typed='{"item": "lamp"}\n1042\n')
    assert (chat.code, chat.err) == (0, "")
    assert [(run["status"], run["output"]) for run in cli("runs", "--json").json] == [("done", "1042")]


def test_a_followed_case_takes_the_same_words_for_yes_as_the_inbox(cli):
    (cli.folder / "typed.py").write_text(TYPED, encoding="utf-8")
    assert "in B is done" in cli("run", "typed.py:paying", typed="{}\n同意\n").out
