"""Resuming, forking and looking into runs that went wrong."""

import re

import pytest
from playwright.sync_api import expect

from callboard import Budget
from tests.console.serving import mounted, press
from tests.console.shop import Bench


@pytest.fixture
def bench(browser):
    bench = Bench()
    with mounted(bench.root, budget=Budget(model_calls=3, seconds=600)) as bench.app:
        yield bench


def test_a_stopped_or_failed_run_says_why_and_what_resuming_will_do(bench, page):
    app = bench.app
    stopped, again, down, failed = map(app.run, ["thrice", "thrice", "down", "charge"])
    app.visit(page, None, "runs")
    expect(page.locator("tbody .fault")).to_contain_text(
        ["The bank hung up.", "No such model.", "3 model calls"]
    )
    head, dialog = page.locator(".run-head"), page.get_by_role("dialog")

    page.goto(f"{app.url}#/run?id={stopped.run_id}")
    press(page, "Resume")
    expect(dialog.get_by_label("Model calls")).to_have_value("6")
    expect(dialog.get_by_label("Seconds of work")).to_have_value("600")
    press(dialog, "Resume")
    expect(head).to_contain_text(re.compile("Done.*Model calls6"))

    page.goto(f"{app.url}#/run?id={again.run_id}")
    expect(head).to_contain_text("Stopped")
    app.wait(app.runner.resume(again.run_id, budget=Budget()))
    expect(head).to_contain_text("Done")

    page.goto(f"{app.url}#/run?id={down.run_id}&tab=cost")
    expect(head).to_contain_text("Model calls1")
    expect(page.get_by_role("row", name="clerk").locator("[data-label=Calls]")).to_have_text("1")

    page.goto(f"{app.url}#/run?id={failed.run_id}")
    press(page, "Resume")
    expect(dialog).to_contain_text(
        re.compile(r"may have taken effect:charge\(amount: 5\).*asks in the inbox")
    )
    bench.is_broken = False
    press(dialog, "Resume, and call it again")
    expect(head).to_contain_text("Done")
    assert bench.charged == [5]

    page.goto(f"{app.url}#/run?id={app.run('files').run_id}&tab=files")
    expect(page.locator(".card", has_text="订单.csv")).to_contain_text("A1,电水壶和咖啡机")
    expect(page.locator(".card", has_text="long.log")).to_contain_text(
        re.compile("line 0.*only the start", re.S)
    )


def test_a_forks_forms_begin_from_whole_values_and_a_bad_edit_starts_nothing(bench, page):
    app, dialog = bench.app, page.get_by_role("dialog")
    counted, added = app.run("count"), app.run("abc")

    def edit(run, path, choice):
        page.goto(f"{app.url}#/run?id={run.run_id}&step={path}")
        press(page, "Fork")
        dialog.get_by_label(choice).check()

    def result():
        press(dialog, "Fork as a new run")
        expect(page.get_by_role("link", name="Forked from another run")).to_be_visible()
        page.get_by_role("link", name="Result").click()
        return page.locator(".section", has_text="Output").locator(".card")

    app.visit(page)
    edit(counted, "bench/count", "Edit its input")
    expect(dialog.get_by_label("words 400")).to_have_value("word-399")
    press(dialog, "Edit as JSON")
    dialog.get_by_label("Input", exact=True).fill('{"words": 7}')
    press(dialog, "Fork as a new run")
    expect(dialog.get_by_role("alert")).to_contain_text(re.compile("nothing was started.*words"))
    assert len(app.runs()) == 2
    dialog.get_by_label("Replace its output").check()
    dialog.get_by_label("Output", exact=True).fill("41")
    expect(result()).to_have_text("42")

    edit(added, "bench/clerk", "Edit its input")
    expect(dialog.get_by_label("Input", exact=True)).to_have_value("abc")
    dialog.get_by_label("Input", exact=True).fill("abcdef")
    expect(result()).to_have_text("It is 8.")

    edit(added, "bench/clerk/turn:1/model", "Replace its output")
    expect(dialog.get_by_label("a", exact=True)).to_have_value("3")
    dialog.get_by_label("b", exact=True).fill("10")
    expect(result()).to_have_text("It is 13.")
