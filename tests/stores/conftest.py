import pytest

from callboard.stores import open_store


@pytest.fixture(params=["sqlite", "memory"])
async def opened(request, store):
    """Each kind of store in turn. A new one adds itself here, and must then pass the conformance tests."""
    opened = open_store(store if request.param == "sqlite" else "memory")
    yield opened
    await opened.close()
