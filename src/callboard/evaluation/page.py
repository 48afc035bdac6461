"""A report as one HTML file, which has no script and loads nothing."""

import math
from collections.abc import Iterator
from html import escape

from callboard.evaluation.layout import Block, Grid, Line, amount, blocks, percent, price_measure, sides
from callboard.evaluation.report import Comparison, Report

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
_AXES = {"cost": "Cost a case", "tokens": "Tokens a case", "model_calls": "Model calls a case"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 440, 56, 296


def page(found: Report | Comparison) -> str:
    reports = sides(found)
    title = escape(" against ".join(report.name for report in reports))
    models = ", ".join(dict.fromkeys(name for report in reports for name in report.models))
    facts = (
        f"Cases: {reports[0].cases:,}. Attempts at each: {reports[0].repeats}. Models: {models or 'none'}."
    )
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
    axis = _AXES[measure] + " (the cost is unknown)" * is_unpriced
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
