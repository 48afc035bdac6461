"""The doors' paths. Their protocols describe them, so our own description leaves them out."""

import asyncio
import importlib
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from callboard.base.errors import CallboardError
from callboard.base.options import require
from callboard.web.access import Refused
from callboard.web.doors import guests, links, openai_chat
from callboard.web.service import Shared, Speaker
from callboard.web.shapes import Json

router = APIRouter(include_in_schema=False)
for _door in (openai_chat, guests, links):
    router.include_router(_door.router)


async def _load(door: str, extra: str, *needs: str) -> Any:
    """At first use and off the loop, since the SDKs are slow to import."""
    try:
        require(extra, *needs)
    except CallboardError as error:
        raise Refused(501, str(error)) from None
    return await asyncio.to_thread(importlib.import_module, f"callboard.web.doors.{door}")


@router.post("/ag-ui")
async def ag_ui(request: Request, service: Shared, caller: Speaker) -> Response:
    door = await _load("ag_ui", "web", "ag_ui")
    return await door.answer(service, caller, request)  # type: ignore[no-any-return]


@router.post("/a2a")
async def a2a(request: Request, service: Shared, caller: Speaker) -> Response:
    door = await _load("a2a", "a2a", "a2a", "sse_starlette")
    return await door.answer(service, caller, request)  # type: ignore[no-any-return]


@router.get("/.well-known/agent-card.json")
async def agent_card(request: Request, service: Shared) -> Json:
    door, here = await _load("a2a", "a2a", "a2a", "sse_starlette"), request.url.replace(query="")
    return Json(door.card(service, str(here).removesuffix(".well-known/agent-card.json") + "a2a"))
