"""Runs three comparisons through `callboard compare`, and prints the rows of docs/measurements.md.

python benchmarks/comparisons/run.py [support] [vote] [routing] [--size N] [--seconds S] [--model SPEC]

Running it again goes on where it left off. Delete the --out folder to start afresh.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
SIZES = {"support": 20, "vote": 30, "routing": 60}
APPS = {
    "support": ("desks.py:one_agent", "desks.py:team"),
    "vote": ("intents.py:one_call", "intents.py:vote_of_3"),
    "routing": ("intents.py:model_router", "intents.py:example_router"),
}


def cases_for(name: str, size: int) -> list[dict]:
    if name == "support":
        return yaml.safe_load((HERE / "support.yaml").read_text(encoding="utf-8"))[:size]
    try:
        import intents
    except FileNotFoundError as error:
        sys.exit(f"The {name} comparison needs BANKING77, as {error.filename}.")
    return intents.cases("agent" if name == "routing" else "expected", size)


def compare(name: str, options: argparse.Namespace) -> dict:
    size = options.size or SIZES[name]
    saved = options.out / f"{name}-{size}.json"
    if saved.exists():
        found = json.loads(saved.read_text(encoding="utf-8"))
        if not found["a"]["unfinished"] and found["model"] == options.model:
            return found
    cases = options.out / f"{name}.jsonl"
    cases.write_text("\n".join(map(json.dumps, cases_for(name, size))), encoding="utf-8")
    words = [sys.executable, "-m", "callboard", "compare", *(HERE / app for app in APPS[name]), cases]
    words += ["--json", "--concurrency", "1", "--store", options.out / "eval.db"]
    words += ["--html", saved.with_suffix(".html")]
    words += ["--setup", HERE / "desks.py:fresh_shop"] if name == "support" else []
    words += ["--seconds", str(options.seconds)] if options.seconds else []
    printed = subprocess.run(words, stdout=subprocess.PIPE, check=False).stdout
    if not printed:
        sys.exit(f"The {name} comparison did not finish.")
    found = json.loads(printed) | {"model": options.model}
    saved.write_text(json.dumps(found, ensure_ascii=False), encoding="utf-8")
    return found


def passed(attempts: list[dict]) -> str:
    return f"{sum(attempt['passed'] for attempt in attempts)} of {len(attempts)}"


def rows(name: str, found: dict) -> list[str]:
    low, high = (f"{100 * end:+.0f}" for end in found["interval"])
    winner = (
        f"`{found[found['winner']]['name']}` is better" if found["winner"] else "No detectable difference"
    )
    ends = {"a": " | ", "b": f"{100 * found['difference']:+.0f} ({low} to {high}) | {winner}"}
    lines = []
    for side, end in ends.items():
        report, each = found[side], found[side]["per_attempt"]
        tokens = "unknown" if each["tokens"] is None else f"{each['tokens']:,.0f}"
        lines.append(
            f"| {name if side == 'a' else ''} | `{report['name']}` | {passed(report['attempts'])} "
            f"| {each['model_calls']:.1f} | {tokens} | {each['median_seconds']:.2f} s | {end} |"
        )
    return lines


def remarks(name: str, found: dict) -> list[str]:
    lines = [f"{name}: {found['verdict']}"]
    for report in (found["a"], found["b"]):
        attempts = report["attempts"]
        if errors := [attempt["error"] for attempt in attempts if attempt["error"]]:
            lines.append(f"  {report['name']} had {len(errors)} errors, such as: {errors[0]}")
        if name == "support":
            kinds = ("plain", "vague", "multi-step")
            parts = [
                f"{kind} {passed([a for a in attempts if a['case'].startswith(kind)])}" for kind in kinds
            ]
            lines.append(f"  {report['name']}: {', '.join(parts)}")
    if name == "vote":  # a third attempt is made only where the first two differ
        split = sum(attempt["usage"]["model_calls"] > 2 for attempt in found["b"]["attempts"])
        lines.append(f"  The voters disagreed on {split} of {len(found['b']['attempts'])} cases.")
    return lines + ["  It is unfinished: run this again."] * bool(found["a"]["unfinished"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(APPS))
    parser.add_argument("--size", type=int, help=f"cases; by default {SIZES}")
    parser.add_argument("--seconds", type=float, help="for each comparison, after which it starts no attempt")
    parser.add_argument("--model", default="local:")
    parser.add_argument("--out", type=Path, default=Path(".callboard", "comparisons"))
    options = parser.parse_args()
    if unknown := set(options.names) - APPS.keys():
        parser.error(f"there is no comparison {unknown.pop()!r}; choose from {', '.join(APPS)}")
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["CALLBOARD_MODEL"] = options.model
    results = {name: compare(name, options) for name in options.names or APPS}
    print("| Comparison | App | Passed | Model calls | Tokens | Median | Difference, in points | Verdict |")
    print("|---" * 8 + "|")
    for name, found in results.items():
        print("\n".join(rows(name, found) if found["a"]["attempts"] else []))
    for name, found in results.items():
        print("", *remarks(name, found), sep="\n")


if __name__ == "__main__":
    main()
