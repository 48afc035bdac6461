"""The `eval`, `compare` and `record` commands."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from callboard import evaluation
from callboard.base.errors import CallboardError
from callboard.base.threads import wait_for
from callboard.base.values import count, one_line
from callboard.cli.apps import LoadedApp, load_app
from callboard.cli.desk import json_option, model_option, store_option
from callboard.cli.display import call_text
from callboard.cli.terminal import command_line, complain, console, plain, print_json, say, showing
from callboard.cli.typed import json_or_text, read_pairs
from callboard.core.function import as_node
from callboard.core.node import Node
from callboard.evaluation.app import Subject
from callboard.evaluation.hostile import attack
from callboard.evaluation.reading import read_cases
from callboard.evaluation.render import amount, renderables, sides
from callboard.evaluation.running import Evaluation
from callboard.evaluation.stand_ins import replacements
from callboard.journal.budget import Budget

_STORE = os.path.join(".callboard", "eval.db")
_LIMITS = ("model_calls", "tokens", "cost", "seconds")
Command = Callable[..., None]


def _options(command: Command) -> Command:
    option, number = click.option, click.IntRange(1)
    for add in reversed(
        [
            model_option,
            option("--repeats", type=number, default=1, help="Attempts at each case, for pass^k."),
            option("--scorer", "scorers", metavar="FILE.py:NAME", multiple=True, help="Your own check."),
            option("--judge", metavar="SPEC", help="The model that applies rubrics. By default the app's."),
            option(
                "--replace",
                metavar="TOOL=VALUE",
                multiple=True,
                help="Do not run this tool or function. VALUE is text, JSON or FILE.py:NAME.",
            ),
            option("--setup", metavar="FILE.py:NAME", help="A function to call before each attempt."),
            option("--concurrency", type=number, help="Attempts at once: 8, or 1 if local or with --setup."),
            option("--model-calls", type=number, help="Stop the evaluation at this many."),
            option("--tokens", type=number, help="Stop it at this many."),
            option("--cost", type=click.FloatRange(0), help="Stop it at this many US dollars."),
            option("--seconds", type=click.FloatRange(0), help="Start no attempt after this long."),
            option("--fresh", is_flag=True, help="Start an unfinished evaluation over."),
            option("--column", "columns", metavar="KEY=NAME", multiple=True, help="As in expected=label."),
            option("--sheet", metavar="NAME", help="Of a workbook."),
            option("--encoding", metavar="NAME", help="Of a text file, where it cannot be told."),
            option("--store", default=_STORE, show_default=True, help="Where its runs are kept."),
            option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a report here."),
            json_option,
        ]
    ):
        command = add(command)
    return command


def _share(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) <= 1:
            return share
    raise click.BadParameter("give a share from 0 to 1, as in 0.9, or a percentage, as in 90%.")


@click.command("eval")
@click.argument("app")
@click.argument("cases", required=False)
@_options
@click.option("--threshold", metavar="SHARE", callback=_share, help="Exit with 1 below this pass rate.")
@click.option("--replay", is_flag=True, help="Use the cases' recordings, and report what now differs.")
@click.option("--live", metavar="TOOL", multiple=True, help="Really run this function in a replay, or `all`.")
@click.option("--hostile", is_flag=True, help="Try to get past each tool's rules. No model or function runs.")
def eval_(
    app: str, model: str | None, threshold: float | None, live: tuple[str, ...], hostile: bool, **given: Any
) -> None:
    """Score an app on cases from a YAML, JSONL, CSV or xlsx file.

    Its tools really run, unless --replace names them. After an interruption, the same command goes on.
    """
    if hostile:
        return _attack(_load(app), given)
    if given["cases"] is None:
        raise click.UsageError("Give a file of CASES, or --hostile.")
    report = _measure([_app(app, model)], live="all" in live or list(map(_name_or_function, live)), **given)
    assert isinstance(report, evaluation.Report)
    threshold = float(report.replayed) if threshold is None else threshold
    if not report._reaches(threshold):
        if not report.unfinished and not report.replayed:
            complain(f"The pass rate is below the threshold of {threshold * 100:g}%.")
        sys.exit(1)


def _attack(loaded: LoadedApp, given: dict[str, Any]) -> None:
    subject = Subject(evaluation.App(loaded.root, deps=loaded.deps))
    columns = read_pairs(given["columns"], "--column KEY=NAME")
    reading: Any = [], columns, given["sheet"], given["encoding"]
    cases = read_cases(given["cases"], lambda case: None, *reading) if given["cases"] else []
    calls = [call for case in cases for checks in case.all_checks for call in checks.calls]
    findings = wait_for(attack(subject, calls, replacements(_replacements(given), [subject])))
    if given["as_json"]:
        return print_json(findings)
    for finding in findings:
        say(call_text(finding.tool, finding.arguments), "bold")
        say("\n".join(f"  {rule}" for rule in finding.rules or ["no rules"]), "dim")
        for tried in finding.attacks:
            fate = f"reached {count(tried.reached, 'time')}" if tried.reached else "not reached"
            stops = f"; {'otherwise ' * bool(tried.reached)}stopped by " if tried.stopped_by else ""
            style = "yellow" if tried.reached > (tried.attack not in ("out of order", "unconfirmed")) else ""
            say(f"  {tried.attack + ':':14}{fate}{stops}{one_line('; '.join(tried.stopped_by), 300)}", style)
    if unreached := [one.tool for one in findings if not any(tried.reached for tried in one.attacks)]:
        say(
            f"\nNothing reached {', '.join(unreached)}, so later rules went untried. Give arguments that fit "
            "your data as `calls` in a file of CASES, and the customer as --replace SIGN_IN_TOOL=ID.",
            "yellow",
        )


def _replacements(given: dict[str, Any]) -> dict[Any, Any]:
    replaced = read_pairs(given["replace"], "--replace TOOL=VALUE")
    return {_name_or_function(name): _value(text) for name, text in replaced.items()}


@click.command()
@click.argument("a")
@click.argument("b")
@click.argument("cases")
@_options
@click.option("--model-b", metavar="SPEC", help="For B, where it is not --model.")
def compare(a: str, b: str, model: str | None, model_b: str | None, **given: Any) -> None:
    """Play the same cases to two apps. Says whether one is better, and at what cost."""
    with contextlib.nullcontext() if _folder(a) == _folder(b) else _apart():
        first = _app(a, model)
    apps = [first, _app(b, model_b or model)]
    if a == b and model_b:
        apps = [dataclasses.replace(app, name=str(app.model or a)) for app in apps]
    elif a != b and as_node(apps[0].root).name == as_node(apps[1].root).name:
        apps = [dataclasses.replace(app, name=name) for app, name in zip(apps, (a, b), strict=True)]
    sys.exit(int(bool(sides(_measure(apps, **given))[0].unfinished)))


@click.command()
@click.argument("run")
@click.option("--out", default="cases.yaml", show_default=True, help="A .yaml or .jsonl file to add it to.")
@click.option("--name", help="Of the case. By default the run's id.")
@store_option
@json_option
def record(run: str, out: str, name: str | None, store: str, as_json: bool) -> None:
    """Turn a run into a case that can be replayed offline. The conversation before it is included."""
    case = wait_for(evaluation.record(run, store=store, out=out, name=name))
    if as_json:
        return print_json(case)
    calls = sum(step["type"] == "model" for step in case["recording"])
    say(f"Added {case['name']} to {out}: {count(len(case['turns']), 'turn')}, {count(calls, 'model call')}.")
    say("It holds what the user, the models and the tools said, so read it before you share it.", "dim")
    say(f"To replay it: {command_line('eval', 'APP', out, '--replay')}", "dim")


def _load(spec: str) -> LoadedApp:
    """A file is run only once, so that a setup or a scorer sees the very objects that the app uses."""
    file, _, name = spec.rpartition(":")
    path = os.path.realpath(file) if file.endswith(".py") else None
    for module in list(sys.modules.values()) if path else ():
        own = getattr(module, "__dict__", {})
        if own.get("__file__") == path and (isinstance(own.get(name), Node) or callable(own.get(name))):
            return LoadedApp(own[name], module)
    return load_app(spec)


def _app(spec: str, model: str | None) -> evaluation.App:
    loaded = _load(spec)
    return evaluation.App(loaded.root, model=loaded.model(model), deps=loaded.deps, budget=loaded.budget)


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Two versions of an app have modules of the same names, and the second must not get the first's."""
    modules, path = set(sys.modules), list(sys.path)
    yield
    folders = {Path(folder) for folder in sys.path[: len(sys.path) - len(path)]}
    for name in sys.modules.keys() - modules:
        top = name.partition(".")[0]
        is_own = any((folder / top).is_dir() or (folder / f"{top}.py").is_file() for folder in folders)
        if top != "callboard" and (is_own or top == "callboard_app"):
            del sys.modules[name]


def _folder(spec: str) -> Path:
    path = Path(spec if os.path.exists(spec) else spec.rpartition(":")[0]).resolve()
    return path if path.is_dir() else path.parent


def _function(spec: str) -> Any:
    file, _, name = spec.rpartition(":")
    if not (file and name.isidentifier()):
        raise CallboardError(f"Name a function as FILE.py:NAME, not {spec!r}.")
    if file.endswith(".py") and not os.path.isfile(file):
        raise CallboardError(f"There is no file {file}, for the function {spec}.")
    return _load(spec).root


def _name_or_function(text: str) -> Any:
    return _function(text) if ".py:" in text else text


def _value(text: str) -> Any:
    if re.fullmatch(r"[^\n]+\.py:\w+", text):
        return _function(text)
    return json_or_text(text)


def _measure(
    apps: list[evaluation.App], cases: str, html: Path | None, as_json: bool, **given: Any
) -> evaluation.Report | evaluation.Comparison:
    if html is not None and (not html.parent.is_dir() or html.resolve() == Path(cases).resolve()):
        raise CallboardError(f"--html cannot be {html}. Name a new file, in a folder that exists.")
    budget = Budget(**{name: given.pop(name) for name in _LIMITS})
    options: Any = given | {
        "budget": budget,
        "scorers": [_function(spec) for spec in given["scorers"]],
        "setup": given["setup"] and _function(given["setup"]),
        "replace": _replacements(given),
        "columns": read_pairs(given["columns"], "--column KEY=NAME"),
    }
    work = Evaluation(apps, cases, options)
    try:
        with _showing(work):
            reports = wait_for(work.run())
    except KeyboardInterrupt:
        complain(
            f"Interrupted after {len(work.done):,} of {work.total:,}. The same command goes on.", "yellow"
        )
        sys.exit(1)
    found = evaluation.Comparison(*reports) if reports[1:] else reports[0]
    if as_json:
        print_json(found.to_json())
    else:
        for renderable in renderables(found, console.width, plain):
            console.print(renderable)
        failed = (each for report in reports for each in report.attempts if not each.passed and each.run_ids)
        if given["store"] != "memory" and (attempt := next(failed, None)):
            say(f"\nTo see a run: {command_line('show', attempt.run_ids[-1], store=given['store'])}", "dim")
    if reports[0].unfinished:
        complain("The same command goes on from here, with its budget anew.", "yellow")
    if html is not None:
        try:
            html.write_text(found.to_html(), encoding="utf-8")
        except OSError as error:
            raise CallboardError(f"Cannot write {html}: {error.strerror}.") from None
        complain(f"Wrote {html}.", "dim")
    return found


def _showing(work: Evaluation) -> contextlib.AbstractContextManager[None]:
    def status() -> str:
        done, cost = list(work.done.values()), work.meter.usage.cost
        failed = sum(not attempt.passed for attempt in done)
        spent = "cost unknown" if cost is None else amount("cost", cost)
        return f"{len(done):,}/{work.total:,} attempts, {failed:,} failed, {spent}"

    return showing(work.total, lambda: len(work.done), status)
