import asyncio
import socket
from pathlib import Path

import pytest

from callboard.core.artifacts import describe
from callboard.toolbox import python_sandbox
from callboard.toolbox.sandbox import bubblewrap
from tests.helpers import eventually, python
from tests.toolbox.processes import is_alive

needs_bubblewrap = pytest.mark.skipif(bool(bubblewrap.obstacle()), reason=str(bubblewrap.obstacle()))
SALES = ("销量.csv", "城市,销量\n杭州,3\n北京,4\n".encode())
SPIN = "open('started', 'w').close()\nwhile True: pass"


@pytest.fixture
def run(use):
    async def run(code, attach=(), **options):
        ids = [describe(*file)[0].id for file in attach]
        tool = python_sandbox(**{"timeout": 100, **options})
        return await use(tool, "run_python", attach=attach, code=code, files=ids)

    return run


@pytest.fixture
def without_bubblewrap(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def descendants(pid):
    children = [c for f in Path(f"/proc/{pid}/task").glob("*/children") for c in f.read_bytes().split()]
    return [found for child in map(int, children) for found in (child, *descendants(child))]


async def spinning(parent):
    return await eventually(
        lambda: [pid for pid in descendants(parent) if Path(f"/proc/{pid}/root/work/started").exists()], 60
    )


@needs_bubblewrap
async def test_a_table_goes_in_and_charts_come_back(run, use):
    code = """```python
import pandas as pd, matplotlib.pyplot as plt
plt.style.use("ggplot")
plt.rcParams["font.sans-serif"] = ["SimHei"]
sales = pd.read_csv("销量.csv")
sales.plot.bar(x="城市", title="各地销量")
plt.savefig("图.png")
plt.figure(); plt.plot([1, 2]); plt.show()
notes = open("notes.txt", "w"); notes.write("合计")
int(sales["销量"].sum())
```"""
    result = await run(code, [SALES])
    assert "error" not in result and "note" not in result and result["output"].endswith("7\n")
    assert ("missing from font" in result["output"]) == (bubblewrap._cjk_font() is None)
    files = {
        a["name"]: await use.runner.read_artifact(use.result.run_id, a["id"]) for a in result["artifacts"]
    }
    assert sorted(files) == ["figure-2.png", "notes.txt", "图.png"]
    assert files["图.png"].startswith(b"\x89PNG") and files["notes.txt"].decode() == "合计"


@needs_bubblewrap
async def test_an_error_names_its_line_and_keeps_what_was_printed(run):
    result = await run("print('之前')\nx = 1 / 0")
    assert result["output"] == "之前\n"
    assert result["error"] == "line 2: x = 1 / 0\nZeroDivisionError: division by zero"
    assert "SyntaxError" in (await run("def"))["error"]
    assert "died with code 3" in (await run("import os; os._exit(3)"))["error"]


@needs_bubblewrap
async def test_the_hosts_files_and_environment_are_not_there(run, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "private")
    (tmp_path / "mine.txt").write_text("private", encoding="utf-8")
    paths = [str(tmp_path / "mine.txt"), __file__, "/etc/passwd", "/proc/self"]
    code = f"""
import os, sys
print([os.path.exists(path) for path in {paths!r}], "SHOP_TOKEN" in os.environ)
print([os.access(path, os.W_OK) for path in ["/", *sys.path] if path != "/work"].count(True))
os.symlink({paths[0]!r}, "link.txt")
"""
    assert await run(code) == {"output": "[False, False, False, False] False\n0\n", "artifacts": []}


@needs_bubblewrap
async def test_there_is_no_network(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = await run(f"import socket; socket.create_connection({server.getsockname()!r})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "no network" in result["error"]


@needs_bubblewrap
@pytest.mark.parametrize(
    ("code", "options", "error"),
    [
        ("while True: pass", {"timeout": 1}, "more than 1 s"),
        ("import os, time; os.closerange(0, 9); time.sleep(99)", {"timeout": 1}, "more than 1 s"),
        ("x = [bytearray(10**7) for _ in range(40)]", {"memory_mb": 200}, "limit on memory is 200 MB"),
        ("import sys; sys.x = []\nwhile 1: sys.x = [sys.x, bytes(999)]", {"memory_mb": 64}, "is 64 MB"),
        ("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))", {}, "not allowed to raise"),
        ("import os; os.memfd_create('uncounted')", {}, "PermissionError"),
        ("import os; os.fork()", {}, "no other process"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", {}, "no other process"),
        (
            "import threading as t, time; t.stack_size(1 << 18)\n"
            "for _ in range(100): t.Thread(target=time.sleep, args=[99]).start()\ntime.sleep(99)",
            {},
            "more than 64 threads",
        ),
        ("while True: print('x' * 999)", {}, "printed more than 1 MB"),
        ("with open('big', 'wb') as f:\n  for _ in range(200): f.write(bytes(2**20))", {}, "No space left"),
    ],
)
async def test_each_limit_holds(run, code, options, error):
    result = await run(code, **options)
    assert error in result["error"]
    assert len(result["output"]) < 4100 and not result["artifacts"]


@needs_bubblewrap
async def test_a_limit_that_passes_during_the_start_leaves_nothing_running(run):
    for milliseconds in (1, 2, 4, 8, 16):
        assert "Stopped" in (await run("while True: pass", timeout=milliseconds / 1000))["error"]


@needs_bubblewrap
async def test_too_many_files_are_reported(run):
    result = await run("import os; os.mkdir('a')\nfor n in range(25): open(f'a/{n}', 'w').close()")
    assert len(result["artifacts"]) == 20 and result["artifacts"][0]["name"] == "a_0"
    assert "5 of the files" in result["output"]


@needs_bubblewrap
async def test_cancelling_the_run_ends_the_code(runner_for):
    runner = runner_for(python_sandbox(timeout=100))
    run_id = await runner.start(SPIN)
    (pid,) = await spinning("self")
    await runner.cancel(run_id)
    await eventually(lambda: not is_alive(pid))


@needs_bubblewrap
async def test_killing_the_host_ends_the_code():
    program = (
        "from callboard import Runner; from callboard.toolbox import python_sandbox\n"
        f"Runner(python_sandbox(timeout=100), store='memory').run_sync({SPIN!r})"
    )
    with python("-c", program) as host:
        try:
            (pid,) = await spinning(host.pid)
        finally:
            host.kill()
        await eventually(lambda: not is_alive(pid))
        await asyncio.to_thread(host.wait)


async def test_without_bubblewrap_the_restricted_interpreter_says_so(run, without_bubblewrap, caplog):
    assert "restricted" in python_sandbox().description
    result = await run("print(open('销量.csv').read().split()[1])\nsum(range(5))", [SALES])
    assert result["output"] == "杭州,3\n10\n" and "error" not in result
    assert "restricted interpreter" in result["note"] and "restricted interpreter" in caplog.text


@pytest.mark.parametrize(
    ("code", "options", "error"),
    [
        ("import pandas", {}, "pandas"),
        (f"open({__file__!r}).read()", {}, "Error"),
        ("while True: pass", {"timeout": 1}, "more than 1 s"),
        ("x = ['x' * 10**7 + str(n) for n in range(40)]", {"memory_mb": 64}, "MemoryError"),
        ("while True: print('x' * 999)", {}, "printed more than 1 MB"),
    ],
    ids=["import", "file", "time", "memory", "output"],
)
async def test_the_restricted_interpreter_has_limits_too(run, without_bubblewrap, code, options, error):
    assert error in (await run(code, **options))["error"]


async def test_a_bubblewrap_that_cannot_start_is_not_bypassed(run, without_bubblewrap, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no user namespaces >&2; exit 1", encoding="utf-8")
    (tmp_path / "bwrap").chmod(0o755)
    assert "no user namespaces" in (await run("1"))["note"]
