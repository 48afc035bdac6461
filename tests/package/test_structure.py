"""The kernel stays small enough to read, and the parts stay apart. `lint-imports` checks the layers."""

import re

import grimp

from tests.helpers import ROOT, lines

SOURCE = ROOT / "src" / "callboard"


def test_the_kernel_is_under_4000_lines():
    files = [*SOURCE.glob("journal/**/*.py"), *SOURCE.glob("core/**/*.py")]
    assert 0 < sum(len(lines(file)) for file in files) < 4000


def test_no_import_circle_has_more_than_four_files():
    graph = grimp.build_graph("callboard", cache_dir=None)  # with lazy and typing-only imports
    reach = {module: graph.find_upstream_modules(module) for module in graph.modules}
    circles = {frozenset({module, *(m for m in reach[module] if module in reach[m])}) for module in reach}
    assert {"callboard.core.context", "callboard.core.function"} in circles
    assert [sorted(circle) for circle in circles if len(circle) > 4] == []


def test_only_its_own_file_touches_a_private_part_of_the_runner():
    files = [file for folder in ("src", "tests", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    touching = re.compile(r"(?<!self)[.]_host\b|runner[.]_[a-z]")
    found = {
        file for file in files if ".environments" not in file.parts and any(map(touching.search, lines(file)))
    }
    assert found == {SOURCE / "runner.py"}
