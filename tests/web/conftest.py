import contextlib

import pytest

from callboard.web import create_app
from tests.web.served import TOKENS, Api, serving


@pytest.fixture
async def api_for(runner_for):
    """Serves a root node on loopback. With `tokens=True`, `api.as_("ann")` calls with that one's token."""
    async with contextlib.AsyncExitStack() as stack:

        async def make(root, *, tokens=False, runner=None, **options):
            made = runner_for(root, **runner or {})
            app = create_app(made, tokens=TOKENS if tokens else (), **options)
            api = await stack.enter_async_context(Api.at(await stack.enter_async_context(serving(app))))
            api.runner = made
            return api

        yield make
