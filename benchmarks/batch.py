"""How `callboard batch` grows with the rows, and what it repeats after a kill.

    python benchmarks/batch.py [ROWS]

It runs the real command, with one agent on a loopback model that answers at once: first on a tenth of ROWS,
then on ROWS (100,000 by default), where it is killed halfway and run again. Both halves count as the time.
Peak memory comes from wait4, so this needs Linux.
"""

import argparse
import asyncio
import csv
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from subprocess import DEVNULL, Popen

CONCURRENCY = 32  # the command's default
TEXT = "这个水壶烧水很快, but the lid rattles and the handle gets a little too warm to hold. " * 2
APP = """
from callboard import Agent
from callboard.models import load_model

model = load_model("openai-chat:loopback", base_url="http://127.0.0.1:{port}")
root_agent = Agent("label", model=model, instruction="Say whether the review is positive or negative.")
"""


class Model:
    """Answers with the number of the row that it was asked about."""

    def __init__(self):
        self.calls, self.on_call = Counter(), lambda: None

    async def serve(self, reader, writer):
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                row = re.search(rb"row (\d+)", body)[1].decode()
                self.calls[row] += 1
                self.on_call()
                choice = {"message": {"role": "assistant", "content": f"seen {row}"}, "finish_reason": "stop"}
                usage = {"prompt_tokens": 60, "completion_tokens": 3}
                reply = json.dumps({"choices": [choice], "usage": usage}).encode()
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(reply), reply))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()


async def measure(rows, kill):
    model, total = Model(), 0
    server = await asyncio.start_server(model.serve, "127.0.0.1", 0, backlog=512)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "app.py").write_text(APP.format(port=server.sockets[0].getsockname()[1]), encoding="utf-8")
        with (folder / "in.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow(["id", "product", "text"])
            csv.writer(file).writerows([n, "kettle", f"row {n}: {TEXT}"] for n in range(rows))
        words = ["-m", "callboard", "batch", "app.py", "in.csv", "--column", "text", "--out", "out.csv"]
        for kill_at in [rows // 2, None] if kill else [None]:
            started = time.perf_counter()
            process = Popen([sys.executable, *words], cwd=folder, stdout=DEVNULL, stderr=DEVNULL)
            model.on_call = lambda at=kill_at, pid=process.pid: len(model.calls) == at and os.kill(pid, 9)
            _, status, used = await asyncio.to_thread(os.wait4, process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            seconds = time.perf_counter() - started
            total += seconds
            what = "until the kill" if kill_at else "after the kill" if kill else "rows"
            print(f"{rows:>9,} {what}: {seconds:.1f} s, {used.ru_maxrss * 1024 / 1e6:.0f} MB", flush=True)
        assert process.returncode == 0
        with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
            assert [row["result"] for row in csv.DictReader(file)] == [f"seen {n}" for n in range(rows)]
        stored = sum(path.stat().st_size for path in folder.glob(".callboard/*")) / 1e6
    server.close()
    print(
        f"{'':>9} {model.calls.total() - rows} calls repeated, {CONCURRENCY} at once; store {stored:.0f} MB"
    )
    return total


async def main(rows):
    small, large = await measure(rows // 10, kill=False), await measure(rows, kill=True)
    print(f"Ten times the rows took {large / small:.1f} times as long.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="?", type=int, default=100_000)
    asyncio.run(main(**vars(parser.parse_args())))
