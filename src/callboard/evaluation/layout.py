"""A report in words and tables, which the terminal and the HTML page then each draw."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from callboard.core.values import clip, count, one_line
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
    failed = [
        index for index in first._by_case if all(_passes(each, index) < each.repeats for each in reports)
    ]
    if failed := [index for index in failed if index not in getattr(found, "differing", ())]:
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
    noun = {"cost": "cost", "tokens": "tokens", "model_calls": "model calls"}[measure]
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
        **{
            f"pass^{k}": percent(rate)
            for k, rate in report.pass_hat.items()
            if k in (report.repeats, 2) and k > 1
        },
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
