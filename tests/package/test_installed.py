"""The package as users get it: in a clean environment outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.helpers import ROOT, python
from tests.models.server import ModelServer, chat

pytestmark = [pytest.mark.installs, pytest.mark.timeout(600)]
ORDER = "ORD-20260905-004"
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*words, cwd, env=None):
    done = subprocess.run(words, cwd=cwd, env=CLEAN | (env or {}), capture_output=True, encoding="utf-8")
    return done.returncode, done.stdout + done.stderr


def succeed(*words, **options):
    code, said = run(*words, **options)
    assert code == 0, said
    return said


def pip(environment, *words):
    pins = ["-c", ROOT / "requirements-dev.txt"]
    target = environment / "bin" / "python"
    succeed(sys.executable, "-m", "pip", "--python", target, "install", *pins, *words, cwd=environment)


def talk_and_serve(environment, folder):
    callboard = environment / "bin" / "callboard"
    script = (
        chat(calls=[("order_agent", {"order_id": ORDER})]),
        chat(calls=[("get_order_status", {"order_id": ORDER})]),
    )
    with ModelServer(*script) as server:
        env = {"CALLBOARD_MODEL": "openai-chat:m", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "key"}
        assert "was delivered" in succeed(
            callboard, "run", "support", "-m", f"Where is {ORDER}?", cwd=folder, env=env
        )
    words = [callboard, "web", "support", "--port", "0"]
    with subprocess.Popen(words, cwd=folder, env=CLEAN | env, stdout=subprocess.PIPE, text=True) as web:
        try:
            address = next(word for word in web.stdout.readline().split() if word.startswith("http"))
            get = build_opener(ProxyHandler({})).open
            assert b"<script" in get(address).read()
            assert ORDER.encode() in get(f"{address.rstrip('/')}/api/runs").read()
        finally:
            web.terminate()


def test_from_a_wheel_and_from_git(tmp_path):
    clone, environment = tmp_path / "clone", tmp_path / "environment"
    shutil.copytree(ROOT / "src", clone / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        succeed("git", *words, cwd=clone)
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, cwd=tmp_path)
    succeed(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    (wheel,) = tmp_path.glob("callboard-*.whl")

    pip(environment, wheel)
    size = sum(file.stat().st_size for file in (environment / "lib").rglob("*") if file.is_file())
    print(f"The base install has {size / 1e6:.1f} MB.")
    assert size < 60e6
    code, said = run(environment / "bin" / "callboard", "web", "support", cwd=tmp_path)
    assert code == 2 and "[web]" in said
    assert "compare" in succeed(environment / "bin" / "callboard", "--help", cwd=tmp_path)
    program = shutil.copy(Path(__file__).with_name("user_program.py"), tmp_path)
    strict = ["--strict", "--python-executable", environment / "bin" / "python"]
    succeed(sys.executable, "-m", "mypy", *strict, program, cwd=tmp_path)

    for name, source in {"wheel": f"{wheel}[web]", "git": f"git+{clone.as_uri()}"}.items():
        succeed(
            sys.executable, "-m", "pip", "--python", environment, "uninstall", "-y", "callboard", cwd=tmp_path
        )
        pip(environment, source)
        (tmp_path / name).mkdir()
        talk_and_serve(environment, tmp_path / name)


def test_the_core_runs_without_posix_modules(tmp_path):
    program = """
import asyncio, os, sys
sys.modules.update(dict.fromkeys("fcntl grp pwd pty resource termios tty readline syslog".split()))
for name in "fork getuid geteuid killpg register_at_fork setsid uname".split():
    delattr(os, name)
import callboard.cli.running, callboard.evaluation, callboard.patterns, callboard.people, callboard.toolbox
from callboard import Runner
from tests.faults.apps import World, workflow

runner = Runner(workflow(World()), store="runs.db")
print(asyncio.run(runner.answer(runner.run_sync("Go").requests[0].id, True)).status)
"""
    assert python("-c", program, cwd=tmp_path).communicate() == ("done\n", "")
