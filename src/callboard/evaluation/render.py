"""A report in words and tables, drawn for a terminal or as one HTML file that loads nothing."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from callboard.base.values import clip, count, one_line
from callboard.evaluation.report import Attempt, Comparison, Report

_WIDEST_MATRIX = 12
_NOTABLE_RATIO = 1.1


@dataclass(frozen=True)
class Line:
    text: str
    tone: Literal["verdict", "warning", "plain", "aside"] = "plain"


@dataclass(frozen=True)
class Grid:
    title: str
    header: list[str]
    rows: list[list[str]]
    is_matrix: bool = False


@dataclass(frozen=True)
class Item:
    heading: str
    lines: list[Line]


@dataclass(frozen=True)
class Listing:
    title: str
    items: list[Item]


Block = Line | Grid | Listing


def sides(found: Report | Comparison) -> list[Report]:
    return [found] if isinstance(found, Report) else [found.a, found.b]


def blocks(found: Report | Comparison) -> Iterator[Block]:
    reports = sides(found)
    first = reports[0]
    yield Line(_summary(found) if isinstance(found, Report) else verdict(found), "verdict")
    if first.unfinished:
        left = first.cases - len(first._by_case)
        yield Line(f"{first.unfinished} {left:,} of {count(first.cases, 'case')} did not run.", "warning")
    for report in reports:
        errors = Counter(attempt.error for attempt in report.attempts if attempt.error)
        for error, _ in errors.most_common(1 if len(reports) > 1 else 0):
            tally = f"{report.name} had errors in {count(errors.total(), 'attempt')}, which count as failed"
            yield Line(f"{tally}. The commonest: {clip(error, 300)}", "warning")
    notes = [note for report in reports for attempt in report.attempts for note in attempt.notes]
    yield from (Line(note, "warning") for note in [*first.notes, *list(dict.fromkeys(notes))[:5]])
    if first.attempts and not first.replayed:
        yield _figures(reports)
        for report in reports:
            yield from _routing(report, f" in {report.name}" * (len(reports) > 1))
    if isinstance(found, Comparison) and found.differing:
        yield Listing("Cases that differ", [_item(reports, index) for index in found.differing])
    others = [index for index in first._by_case if index not in getattr(found, "differing", ())]
    if failed := [index for index in others if _passes(first, index) < first.repeats]:
        title = "Cases that both fail" if reports[1:] else "Differences" if first.replayed else "Failed cases"
        yield Listing(title, [_item(reports, index) for index in failed])


def _summary(report: Report) -> str:
    passed, made = sum(attempt.passed for attempt in report.attempts), len(report.attempts)
    if report.pass_rate is None:
        return f"{report.name}: no case was finished."
    if report.replayed:
        return f"{report.name}: {passed:,} of {count(made, 'replay')} behaved as recorded."
    what = count(made, "case" if report.repeats == 1 else "attempt")
    return f"{report.name} passed {passed:,} of {what} ({percent(report.pass_rate)})."


def verdict(found: Comparison) -> str:
    if found.difference is None:
        return "No case was finished, so there is nothing to compare."
    (low, high), gain, one, other = found.interval, found.difference, found.b, found.a
    if found.winner == "a":
        low, high, gain, one, other = -high, -low, -gain, other, one
    span = f"95% interval {points(low)} to {points(high)}, on {count(len(one._by_case), 'case')}"
    if found.winner:
        text = f"{one.name} is better than {other.name}, by {points(gain)[1:]} points ({span})."
    else:
        text = f"No detectable difference: {one.name} is {points(gain)} points against {other.name} ({span})."
    return f"{text} {_price(one, other)}".strip()


def _price(one: Report, other: Report) -> str:
    measure = price_measure([one, other])
    noun = measure.replace("_", " ")
    (less, cheap), (more, dear) = sorted(
        ((each.per_attempt[measure] or 0, each.name) for each in (one, other)), key=lambda pair: pair[0]
    )
    if not less:
        free = f"{cheap} costs nothing." if measure == "cost" else f"{cheap} needs no model call."
        return free if more else ""
    if more / less < _NOTABLE_RATIO:
        return f"They are about equal in {noun}."
    return f"{dear} takes {more / less:.1f} times the {noun} of {cheap}."


def price_measure(reports: Sequence[Report]) -> str:
    """Dollars where they are known and not all zero; or else the nearest thing that is."""
    for measure in ("cost", "tokens"):
        values = [report.per_attempt[measure] for report in reports]
        if None not in values and any(values):
            return measure
    return "model_calls"


def _figures(reports: list[Report]) -> Grid:
    columns = [_column(report) for report in reports]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "") for column in columns)] for label in labels]
    return Grid("", ["", *(report.name for report in reports)], rows)


def _column(report: Report) -> dict[str, str]:
    each, judge = report.per_attempt, report.judge_usage
    column = {
        "Pass rate": percent(report.pass_rate or 0),
        "95% interval": " to ".join(map(percent, report.interval)),
        **{f"pass^{k}": percent(report.pass_hat[k]) for k in (2, report.repeats) if report.repeats > 1},
        "Errors": f"{sum(attempt.error is not None for attempt in report.attempts):,}",
        "Model calls a case": amount("model_calls", each["model_calls"]),
        "Tool calls a case": amount("tool_calls", each["tool_calls"]),
        "Tokens a case": amount("tokens", each["tokens"]),
        "Cost a case": amount("cost", each["cost"]),
        "Cost in all": amount("cost", report.usage.cost),
        "Latency, median": f"{each['median_seconds']:.2f} s",
        "Latency, 95th percentile": f"{each['p95_seconds']:.2f} s",
    }
    if judge.model_calls:
        column["The judge, besides"] = f"{count(judge.model_calls, 'call')}, {amount('cost', judge.cost)}"
    return column


def _routing(report: Report, where: str) -> Iterator[Block]:
    counts = report.confusion
    names = list(dict.fromkeys([*counts, *sorted(got for row in counts.values() for got in row)]))
    if 0 < len(names) <= _WIDEST_MATRIX:
        rows = [[wanted, *(str(row.get(got, "·")) for got in names)] for wanted, row in counts.items()]
        yield Grid(f"Routing{where}", ["expected \\ went to", *names], rows, is_matrix=True)
    wrong = Counter({(a, b): n for a, row in counts.items() for b, n in row.items() if a != b})
    for (wanted, got), times in wrong.most_common(3 if len(names) <= _WIDEST_MATRIX else 10):
        whose = f"descriptions of {wanted} and {got}" if got in counts else f"description of {wanted}"
        total = sum(counts[wanted].values())
        yield Line(f"{times} of {total} for {wanted} went to {got}{where}. Look at the {whose}.", "aside")


def _passes(report: Report, index: int) -> int:
    return sum(attempt.passed for attempt in report._by_case[index])


def _item(reports: list[Report], index: int) -> Item:
    lines: list[Line] = []
    for report in reports:
        attempts, passes = report._by_case[index], _passes(report, index)
        who = f"{report.name}: " * (len(reports) > 1)
        if report.repeats > 1 or passes:
            lines.append(Line(f"{who}passed" + f" {passes} of {report.repeats}" * (report.repeats > 1)))
        if failed := next((attempt for attempt in attempts if not attempt.passed), None):
            who = "" if report.repeats > 1 else who  # the line above says it
            lines += [Line(who + clip(problem, 400), "warning") for problem in failed.problems]
            lines += _evidence(failed)
    return Item(f"{attempts[0].case}: {one_line(attempts[0].input, 100)}", lines)


def _evidence(attempt: Attempt) -> list[Line]:
    is_quoted = any(problem.startswith(("expected ", "the output ")) for problem in attempt.problems)
    said = [] if attempt.output is None or is_quoted else [f"Output: {one_line(attempt.output, 300)}"]
    return [Line(text, "aside") for text in (*said, *filter(None, [" ".join(attempt.run_ids)]))]


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    text = f"{share:.0%}"
    return f"{share:.2%}" if text in ("0%", "100%") and 0 < share < 1 else text


def points(share: float) -> str:
    return f"{round(share * 100, 1) + 0.0:+g}"


def amount(measure: str, value: float | None) -> str:
    if value is None:
        return "unknown"
    if measure == "cost":
        return f"${value:,.{2 if value >= 1 else 4 if value >= 0.001 else 6}f}" if value else "$0"
    return f"{value:,.{0 if measure == 'tokens' else 1}f}"


_STYLES = {"verdict": "bold", "warning": "yellow", "plain": "", "aside": "dim"}
_MOST_ITEMS = 10
Plain = Callable[[str, str], Text]


def renderables(found: Report | Comparison, width: int, plain: Plain = Text) -> Iterator[RenderableType]:
    """`plain` makes text safe to show."""
    for block in blocks(found):
        if isinstance(block, Line):
            yield plain(block.text, _STYLES[block.tone])
            continue
        yield Text()
        if block.title:
            yield plain(block.title, "bold")
        if isinstance(block, Grid):
            yield _table(block, width, plain)
            continue
        for item in block.items[:_MOST_ITEMS]:
            yield plain(item.heading, "")
            for line in item.lines:
                yield Padding(plain(line.text, _STYLES[line.tone]), (0, 0, 0, 2), expand=False)
        if more := block.items[_MOST_ITEMS:]:
            yield Text(f"The JSON and the HTML report have {len(more):,} more.", "dim")


def _table(grid: Grid, width: int, plain: Plain) -> Table:
    header, rows = grid.header, grid.rows
    if grid.is_matrix and sum(cell_len(name) + 3 for name in header) + max(map(cell_len, header)) > width:
        named = {row[0]: row[1:] for row in rows}
        rows = [[f"{n} {name}", *named.get(name, [])] for n, name in enumerate(header[1:], 1)]
        header = [header[0], *map(str, range(1, len(header)))]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, name in enumerate(header):
        table.add_column(plain(name, ""), justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell, "") for cell in row))
    return table


def as_plain_text(found: Report | Comparison) -> str:
    console = Console(file=(file := io.StringIO()), width=120, color_system=None, force_jupyter=False)
    for renderable in renderables(found, console.width):
        console.print(renderable)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


_STYLE = """
:root { color-scheme: light dark; --soft: #567; --rule: #8884; --warn: #a14a00; --a: #1f6fd0; --b: #c25400 }
@media (prefers-color-scheme: dark) { :root { --soft: #abc; --warn: #f0a860; --a: #6cb0ff; --b: #ff9c52 } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
h3 { font-size: 1em; margin: 0 }
p, h1, h3 { overflow-wrap: anywhere } p { margin: .4rem 0 }
.verdict { font-size: 1.15rem; font-weight: 600; margin: 1rem 0 } .warning { color: var(--warn) }
.aside { color: var(--soft) } .wide { overflow-x: auto; max-width: 100% }
.side { display: flex; flex-wrap: wrap; gap: 1rem 3rem; align-items: center; margin-top: 1.5rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: right; border-bottom: 1px solid var(--rule) }
th:first-child { text-align: left; padding-left: 0 } tbody th { font-weight: normal }
.right { background: #2a9d5c33 } .wrong { background: #e0452f44; font-weight: 600 }
article { border-top: 1px solid var(--rule); padding: .6rem 0 } article p { margin: 0 0 0 1rem }
svg { flex: 1 1 22rem; max-width: 30rem; font-size: 13px } svg text { fill: var(--soft) }
svg line { stroke: var(--rule) } .s0 { color: var(--a) } .s1 { color: var(--b) }
svg g * { fill: currentColor } svg g path { stroke: currentColor; stroke-width: 2 }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 440, 56, 296


def page(found: Report | Comparison) -> str:
    reports = sides(found)
    first = reports[0]
    title = escape(" against ".join(report.name for report in reports))
    models = ", ".join(dict.fromkeys(name for report in reports for name in report.models))
    facts = f"Cases: {first.cases:,}. Attempts at each: {first.repeats}. Models: {models or 'none'}."
    body = []
    for block in blocks(found):
        drawn = "".join(_draw(block))
        is_figures = isinstance(block, Grid) and not block.is_matrix
        body.append(f'<div class="side">{drawn}{_plot(reports)}</div>' if is_figures else drawn)
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{title}</title><style>{_STYLE}</style></head>",
        f'<body><main><h1>{title}</h1><p class="aside">{escape(facts)}</p>',
        *body,
        "</main></body></html>\n",
    ]
    return "\n".join(lines).encode("utf-8", "backslashreplace").decode()


def _draw(block: Block) -> Iterator[str]:
    if isinstance(block, Line):
        yield f'<p class="{block.tone}">{escape(block.text)}</p>'
        return
    if block.title:
        yield f"<h2>{escape(block.title)}</h2>"
    if not isinstance(block, Grid):
        for item in block.items:
            lines = "".join(part for line in item.lines for part in _draw(line))
            yield f"<article><h3>{escape(item.heading)}</h3>{lines}</article>"
        return
    yield '<div class="wide"><table><thead><tr>'
    yield from (f'<th scope="col">{escape(name)}</th>' for name in block.header)
    yield "</tr></thead><tbody>"
    for label, *cells in block.rows:
        yield f'<tr><th scope="row">{escape(label)}</th>'
        for name, cell in zip(block.header[1:], cells, strict=True):
            mark = f' class="{"right" if name == label else "wrong"}"' * (block.is_matrix and cell.isdigit())
            yield f"<td{mark}>{escape(cell)}</td>"
        yield "</tr>"
    yield "</tbody></table></div>"


def _plot(reports: list[Report]) -> str:
    """Quality against cost, each with its interval. Names go in a legend, where they cannot collide."""
    measure = price_measure(reports)
    prices = [report.per_attempt[measure] or 0 for report in reports]
    step = _round_up(max(prices) * 1.1 / 4 or 0.25)
    is_unpriced = any(report.usage.cost is None for report in reports)
    axis = f"{measure.replace('_', ' ').capitalize()} a case" + " (the cost is unknown)" * is_unpriced
    unit = "" if measure == "cost" else f" {measure.replace('_', ' ')}"

    def x(price: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * price / (4 * step), 1)

    def y(share: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    parts = [f'<svg viewBox="0 0 470 345" role="img" aria-label="Pass rate against {axis.lower()}">']
    for tick in range(5):
        level, label = y(tick / 4), f"{tick * step:,.8f}".rstrip("0").rstrip(".")
        parts += [
            f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{level}" y2="{level}"/>',
            f'<text x="{_LEFT - 10}" y="{level + 4}" text-anchor="end">{tick * 25}%</text>',
            f'<text x="{x(tick * step)}" y="{_BOTTOM + 20}" text-anchor="middle">'
            f"{'$' * (measure == 'cost')}{label}</text>",
        ]
    parts += [
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 42}" text-anchor="middle">{axis}</text>',
        f'<text transform="translate(12 {y(0.5)}) rotate(-90)" text-anchor="middle">'
        "Pass rate, with its 95% interval</text>",
    ]
    for side, (report, price) in enumerate(zip(reports, prices, strict=True)):
        rate, (low, high), row = report.pass_rate or 0, map(y, report.interval), 14 + 20 * side
        at = x(price) + 6 * side * (abs(x(prices[0]) - x(price)) < 3)  # or one would hide the other
        label = f"{escape(report.name)}: {percent(rate)} at {amount(measure, price)}{unit}"
        parts.append(
            f'<g class="s{side}"><path d="M{at} {low}V{high}M{at - 5} {low}h10M{at - 5} {high}h10"/>'
            f"{_marker(side, at, y(rate))}{_marker(side, _LEFT + 5, row)}"
            f'<text x="{_LEFT + 17}" y="{row + 4}">{label}</text></g>'
        )
    return "".join([*parts, "</svg>"])


def _marker(side: int, x: float, y: float) -> str:
    if side:
        return f'<rect x="{x - 5}" y="{y - 5}" width="10" height="10"/>'
    return f'<circle cx="{x}" cy="{y}" r="5.5"/>'


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * factor for factor in (1, 1.5, 2, 2.5, 5, 10) if power * factor >= value)
