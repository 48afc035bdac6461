"""Callboard beside its peers, in one run, against one model server on loopback.

Run `python benchmarks/peers/run.py` with the checkout's own Python. The first time, it installs each peer in
an environment of its own. Every measurement is a fresh process, and the contenders take turns.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = {
    "langgraph": ["langgraph==1.3.6", "langgraph-checkpoint-sqlite", "langchain", "langchain-openai"],
    "adk": ["google-adk==2.17.1", "openai"],
    "pydantic_ai": ["pydantic-ai-slim[openai]==2.82.0"],
    "openai_agents": ["openai-agents==0.28.0"],
    "agno": ["agno==3.1.10", "openai"],
    "floors": ["openai", "aiohttp"],
}
AGENTS, GRAPHS = {"loop", "many", "start"}, {"chain", "fan_out_small", "fan_out"}
US = "Callboard"
# Name: environment, program, variant, and the work that it takes part in.
CONTENDERS = {
    US: (None, "on_callboard", "", AGENTS | GRAPHS),
    "LangGraph, durable": ("langgraph", "on_langgraph", "durable", {"loop"} | GRAPHS),
    "LangGraph, deltas": ("langgraph", "on_langgraph", "delta", {"loop"}),
    "LangGraph, in memory": ("langgraph", "on_langgraph", "memory", AGENTS),
    "Google ADK, in memory": ("adk", "on_adk", "", AGENTS),
    "Pydantic AI, in memory": ("pydantic_ai", "on_pydantic_ai", "", AGENTS),
    "OpenAI Agents, saving": ("openai_agents", "on_openai_agents", "session", {"loop"}),
    "OpenAI Agents, in memory": ("openai_agents", "on_openai_agents", "memory", AGENTS),
    "Agno, in memory": ("agno", "on_agno", "", AGENTS),
    "Floor: openai SDK": ("floors", "by_hand", "openai", AGENTS),
    "Floor: aiohttp": ("floors", "by_hand", "aiohttp", AGENTS),
    f"{US}, half the loop": (None, "on_callboard", "", {"half_loop"}),
}
# Name: what the harness calls it, its size, and the model's delay in milliseconds.
WORK = {
    "loop": ("loop", 200, 0),
    "half_loop": ("loop", 100, 0),
    "chain": ("chain", 1000, 0),
    "fan_out_small": ("fan_out", 1000, 0),
    "fan_out": ("fan_out", 10_000, 0),
    "many": ("many", 1000, 200),
    "start": ("start", 0, 0),
}
IDEAL_SECONDS = 1000 / 100 * 2 * 0.2
COLUMNS = {
    "Loop, ms a turn": ("loop", "cpu", 1000 / 201),
    "Disk, kB": ("loop", "disk", 1 / 1000),
    "Chain, s": ("chain", "cpu", 1),
    "Fan-out, s": ("fan_out", "cpu", 1),
    "1,000 runs, × ideal": ("many", "wall", 1 / IDEAL_SECONDS),
    "Start, s": ("start", "cpu", 1),
}
QUIET = {
    **dict.fromkeys(["AGNO_TELEMETRY", "LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"], "false"),
    **dict.fromkeys(["OTEL_SDK_DISABLED", "OPENAI_AGENTS_DISABLE_TRACING"], "true"),
}


def python_for(environment, folder):
    if environment is None:
        return sys.executable
    python, mark = folder / environment / "bin" / "python", folder / environment / "installed"
    if not mark.exists():
        print(f"Installing {environment} ...", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder / environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PACKAGES[environment]], check=True)
        mark.touch()
    return python


def measure(python, name, work, port, scale):
    _, program, variant, _ = CONTENDERS[name]
    kind, size, delay = WORK[work]
    with tempfile.TemporaryDirectory() as folder:
        arguments = [kind, f"http://127.0.0.1:{port}/{delay}/v1", folder, str(int(size * scale)), variant]
        command = [python, HERE / "contenders" / f"{program}.py", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | QUIET, cwd=folder)
    if done.returncode:
        sys.exit(f"{name} failed at {work}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def report(samples):
    def median(name, work, unit="cpu"):
        found = samples.get((name, work))
        return statistics.median(sample[unit] for sample in found) if found else float("nan")

    def best_in_memory(work, unit="cpu"):
        found = [median(name, work, unit) for name, done in samples if done == work and "in memory" in name]
        return min(found, default=float("nan"))

    print(f"| | {' | '.join(COLUMNS)} |\n|---{'|--:' * len(COLUMNS)}|")
    for name in CONTENDERS:
        values = [median(name, work, unit) * factor for work, unit, factor in COLUMNS.values()]
        cells = [f"{value:,.{0 if value > 100 else 2}f}" if value > 0 else "" for value in values]
        if any(cells):
            print(f"| {name} | {' | '.join(cells)} |")
    disk, durable = median(US, "loop", "disk"), "LangGraph, durable"
    print("\n| Ratio | Measured | Target |\n|---|--:|--:|")
    for title, ratio, target in [
        ("Loop CPU, to the best peer in memory", median(US, "loop") / best_in_memory("loop"), 0.33),
        ("Disk, to the tool results", disk / 200_000, 2.5),
        ("Disk, 200 calls to 100", disk / median(f"{US}, half the loop", "half_loop", "disk"), 2),
        ("Chain CPU, to durable LangGraph", median(US, "chain") / median(durable, "chain"), 0.15),
        ("Fan-out CPU, to durable LangGraph", median(US, "fan_out") / median(durable, "fan_out"), 0.1),
        ("Fan-out CPU, 10,000 to 1,000", median(US, "fan_out") / median(US, "fan_out_small"), 12),
        ("1,000 runs, to the best in memory", median(US, "many", "wall") / best_in_memory("many", "wall"), 1),
        ("Start CPU, to the best peer", median(US, "start") / best_in_memory("start"), 0.6),
    ]:
        if ratio > 0:
            print(f"| {title} | {ratio:.2f}{'' if ratio <= target else ' (missed)'} | {target} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environments", type=Path, default=HERE / ".environments")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the contenders' names")
    parser.add_argument("--scale", type=float, default=1, help="below 1, only checks that all of it runs")
    options = parser.parse_args()
    names = [name for name in CONTENDERS if any(part.lower() in name.lower() for part in options.only)]
    pythons = {name: python_for(CONTENDERS[name][0], options.environments.resolve()) for name in names}
    compileall.compile_dir(HERE.parents[1] / "src", quiet=1)  # as pip has done for the peers
    samples = {}
    with subprocess.Popen([sys.executable, HERE / "server.py"], stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            for work in options.work:
                for name in [name for name in names if work in CONTENDERS[name][3]] * options.repeats:
                    sample = measure(pythons[name], name, work, port, options.scale)
                    samples.setdefault((name, work), []).append(sample)
                    print(work, name, sample, file=sys.stderr)
        finally:
            server.terminate()
    if options.scale == 1:
        report(samples)


if __name__ == "__main__":
    main()
