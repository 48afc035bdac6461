"""What every request passes first: Host, Origin, token, rate and size. Routes are closed unless public."""

import ipaddress
import math
import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callboard.base.errors import CallboardError
from callboard.base.values import TOO_WIDE, spells_too_many
from callboard.web.access import Caller, Callers, Guest
from callboard.web.problems import Refused, as_refusal, log
from callboard.web.shapes import Json

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; font-src 'self'; "
    "img-src 'self' data: blob:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)
_HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
}
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_MOST_BUCKETS = 10_000
_NEW_GUESTS_PER_MINUTE = 20  # from one address, or a visitor would escape their limit by becoming another
_CONSOLE = ("", "/", "/chat", "/static/*", "/openapi.json")
_READ_BY_ANYONE = (*_CONSOLE, "/api/health")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@dataclass
class Admission:
    app: ASGIApp
    callers: Callers
    hosts: Collection[str]
    origins: Collection[str]
    public: Collection[str]
    max_body_bytes: int
    requests_per_minute: int
    guest_messages_per_minute: int
    _buckets: dict[Caller | str, tuple[float, float]] = field(default_factory=dict)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        path, method = _own_path(scope), scope.get("method", "WEBSOCKET")
        is_read = method in ("GET", "HEAD")
        is_console = is_read and _is_among(path, _CONSOLE)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.setdefault("cache-control", "no-cache" if is_console else "no-store")
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            headers, address = Headers(scope=scope), (scope.get("client") or ("",))[0]
            self._check_host(headers, address)
            is_open = is_read and _is_among(path, _READ_BY_ANYONE)
            if (is_read or method == "POST") and re.fullmatch("/answer/[^/]+", path):
                # The link is the credential, and a mail reader is another site.
                self._count(address, self.requests_per_minute)
            elif not is_console and not _is_among(path, self.public):
                self._check_origin(headers)
                if (method, path) == ("POST", "/chat/guests"):
                    self._count(f"guests of {address}", _NEW_GUESTS_PER_MINUTE)
                elif not is_open:
                    scope["callboard.caller"] = await self._identify(scope, address)
            if not is_open and scope["type"] == "http":
                receive = await self._read_body(headers, receive)
        except CallboardError as error:
            refusal = as_refusal(error)
            log.info("Refused %s %r: %s", method, path, refusal)
            if scope["type"] != "http":
                return await send({"type": "websocket.close", "code": 1008})
            return await refusing(scope, refusal)(scope, receive, send_with_headers)
        await self.app(scope, receive, send_with_headers)

    def _check_host(self, headers: Headers, address: str) -> None:
        if not self.callers and (not is_loopback(address) or any(map(headers.get, _PROXY_HEADERS))):
            raise Refused(403, "Without tokens, only this machine is served, and not through a proxy.")
        host = headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        # A site that points its own name at this address has no token, so with tokens any name will do.
        if not (is_loopback(name) or name in self.hosts or (self.callers and not self.hosts)):
            raise Refused(403, f"The host {name!r} is not allowed. Add it with --allow-host, or hosts=.")

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin", "").lower()
        if origin:
            is_own = origin.partition("://")[2] == headers.get("host", "").lower()
            is_allowed = is_own or origin in self.origins
        else:
            is_allowed = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        if not is_allowed:
            raise Refused(403, "Pages of other sites may not call this API. List yours in origins=.")

    async def _identify(self, scope: Scope, address: str) -> Caller:
        caller = await self.callers.identify((Request if scope["type"] == "http" else HTTPConnection)(scope))
        self._count(caller or address, self.requests_per_minute)
        if isinstance(caller, Guest) and scope.get("method") not in ("GET", "HEAD"):
            self._count(f"messages of {caller.name}", self.guest_messages_per_minute)
        if caller is None:
            message = "Send a valid token, as the header Authorization: Bearer SECRET."
            raise Refused(401, message, headers={"www-authenticate": "Bearer"})
        return caller

    def _count(self, who: Caller | str, size: int) -> None:
        """A bucket that holds a minute's requests, and fills again at that rate."""
        now = time.monotonic()
        left, then = self._buckets.pop(who, (size, now))
        left = min(size, left + (now - then) * size / 60)
        self._buckets[who] = (left - (left >= 1), now)
        if len(self._buckets) > _MOST_BUCKETS:
            del self._buckets[next(iter(self._buckets))]  # the one that was used longest ago
        if left < 1:
            wait = math.ceil((1 - left) * 60 / size)
            message = f"The limit is {size} requests a minute. Try again in {wait} s."
            raise Refused(429, message, headers={"retry-after": str(wait)})

    async def _read_body(self, headers: Headers, receive: Receive) -> Receive:
        too_large = Refused(413, f"The body is larger than the limit of {self.max_body_bytes:,} bytes.")
        length = headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 18 or int(length) > self.max_body_bytes):
            raise too_large
        body = bytearray()
        while True:
            message = await receive()
            if message["type"] != "http.request":
                raise Refused(400, "The request was cut short.")
            body += message.get("body", b"")
            if len(body) > self.max_body_bytes:
                raise too_large
            if not message.get("more_body"):
                break
        if spells_too_many(whole := bytes(body)):
            raise Refused(413, f"The body {TOO_WIDE}.")
        pending: list[Message] = [{"type": "http.request", "body": whole}]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        return replay


def refusing(scope: Scope, refusal: Refused) -> Json:
    """In the shape that the caller's protocol has for errors."""
    status, is_openai = refusal.status, _own_path(scope).startswith("/v1/")
    body = refusal.for_openai() if is_openai else refusal.problem()
    return Json(body, 400 if is_openai and status == 422 else status, refusal.headers)


def _own_path(scope: Scope) -> str:
    """The path below the mount point, as the router will see it."""
    path, root = str(scope["path"]), scope.get("root_path", "")
    return path[len(root) :] if f"{path}/".startswith(f"{root}/") else path


def _is_among(path: str, patterns: Collection[str]) -> bool:
    """A pattern is a whole path, or ends in /* for all that is below it."""
    return any(path.startswith(one[:-1]) if one.endswith("/*") else path == one for one in patterns)
