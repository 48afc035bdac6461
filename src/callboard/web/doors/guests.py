"""The chat-only page that other sites may embed, and the identities that its visitors get."""

from pathlib import Path

from fastapi import APIRouter, Request
from starlette.responses import HTMLResponse

from callboard.web.access import Refused
from callboard.web.middleware import POLICY
from callboard.web.service import Shared
from callboard.web.shapes import Json

router = APIRouter()
_PAGE = Path(__file__).parent.with_name("static") / "doors" / "chat.html"


@router.get("/chat")
def chat_page(request: Request) -> HTMLResponse:
    sites = " ".join(["'self'", *request.app.state.embed])
    policy = POLICY.replace("frame-ancestors 'none'", f"frame-ancestors {sites}")
    return HTMLResponse(_PAGE.read_bytes(), headers={"content-security-policy": policy})


@router.post("/chat/guests")
async def new_guest(service: Shared) -> Json:
    if not service.callers.has_guests:
        raise Refused(401, "This server takes no guests. Sign in, or serve it with --guests.")
    name, token = await service.callers.new_guest()
    return Json({"name": name, "token": token}, 201)
