import asyncio

import pytest

from callboard.models.hosted.presets import PRESETS
from tests.models.server import ModelServer, chat


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    """A developer's own keys and addresses must never reach a test."""
    for preset in PRESETS.values():
        for name in (preset.url_variable, *preset.key_variables):
            monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server():
    with ModelServer(chat("Hello")) as running:
        yield running


@pytest.fixture
def waits(server):
    """The waits between the retries of `server.model()`, which are noted here instead of being sat out."""
    noted = []

    async def note(seconds):
        noted.append(seconds)
        await asyncio.sleep(0)

    server.sleep = note
    return noted
