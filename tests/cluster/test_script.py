"""scripts/cluster, as a developer uses it."""

import tempfile

from callboard import Runner
from tests.helpers import ROOT, python


def test_the_script_starts_both_servers_says_where_they_are_and_stops_them(postgres, temporal):
    def cluster(action):
        process = python(ROOT / "scripts/cluster", action, "--dir", folder)
        return *process.communicate(), process.returncode

    with tempfile.TemporaryDirectory() as folder:
        try:
            printed, errors, code = cluster("start")
            assert code == 0, errors
            assert cluster("start")[0] == cluster("status")[0] == printed
            settings = dict(line.removeprefix("export ").split("=") for line in printed.splitlines())
            assert settings["CALLBOARD_TEMPORAL"].startswith("127.0.0.1:")
            assert Runner(abs, store=settings["CALLBOARD_STORE"]).run_sync(-1).output == 1
        finally:
            cluster("stop")
        assert cluster("status") == ("", "Not running: postgres, temporal.\n", 1)
