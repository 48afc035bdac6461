"""The ASGI app: the gate, the routes and their errors."""

import contextlib
import re
from collections.abc import AsyncIterator, Collection, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from callboard.base.errors import CallboardError
from callboard.base.options import check_count
from callboard.runner import Runner, host_of
from callboard.stores.signing_key import signing_key
from callboard.web.access import Authenticate, Callers
from callboard.web.doors import routes as doors
from callboard.web.identity import Token
from callboard.web.middleware import Admission, refusing
from callboard.web.problems import STATUSES, Problem, Refused, as_refusal
from callboard.web.routes import about, cases, chat, forks, inspecting, lists, requests
from callboard.web.service import Service
from callboard.web.shapes import Json

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def create_app(
    runner: Runner,
    *,
    tokens: Iterable[Token] = (),
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    max_body_bytes: int = 16 * 2**20,
    requests_per_minute: int = 1200,
    serve: bool = True,
    public: Collection[str] = (),
    authenticate: Authenticate | None = None,
    guests: bool = False,
    guest_messages_per_minute: int = 30,
    embed: Collection[str] = (),
) -> FastAPI:
    """The API, the doors and the console for one runner, which stays the caller's to close.

    Args:
        tokens: Who may call. Without any, only this machine is served, and as an admin.
        hosts: The names allowed in the Host header, besides loopback's. With tokens and no hosts, any.
        origins: Other sites whose pages may call, such as "https://shop.example".
        requests_per_minute: For each token.
        serve: Also fire timers and recover crashed runs.
        public: Paths of routes that you add and that need no token, such as "/ping" or "/hooks/*".
        authenticate: Your own sign-in. It takes a request that has no token of ours, and gives a `Caller`, or
            None to refuse it.
        guests: Give any visitor an identity of their own, as a user.
        embed: The sites that may show the page /chat in a frame, such as "https://shop.example".
    """
    if not isinstance(runner, Runner):
        raise CallboardError("create_app takes a Runner, as in create_app(Runner(root_agent)).")
    listed = {"tokens": tokens, "hosts": hosts, "origins": origins, "public": public, "embed": embed}
    for name, given in listed.items():
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise CallboardError(f"create_app takes its {name} as a list.")
    for path in (public := list(public)):
        if not (isinstance(path, str) and re.fullmatch(r"(?!/api/|/\*)/[^*{]*(?:/\*)?", path)):
            raise CallboardError(
                f'{path!r} cannot be public. Name your own route, outside /api, as "/ping" or "/hooks/*".'
            )
    check_count(max_body_bytes, "max_body_bytes")
    check_count(requests_per_minute, "requests_per_minute")
    check_count(guest_messages_per_minute, "guest_messages_per_minute")
    origins, embed = ([str(site).lower().rstrip("/") for site in sites] for sites in (origins, embed))
    for site in embed:
        if not re.fullmatch(r"https?://(\*\.)?[a-z0-9.-]+(:\d+)?", site):
            raise CallboardError(f'{site!r} is not a site. Write it as "https://shop.example", with no path.')
    callers = Callers(tokens, authenticate, guests, lambda: signing_key(host_of(runner).store, runner.app))
    service = Service(runner, serve, callers, max_body_bytes)

    @contextlib.asynccontextmanager
    async def lifespan(_: Any) -> AsyncIterator[None]:
        service.closing = False
        service.keep_up()
        try:
            yield
        finally:
            await service.stop()

    app = FastAPI(
        title=f"Callboard: {runner.app}",
        version=version("callboard"),
        docs_url=None,  # both pages would load their scripts from a CDN
        redoc_url=None,
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys([CallboardError, RequestValidationError, HTTPException], _explain),
    )
    app.state.service, app.state.embed = service, embed
    problems: dict[int | str, dict[str, Any]] = {
        status: {"model": Problem, "description": text} for status, (_, text) in STATUSES.items()
    }
    for routes in (about, lists, chat, cases, requests, forks, inspecting):
        app.include_router(routes.router, prefix="/api", responses=problems)
    app.include_router(doors.router)
    console = _Console(directory=Path(__file__).with_name("static"))
    app.add_route("/", console.page, include_in_schema=False)
    app.mount("/static", console)
    app.add_middleware(
        Admission,
        callers=callers,
        hosts={host.lower() for host in hosts},
        origins=origins,
        public=public,
        max_body_bytes=max_body_bytes,
        requests_per_minute=requests_per_minute,
        guest_messages_per_minute=guest_messages_per_minute,
    )
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return app


class _Console(StaticFiles):
    async def page(self, request: Request) -> Response:
        return await self.get_response("index.html", request.scope)

    def file_response(self, full_path: Any, *more: Any, **named: Any) -> Response:
        response = super().file_response(full_path, *more, **named)
        # Python asks the system for types, and Windows may call a script text/plain, which browsers refuse.
        if response.status_code == 200 and (kind := _MEDIA_TYPES.get(Path(full_path).suffix)):
            response.headers["content-type"] = f"{kind}; charset=utf-8"
        return response


async def _explain(request: Request, error: Exception) -> Json:
    if isinstance(error, HTTPException):
        error = Refused(error.status_code, error.detail, headers=error.headers)
    elif isinstance(error, RequestValidationError):
        problems = [f"{'.'.join(map(str, one['loc'])) or 'body'}: {one['msg']}" for one in error.errors()[:8]]
        is_json = "json" in request.headers.get("content-type", "") or request.method == "GET"
        hint = "" if is_json else " Send JSON, with the header Content-Type: application/json."
        error = Refused(422, f"{'; '.join(problems)}.{hint}")
    assert isinstance(error, CallboardError)
    return refusing(request.scope, as_refusal(error))
