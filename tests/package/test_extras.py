"""Each extra alone, in an environment that holds only what it declares.

The packages are links to those of this environment, so nothing is downloaded.
"""

import os
import subprocess
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import docx
import pptx
import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT
from tests.toolbox.pdfs import pdf

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = {"base": [], **PROJECT["optional-dependencies"]}
START = """
import asyncio, importlib, pkgutil
from callboard import Agent, CallboardError, Runner

def load(package):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        importlib.import_module(module.name)

runner = Runner(Agent("desk"), store="memory")
"""
PROGRAMS = {
    "base": """
from callboard.memory import Documents
documents = Documents("docs")
assert {each.source for each in asyncio.run(documents.search(runner, "00123"))} == {"cells.xls", "cells.ods"}
assert ["[toolbox]" in why for why in asyncio.run(documents.left_out(runner)).values()] == [True] * 3
load("callboard.cli"), load("callboard.evaluation")
""",
    "toolbox": """
from callboard.memory import Documents
import pydantic_monty
found = asyncio.run(Documents("docs").search(runner, "refunds"))
assert sorted(each.source for each in found) == ["a.docx", "a.pdf", "a.pptx"], found
""",
    "calendar": "import callboard.examples.expense",
    "a2a": "import a2a.client; from callboard.toolbox import remote_agent; remote_agent('http://127.0.0.1:1')",
    "notify": "from callboard.people import Notify; Notify({'ops': 'json://127.0.0.1:1'})",
    "cluster": 'load("callboard.cluster"), load("callboard.stores")',
    "embeddings": 'load("callboard.models.embeddings")',
    "local": 'load("callboard.models.local")',
    "mcp": 'load("callboard.toolbox.mcp"); import uvicorn',
    "otel": "import callboard.telemetry, opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "web": "import uvicorn; from callboard.web import create_app; create_app(runner)",
}


def closure(wanted):
    found, waiting = {}, [(Requirement(text), "") for text in wanted]
    while waiting:
        need, extra = waiting.pop()
        if need.marker and not need.marker.evaluate({"extra": extra}):
            continue
        if need.name == "callboard":
            waiting += [(Requirement(text), "") for name in need.extras for text in EXTRAS[name]]
            continue
        package = distribution(need.name)
        _, seen = found.setdefault(package.name, (package, set()))
        new = {"", *need.extras} - seen
        seen |= new
        waiting += [(Requirement(text), name) for name in new for text in package.requires or ()]
    return [package for package, _ in found.values()]


def link(package, site):
    """Whole folders, but only the files of one that several packages share."""
    home, whole = Path(package.locate_file("")), []
    for name in map(str, package.files):
        if name.startswith(("..", "__pycache__", *whole)):
            continue
        folders = reversed(Path(name).parents[:-1])
        part = next((each for each in folders if (home / each / "__init__.py").exists()), Path(name))
        if not (site / part).exists():
            (site / part).parent.mkdir(parents=True, exist_ok=True)
            (site / part).symlink_to(home / part)
        whole += [f"{part}/"] * (str(part) != name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    docs = tmp_path_factory.mktemp("extras") / "docs"
    docs.mkdir()
    (docs / "a.pdf").write_bytes(pdf("Refunds", password=""))  # it has permissions, but opens for anyone
    word, deck = docx.Document(), pptx.Presentation()
    word.add_paragraph("Refunds")
    word.save(docs / "a.docx")
    deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = "Refunds"
    deck.save(docs / "a.pptx")
    for name in ("cells.xls", "cells.ods"):
        (docs / name).write_bytes((ROOT / "tests" / "tables" / name).read_bytes())
    for file in docs.iterdir():
        os.utime(file, (1e9, 1e9))
    return docs.parent


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_works_with_only_what_it_declares(extra, folder, tmp_path):
    venv.create(tmp_path, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    for package in closure(PROJECT["dependencies"] + EXTRAS[extra]):
        link(package, site)
    (site / "callboard").symlink_to(ROOT / "src" / "callboard")
    (site / "callboard-0.dist-info").mkdir()
    (site / "callboard-0.dist-info" / "METADATA").write_text("Name: callboard\nVersion: 0", encoding="utf-8")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    program = [tmp_path / "bin" / "python", "-c", START + PROGRAMS[extra]]
    done = subprocess.run(program, cwd=folder, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
