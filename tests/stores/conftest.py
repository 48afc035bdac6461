import pytest

from callboard.stores import open_store


@pytest.fixture(params=["sqlite", "memory"])
async def opened(request, store):
    """Each kind of store in turn. tests/cluster runs the same tests on PostgreSQL."""
    opened = open_store(store if request.param == "sqlite" else "memory")
    yield opened
    await opened.close()
