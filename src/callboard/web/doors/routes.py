"""The doors' paths. Their protocols describe them, so our own description leaves them out."""

import asyncio
import importlib
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import HTMLResponse, Response

from callboard.base.errors import CallboardError
from callboard.base.options import require
from callboard.web.doors import links, openai_chat
from callboard.web.middleware import POLICY
from callboard.web.problems import Refused
from callboard.web.service import Shared, Speaker
from callboard.web.shapes import Json

router = APIRouter(include_in_schema=False)
router.include_router(openai_chat.router)
router.include_router(links.router)
_PAGE = Path(__file__).parent.with_name("static") / "doors" / "chat.html"


@router.get("/chat")
def chat_page(request: Request) -> HTMLResponse:
    """The chat-only page, which other sites may embed."""
    sites = " ".join(["'self'", *request.app.state.embed])
    policy = POLICY.replace("frame-ancestors 'none'", f"frame-ancestors {sites}")
    return HTMLResponse(_PAGE.read_bytes(), headers={"content-security-policy": policy})


@router.post("/chat/guests")
async def new_guest(service: Shared) -> Json:
    if not service.callers.has_guests:
        raise Refused(401, "This server takes no guests. Sign in, or serve it with --guests.")
    name, token = await service.callers.new_guest()
    return Json({"name": name, "token": token}, 201)


async def _load(door: str, extra: str, *needs: str) -> Any:
    """At first use and off the loop, since the SDKs are slow to import."""
    try:
        require(extra, *needs)
    except CallboardError as error:
        raise Refused(501, error) from None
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
