"""Real servers, one of each for a test process. Each has `stop(crash=)`, `start()` and `restart(crash=)`."""

import contextlib
import os
import runpy
import secrets
import tempfile
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/cluster")))


@contextlib.contextmanager
def started(kind, **attributes):
    # Not under pytest's folder: when the tests run as root, PostgreSQL's user cannot enter that.
    with tempfile.TemporaryDirectory(prefix="callboard-test-") as folder:
        server = kind(folder)
        vars(server).update(attributes)
        try:
            server.start()
        except script.Missing as missing:
            (pytest.fail if os.environ.get("CALLBOARD_REQUIRE_CLUSTER") == "1" else pytest.skip)(str(missing))
        try:
            yield server
        finally:
            server.stop(crash=True)


@pytest.fixture(scope="session")
def _postgres():
    # The tests kill processes, never the machine, so nothing is lost without fsync.
    with started(script.Postgres, settings=(*script.Postgres.settings, "fsync=off")) as server:
        yield server


@pytest.fixture(scope="session")
def _temporal():
    with started(script.Temporal) as server:
        yield server


@pytest.fixture
def postgres(_postgres):
    _postgres.start()  # an earlier test may have left it stopped
    return _postgres


@pytest.fixture
def temporal(_temporal):
    """Its `address` is HOST:PORT. Tests share its one namespace, "default"."""
    _temporal.start()
    return _temporal


@pytest.fixture
def postgres_url(postgres):
    """The URL of an empty database."""
    import psycopg

    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(postgres.url(), autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
    yield postgres.url(name)
    if postgres.pid:
        with psycopg.connect(postgres.url(), autocommit=True) as db:
            db.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def store(postgres_url):
    """So in this folder, `runner_for` makes its runners on PostgreSQL."""
    return postgres_url
