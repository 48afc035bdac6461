import pytest

from tests.doors.shop import shop
from tests.web.conftest import api_for  # noqa: F401


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def api(api_for, paid):  # noqa: F811
    return await api_for(shop(paid.append), tokens=True)
