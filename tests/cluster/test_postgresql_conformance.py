"""The tests that every store must pass, on PostgreSQL."""

import psycopg
import pytest

from callboard.stores import open_store
from tests.stores.test_conformance import *  # noqa: F403
from tests.stores.test_conformance_lists import *  # noqa: F403
from tests.stores.test_conformance_removal import *  # noqa: F403
from tests.stores.test_conformance_search import *  # noqa: F403
from tests.stores.test_conformance_shelves import *  # noqa: F403


@pytest.fixture
async def opened(postgres):
    with psycopg.connect(postgres.url()) as db:  # quicker than a database for each test
        db.execute("DROP SCHEMA IF EXISTS callboard CASCADE")
    opened = open_store(postgres.url())
    yield opened
    await opened.close()
