"""What a run has done, repeats, and renamed steps."""

from playwright.sync_api import expect

from tests.console.serving import press, say

SHOP = """
import os
from callboard import Agent, node, tool
from callboard.models import ModelError
from callboard.testing import ScriptedModel, call

@tool(name=os.environ.get("NAME", "pay"), approval=lambda amount: amount > 100)
def pay(amount: int) -> str:
    return f"已付 {amount}"

def script(prompt):
    said = [message.text for message in prompt.messages if message.role == "user"][-1]
    if "已付" in prompt.messages[-1].text and said == "outage":
        return ModelError("The model is down.")
    return "Stopped." if "rejected" in prompt.messages[-1].text else call("pay", amount=5)

till = Agent("till", model=ScriptedModel(script), tools=[pay])

@node
async def order(ctx, item: str):
    await ctx.call(pay, 5)
    return await ctx.ask("Ship it?", bool)
"""


def shop(serve, tmp_path, root):
    (tmp_path / "shop.py").write_text(SHOP, encoding="utf-8")
    return serve(f"{tmp_path / 'shop.py'}:{root}")


def test_a_failed_runs_payment_and_a_repeat_are_shown(serve, page, tmp_path):
    app = shop(serve, tmp_path, "till")
    page.goto(app.url)
    say(page, "outage")
    expect(page.locator(".receipt")).to_contain_text("Done: pay")
    page.get_by_role("link", name="View run").click()
    expect(page.locator(".notice.warn").last).to_contain_text("pay(amount: 5) Done")
    run = app.run("insist")
    page.goto(app.request_page(run))
    expect(page.get_by_role("heading", name="This is a repeat. Call pay again?")).to_be_visible()
    expect(page.locator(".request .notice")).to_contain_text("已付 5")
    fork = app.api(f"runs/{run['id']}/fork", {"path": "till"})["run"]
    page.goto(f"{app.url}#/run?id={run['id']}")
    page.get_by_role("link", name="Fork 1").click()
    expect(page.locator(".meta .mono").first).to_have_text(fork["id"])


def test_one_answer_says_for_all_runs_that_a_step_was_renamed(serve, page, tmp_path):
    app = shop(serve, tmp_path, "order")
    runs = [app.run(item) for item in ("kettle", "lamp")]
    app.kill()
    app.start(NAME="charge")
    for run in runs:
        app.api(f"requests/{run['requests'][0]['id']}/answer", {"value": True})
    runs = [app.reaches(run, "waiting") for run in runs]
    page.goto(app.request_page(runs[0]))
    page.get_by_label("Answer for every run that diverged in the same way").check()
    press(page, "It is the old step, renamed or moved")
    assert [len(app.reaches(run)["effects"]) for run in runs] == [1, 1]
