import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from callboard import Runner

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Every library is imported by now, and the collector need not look through them again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in ("CALLBOARD_MODEL", "CALLBOARD_STORE", "CALLBOARD_COMMAND", "CALLBOARD_TEMPORAL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def tiny_model(monkeypatch):
    """For tests marked local_model. It shows that the parts fit; benchmarks/ tells how well a model does."""
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")  # on busy cores, its threads would only wait for each other
    return "local:HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "runs.db")


@pytest.fixture
async def runner_for(store):
    """Makes runners on one store file. A second runner stands for a restart, or for another process."""
    made = []

    def make(root, **options):
        made.append(Runner(root, **{"store": store, **options}))
        return made[-1]

    yield make
    for runner in made:
        await runner.close()
