import contextlib
import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.console.serving import launch


@contextlib.asynccontextmanager
async def chromium():
    if not shutil.which("chromium"):
        give_up = pytest.fail if os.environ.get("CALLBOARD_REQUIRE_BROWSER") == "1" else pytest.skip
        give_up("There is no chromium on PATH.")
    expect.set_options(timeout=40_000)
    async with async_playwright() as playwright:
        yield await launch(playwright)
