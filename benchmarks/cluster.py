"""A cluster under faults, and how its work grows with its workers.

    python benchmarks/cluster.py [--runs 1000] [--rate 6] [--seconds 40]

It starts PostgreSQL, Temporal and `callboard worker` processes of its own, on loopback (see scripts/cluster).
First, three workers get mixed runs at `--rate` a second, through six faults. Then one worker and three each
get about `--seconds` of runs that mostly wait for a scripted model. It exits with 1 if a promise is broken.
It reads /proc, so it needs Linux.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import re
import runpy
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psycopg

from callboard import CallboardError, Runner
from callboard.stores import open_store

HERE = Path(__file__).parent
APP = runpy.run_path(str(HERE / "cluster_app.py"))
FAULTS = ("kill", "pause", "postgres", "kill", "temporal", "pause")
HELD = """
SELECT epoch FROM callboard.leases WHERE owner LIKE %s AND EXISTS (
    SELECT 1 FROM callboard.runs
    WHERE status = 'running' AND leases.session IN (runs.session, runs.session || '/' || runs.id)
)
"""


class Cluster:
    """Workers on one database, and a client."""

    def __init__(self, url, postgres, temporal, folder, *, concurrency, model_seconds):
        self.url, self.postgres, self.temporal, self.folder = url, postgres, temporal, Path(folder)
        self.ledger = self.folder / "ledger"
        self.ledger.write_text("")
        self.concurrency, self.model_seconds = concurrency, model_seconds
        self.store = open_store(url)
        # The app's name is its task queue, so one of its own keeps this cluster apart from others.
        self.app = self.folder / "app.py"
        self.app.write_text(
            f"import runpy\nroot_agent = runpy.run_path({str(HERE / 'cluster_app.py')!r})['mixed']\n"
            f"root_agent.name = 'mixed_{secrets.token_hex(4)}'\n"
        )
        root = runpy.run_path(str(self.app))["root_agent"]
        self.runner = Runner(root, store=self.store, temporal=temporal.address)
        self.workers, self.jobs = [], {}

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        await self.runner.close()

    async def add_worker(self):
        command = [sys.executable, "-m", "callboard", "worker", self.app, "--store", self.url]
        command += ["--temporal", self.temporal.address, "--concurrency", str(self.concurrency)]
        settings = {"LEDGER": str(self.ledger), "MODEL_SECONDS": str(self.model_seconds)}
        log = self.folder / f"worker-{secrets.token_hex(4)}.log"
        with log.open("w") as output:
            worker = subprocess.Popen(command, env=os.environ | settings, stdout=output, stderr=output)
        self.workers.append(worker)
        while "Serving" not in log.read_text():
            assert worker.poll() is None, log.read_text()
            await asyncio.sleep(0.05)

    async def submit(self, jobs, pause=0):
        for job in jobs:
            self.jobs[job], _ = await asyncio.gather(self.runner.start(job), asyncio.sleep(pause))

    async def finish(self, seconds):
        """The runs, once all have ended or the time is up."""
        give_up, runs = time.monotonic() + seconds, {}
        for job, run_id in self.jobs.items():
            while (run := await self.store.run(run_id)).status in ("running", "waiting"):
                if time.monotonic() > give_up:
                    break
                await asyncio.sleep(0.5)
            runs[job] = run
        return runs

    async def held_by(self, worker):
        """The epochs of its leases on running runs."""
        async with await psycopg.AsyncConnection.connect(self.url, autocommit=True) as db:
            return {epoch async for (epoch,) in await db.execute(HELD, [f"% {worker.pid} %"])}


class Chaos:
    def __init__(self, cluster):
        self.cluster = cluster
        self.takeovers = []  # (fault, runs that the worker held, seconds until the last had another)
        self.pauses = []  # (process id, since, until)
        self.is_paused = False
        self.in_doubt = 0

    async def run(self, runs, rate, faults=FAULTS, patience=120):
        cluster = self.cluster
        await asyncio.gather(*(cluster.add_worker() for _ in range(3)))
        kinds = ("team", "approval", "ticket")
        jobs = [f"{'fan' if n % 201 == 1 else kinds[n % 3]}-{n}" for n in range(runs)]
        answering = asyncio.create_task(self.answer_requests())
        try:
            for index, fault in enumerate(faults):
                share = jobs[index :: len(faults)]
                await cluster.submit(share[: len(share) // 3], 1 / rate)
                await asyncio.gather(self.inflict(fault), cluster.submit(share[len(share) // 3 :], 1 / rate))
            ended = await cluster.finish(patience)
        finally:
            answering.cancel()
        done = Counter(cluster.ledger.read_text().splitlines())
        return {
            "lost": {job: (run.status, run.reason) for job, run in ended.items() if run.status != "done"},
            "effects missing": [
                effect for job in jobs for effect in APP["effects_of"](job) if not done[effect]
            ],
            "effects repeated": [effect for effect, times in done.items() if times > 1],
            "stale writes": await self.stale_writes(),
        }

    async def inflict(self, fault):
        cluster = self.cluster
        worker, held = await self.catch_at_work()
        if fault in ("postgres", "temporal"):
            worker.send_signal(signal.SIGCONT)
            return await asyncio.to_thread(getattr(cluster, fault).restart, crash=True)
        self.is_paused, since = fault == "pause", time.time()
        if fault == "kill":
            worker.kill()
            worker.wait()
            cluster.workers.remove(worker)
        while await cluster.held_by(worker) and time.time() < since + 60:
            await asyncio.sleep(0.4)
        self.takeovers.append((fault, len(held), time.time() - since))
        if fault == "kill":
            return await cluster.add_worker()
        self.pauses.append((worker.pid, since, time.time()))
        worker.send_signal(signal.SIGCONT)
        await asyncio.sleep(2)
        self.is_paused = False

    async def catch_at_work(self):
        """Pause the busiest worker, just after some function has taken effect."""
        cluster = self.cluster
        async with asyncio.timeout(90):
            while True:
                loads = [len(await cluster.held_by(worker)) for worker in cluster.workers]
                if not any(loads):
                    await cluster.submit([f"team-extra{len(cluster.jobs)}"])
                size, give_up = cluster.ledger.stat().st_size, time.monotonic() + 1
                while cluster.ledger.stat().st_size == size and time.monotonic() < give_up:
                    await asyncio.sleep(0.005)
                worker = cluster.workers[loads.index(max(loads))]
                worker.send_signal(signal.SIGSTOP)
                if held := await cluster.held_by(worker):
                    return worker, held
                worker.send_signal(signal.SIGCONT)

    async def answer_requests(self):
        """Approve everything. Of an interrupted function, look in the ledger, as a person would."""
        runner, answering = self.cluster.runner, {}
        while True:
            with contextlib.suppress(CallboardError):
                for request in await runner.inbox():
                    # While a worker is only paused, its function may yet take effect.
                    if request.id in answering or (request.kind != "approval" and self.is_paused):
                        continue
                    value = True
                    if request.kind == "unknown_outcome":
                        effect = f"{request.payload['arguments']['job']} {request.payload['tool']}"
                        happened = effect in self.cluster.ledger.read_text().splitlines()
                        value = {"result": "found in the ledger"} if happened else "retry"
                        self.in_doubt += 1
                    answering[request.id] = asyncio.create_task(runner.answer(request.id, value))
            await asyncio.sleep(0.3)

    async def stale_writes(self):
        """Steps that a worker began before its pause, and whose results it stored after the takeover."""
        stale = []
        for run in await self.cluster.store.runs(limit=1_000_000):
            entries = await self.cluster.store.entries(run.id)
            assert [entry.seq for entry in entries] == list(range(1, run.seq + 1))
            for entry in entries:
                is_result = entry.kind == "finished" and entry.data["type"] in ("model", "tool")
                for pid, began in re.findall(r"<(\d+)@([\d.]+)>", str(entry.data) if is_result else ""):
                    if any(int(pid) == p and float(began) < a and entry.at > b for p, a, b in self.pauses):
                        stale.append(f"{run.id} {entry.path}")
        return stale


async def runs_per_second(cluster, workers, seconds):
    """Each run is a team's: four model calls and one tool. Also gives what one run costs."""
    await asyncio.gather(*(cluster.add_worker() for _ in range(workers)))
    rounds = max(1, round(seconds / (4.33 * cluster.model_seconds)))
    before, began = await spent(cluster), time.time()
    await cluster.submit(f"team-{n}" for n in range(rounds * workers * cluster.concurrency))
    runs = (await cluster.finish(10 * seconds)).values()
    assert all(run.status == "done" for run in runs)
    costs = {name: (amount - before[name]) / len(runs) for name, amount in (await spent(cluster)).items()}
    return len(runs) / (max(run.updated_at for run in runs) - began), costs


async def spent(cluster):
    async with await psycopg.AsyncConnection.connect(cluster.url) as db:
        (size,) = await (await db.execute("SELECT pg_database_size(current_database())")).fetchone()
    return {
        "ms of workers' CPU": cpu_ms({worker.pid for worker in cluster.workers}),
        "ms of PostgreSQL's": cpu_ms({cluster.postgres.pid}),
        "ms of Temporal's": cpu_ms({cluster.temporal.pid}),
        "kB stored": size / 1000,
    }


def cpu_ms(pids):
    """Of these processes and their children."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_bytes().rpartition(b")")[2].split()
            if pids & {int(path.parent.name), int(fields[1])}:
                ticks += sum(map(int, fields[11:15]))
    return 1000 * ticks / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def servers():
    script = runpy.run_path(str(HERE.parent / "scripts/cluster"))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        started = script["Postgres"](folder), script["Temporal"](folder)
        for server in started:
            stack.callback(server.stop, crash=True)
            server.start()
        yield started


@contextlib.asynccontextmanager
async def fresh_cluster(**options):
    with servers() as (postgres, temporal), tempfile.TemporaryDirectory() as folder:
        async with Cluster(postgres.url(), postgres, temporal, folder, **options) as cluster:
            yield cluster


async def main(runs, rate, seconds):
    began = time.monotonic()
    async with fresh_cluster(concurrency=32, model_seconds=1) as cluster:
        chaos = Chaos(cluster)
        broken = await chaos.run(runs, rate)
    print(f"{runs:,} mixed runs on 3 workers, through {', '.join(FAULTS)}: {time.monotonic() - began:.0f} s")
    for name, found in broken.items():
        print(f"  {name}: {len(found)}", found or "")
    print(f"  functions caught in flight, and settled from the ledger: {chaos.in_doubt}")
    for fault, held, took in chaos.takeovers:
        print(f"  {fault}: the worker's {held} runs had all moved on after {took:.1f} s (target: 15)")
    rates = {}
    for workers in (1, 3):
        async with fresh_cluster(concurrency=8, model_seconds=1.5) as cluster:
            rates[workers], costs = await runs_per_second(cluster, workers, seconds)
        print(f"workers: {workers} (8 runs at once, 1.5 s a model call): {rates[workers]:.2f} runs/s")
    print("For each run:", ", ".join(f"{amount:.0f} {name}" for name, amount in costs.items()))
    print(f"3 workers do {rates[3] / rates[1]:.2f} times the work of one (target: 2.5)")
    is_slow = any(took > 15 for *_, took in chaos.takeovers) or rates[3] < 2.5 * rates[1]
    return int(any(broken.values()) or is_slow)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--rate", type=float, default=6)
    logging.getLogger("callboard").setLevel(logging.ERROR)  # the client reports each outage
    sys.exit(asyncio.run(main(**vars(parser.parse_args()))))
