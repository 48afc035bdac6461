"""The commands that start a project, and that look at an app without running it."""

import re
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from callboard.base.errors import CallboardError
from callboard.base.threads import wait_for
from callboard.base.values import count
from callboard.cli.apps import EXAMPLES, LoadedApp, example_names, load_app, open_runner
from callboard.cli.desk import json_option, store_option
from callboard.cli.terminal import command_line, print_json, say
from callboard.core.function import as_node
from callboard.journal.store import Store
from callboard.runner import host_of
from callboard.sop import SOP
from callboard.stores import unmigrated
from callboard.stores.paging import each_run
from callboard.workflow.checks import CheckError

_STARTER = '''\
"""A first agent. Give it tools by writing functions, and colleagues through sub_agents=[...]."""

from callboard import Agent

STOCK = {"kettle": 12, "toaster": 0}


def count_stock(product: str) -> str:
    """Look up how many of a product the shop has.

    Args:
        product: Its name in English, such as "kettle".
    """
    count = STOCK.get(product.lower().removesuffix("s"))
    if count is None:
        return f"We do not sell {product}. We sell: {', '.join(STOCK)}."
    return f"We have {count} in stock."


root_agent = Agent(
    name=NAME,
    instruction="You are a shop assistant. Look the stock up, then answer in one sentence.",
    tools=[count_stock],
)
'''


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--from", "example", metavar="EXAMPLE", help="Copy a bundled example, such as `support`.")
def new(folder: Path, example: str | None) -> None:
    """Start a project in a new folder."""
    if example is not None and example not in example_names():
        raise CallboardError(f"There is no example {example!r}. Choose from: {', '.join(example_names())}.")
    try:
        if folder.exists() and (
            not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir())
        ):
            raise CallboardError(f"{folder} already exists and is not an empty folder. Choose another name.")
        if example is not None:
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(EXAMPLES / example, folder, ignore=ignored, dirs_exist_ok=True)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            name = re.sub("[#~]", "_", folder.resolve().name)  # a node's name cannot have them
            (folder / "agent.py").write_text(_STARTER.replace("NAME", repr(name)), encoding="utf-8")
    except OSError as error:
        raise CallboardError(f"Cannot create {folder}: {error.strerror or error}.") from error
    say(f"Created {folder / 'agent.py'}. To chat with it on the local model:")
    say(f"  {command_line('run', str(folder), '--model', 'local:')}")


@click.command()
@click.argument("app", required=False)
@click.option("--model", metavar="SPEC", help="In place of an app, try this model with a few cheap calls.")
@click.option("--waiting", is_flag=True, help="Also replay the store's waiting runs against this code.")
@store_option
@json_option
def check(app: str | None, model: str | None, waiting: bool, store: str, as_json: bool) -> None:
    """Find faults in an app without running it, or try a model. Exits with 1 for an error, not a warning."""
    from callboard.outline.parts import walk, walk_all
    from callboard.outline.rules import rules_of

    if model is not None and app is None and not waiting:
        from callboard.cli.model_check import check_model
        from callboard.models import load_model

        sys.exit(int(not wait_for(check_model(load_model(model), as_json))))
    if app is None or model is not None:
        raise click.UsageError("Give either an APP, or --model SPEC by itself.")

    ruled: list[tuple[str, list[str]]] = []
    try:
        loaded = load_app(app)
        found = list(walk(as_node(loaded.root)))
    except CallboardError as error:
        if not isinstance(refusal := error.__cause__ or error, CheckError):
            raise
        findings = [_finding("error", refusal.name, fault) for fault in refusal.faults]
        summary = f"{count(len(findings), 'error')}."
    else:
        warnings = dict.fromkeys((node.name, text) for node, outline in found for text in outline.warnings)
        findings = [_finding("warning", name, text) for name, text in warnings]
        notes = ((node.name, text) for node, _ in found if isinstance(node, SOP) for text in node._notes)
        findings += [_finding("note", name, text) for name, text in notes]
        ruled = [(node.name, rules_of(node)) for node, _ in walk_all(as_node(loaded.root), mentioned=True)]
        checked = count(len(found), "node")
        if waiting:
            with unmigrated(store) as opened:
                checked += f" and {count(wait_for(_rehearse(loaded, opened, findings)), 'waiting run')}"
        errors, doubts = (sum(one["level"] == level for one in findings) for level in ("error", "warning"))
        tally = count(errors, "error") if errors else "no errors"
        summary = f"Checked {checked}: {tally}, {count(doubts, 'warning')}."
    if as_json:
        print_json(findings)
    else:
        for name, rules in ruled:
            if rules:
                say(name, "bold")
                say("\n".join(f"  {rule}" for rule in rules))
        for finding in findings:
            level = finding["level"]
            style = {"error": "red", "note": "dim"}.get(level, "yellow")
            say(f"{level} in {finding['node']}: {finding['message']}", style)
            if runs := finding.get("runs"):
                say(f"  {count(len(runs), 'run')} would diverge: {', '.join(runs)}")
        say(summary)
    sys.exit(int(any(finding["level"] == "error" for finding in findings)))


def _finding(level: str, node: str, message: str, **more: Any) -> dict[str, Any]:
    return {"level": level, "node": node, "message": message, **more}


async def _rehearse(loaded: LoadedApp, store: Store, findings: list[dict[str, Any]]) -> int:
    """Add what the waiting runs would meet, and give their number."""
    from callboard.rehearsal import divergences, lost_keys

    async with open_runner(loaded, store=store) as runner:
        host, number, by_problem = host_of(runner), 0, dict[str, list[str]]()
        async for run in each_run(host.store, host.app, status="waiting"):
            number += not run.cancelling
            for problem in () if run.cancelling else await divergences(host.services, host.root, run):
                by_problem.setdefault(problem, []).append(run.id)
        findings += [_finding("error", host.app, problem, runs=ids) for problem, ids in by_problem.items()]
        for name in await lost_keys(host.services, host.app):
            advice = (
                f'If it was renamed, those calls can be made again. Keep the name with tool(name="{name}").'
            )
            problem = f"The store has once= keys of a tool {name}, which this app does not have."
            findings.append(_finding("warning", host.app, f"{problem} {advice}"))
        others = (run.app for run in await host.store.runs(status="waiting", limit=200))
        if not await host.store.runs(app=host.app, limit=1) and (names := ", ".join(sorted(set(others)))):
            problem = f"The store has no run of {host.app}. Its waiting runs belong to: {names}."
            findings.append(_finding("warning", host.app, f"{problem} A renamed root is another app."))
    return number


@click.command()
@click.argument("app")
def graph(app: str) -> None:
    """Draw an app as a Mermaid diagram."""
    from callboard.outline.mermaid import flowchart
    from callboard.sop.procedure import state_diagram

    root = as_node(load_app(app).root)
    text = state_diagram(root) if isinstance(root, SOP) else flowchart(root)
    click.echo(text if sys.stdout.isatty() else text.encode())  # a pipe always gets UTF-8
