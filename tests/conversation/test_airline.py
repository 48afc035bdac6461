import json

import pytest

from tests.helpers import ROOT, lines, python

DATA = ROOT.parent / "shared/data/airline"


@pytest.mark.skipif(not DATA.exists(), reason="needs ../shared/data")
def test_the_written_policy_blocks_the_writes_that_break_it_and_no_others():
    out, err = python(ROOT / "benchmarks/airline/run.py", DATA, "--json").communicate()
    assert out, err
    assert json.loads(out.splitlines()[-1]) == {"blocked": 23, "missed": 0, "wrongly_blocked": 0}
    assert len(lines(ROOT / "benchmarks/airline/policy.py")) <= 100
