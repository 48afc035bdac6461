"""The commands that look at an app without running it."""

import sys

import click

from callboard.cli.apps import load_app
from callboard.cli.terminal import json_option, print_json, say
from callboard.core.errors import CallboardError
from callboard.core.function import as_node
from callboard.core.values import count
from callboard.sop import SOP
from callboard.workflow.checks import CheckError


@click.command()
@click.argument("app")
@json_option
def check(app: str, as_json: bool) -> None:
    """Find faults in an app without running it. Exits with 1 if there is an error, not for a warning."""
    from callboard.workflow.survey import walk

    try:
        found = list(walk(as_node(load_app(app).root)))
    except CallboardError as error:
        if not isinstance(refusal := error.__cause__ or error, CheckError):
            raise
        findings = [("error", refusal.name, fault) for fault in refusal.faults]
        code = 1
        summary = f"{count(len(findings), 'error')}."
    else:
        warnings = (("warning", node.name, text) for node, outline in found for text in outline.warnings)
        findings = list(dict.fromkeys(warnings))
        code = 0
        summary = f"Checked {count(len(found), 'node')}: no errors, {count(len(findings), 'warning')}."
    if as_json:
        print_json([{"level": level, "node": name, "message": text} for level, name, text in findings])
    else:
        for level, name, text in findings:
            say(f"{level} in {name}: {text}", "red" if code else "yellow")
        say(summary)
    sys.exit(code)


@click.command()
@click.argument("app")
def graph(app: str) -> None:
    """Draw an app as a Mermaid diagram."""
    from callboard.sop.diagram import state_diagram
    from callboard.workflow.mermaid import flowchart

    root = as_node(load_app(app).root)
    text = state_diagram(root) if isinstance(root, SOP) else flowchart(root)
    click.echo(text if sys.stdout.isatty() else text.encode())  # a pipe always gets UTF-8
