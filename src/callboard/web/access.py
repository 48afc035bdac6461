"""Who is calling, and what they may do."""

import functools
import hashlib
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

import callboard.web.identity as identity
from callboard.base.errors import CallboardError, StoreError
from callboard.base.scrubbing import scrub
from callboard.base.signing import sign, verified
from callboard.base.threads import call
from callboard.forking.fork import is_fork
from callboard.journal.records import Request, Run
from callboard.web.identity import RIGHTS
from callboard.web.identity import Right as Right

log = logging.getLogger("callboard.web")
_SHORTEST_SECRET = 16


class Refused(CallboardError):
    """An error with an HTTP status of its own."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


def as_refusal(error: CallboardError) -> Refused:
    if isinstance(error, StoreError):
        log.error("%s", error)
        return Refused(503, "The store is out of reach. The server's log says why.")
    return error if isinstance(error, Refused) else Refused(400, scrub(str(error)))


def openai_error(refusal: Refused) -> dict[str, Any]:
    status, message = refusal.status, str(refusal)
    codes = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
    code = "model_not_found" if message.startswith("The model ") and status == 404 else codes.get(status)
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


@dataclass(frozen=True)
class Token:
    """A bearer token. Its roles hold "user", "approver" or "admin", and any that requests are assigned to."""

    name: str
    secret: str = field(repr=False)
    roles: Collection[str] = ("user",)

    def __post_init__(self) -> None:
        name, secret = self.name, self.secret
        identity.check_identity(name, self.roles)
        if not (isinstance(secret, str) and secret.isascii() and secret.isprintable()) or (
            len(secret) < _SHORTEST_SECRET or " " in secret
        ):
            raise CallboardError(
                f"The secret of {name} must be {_SHORTEST_SECRET} or more ASCII characters without spaces. "
                'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
            )


def load_tokens(path: str | Path) -> list[Token]:
    """From a JSON file that holds a list of {"name": ..., "secret": ..., "roles": [...]}."""
    try:
        listed = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise CallboardError(f"Cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise CallboardError(f"{path} is not JSON: {error.msg}, on line {error.lineno}.") from None
    except UnicodeDecodeError:
        raise CallboardError(f"{path} is not UTF-8. Save it in that encoding.") from None
    if not (isinstance(listed, list) and listed and all(map(_is_token, listed))):
        raise CallboardError(
            f'{path} must hold a list of tokens: [{{"name": "owner", "secret": "...", "roles": ["admin"]}}].'
        )
    return [Token(**item) for item in listed]


def _is_token(item: object) -> bool:
    return isinstance(item, dict) and item.keys() - {"roles"} == {"name", "secret"}


class Caller(identity.Caller):
    @property
    def rights(self) -> list[Right]:
        return [right for right in RIGHTS["admin"] if self.can(right)]

    def can(self, right: Right) -> bool:
        return any(right in RIGHTS.get(role, ()) for role in self.roles)

    def need(self, right: Right) -> None:
        if not self.can(right):
            roles = " or ".join(role for role, rights in RIGHTS.items() if right in rights)
            raise Refused(403, f"This needs a token with the role {roles}, which {self.name} lacks.")

    def owns(self, run: Run) -> bool:
        """A fork and a fan-out's part act for a user too, but neither is that user's conversation."""
        return run.user == self.name and run.parent is None and not is_fork(run)

    def sees(self, run: Run) -> bool:
        return self.can("read") or self.owns(run)

    def refusal(self, request: Request, run: Run, *, is_passing: bool = False) -> str | None:
        """Why they may not answer a request of this run, or pass it on, if they may not."""
        if request.for_user:
            is_asked = run.user == self.name or (self is LOCAL and run.user is None)
            return None if is_asked else "is a question to the customer, whose own message answers it"
        if self.can("manage"):
            return None
        if not self.can("approve") or request.assignee not in (None, self.name, *self.roles):
            return f"is assigned to {request.assignee or 'staff'}"
        # One who has voted must be able to pass on a second request of theirs, or nobody could answer it.
        if request.votes and not is_passing and any(v["by"] == self.name for v in request.votes["cast"]):
            return "is about something on which you have voted, and one person counts once"
        return (
            "belongs to a run that you began, so someone else must answer it"
            if f"{run.user or ''}/".startswith(f"{self.name}/")  # or one of the users that they named
            else None
        )


LOCAL = Caller("local", ("admin",))


class Guest(Caller):
    """A visitor whom nobody vouches for."""


Authenticate = Callable[[Any], identity.Caller | Awaitable[identity.Caller | None] | None]


class Callers:
    """Secrets are looked up by their hashes, so the time that it takes tells nothing about them."""

    def __init__(
        self,
        tokens: Iterable[Token],
        authenticate: Authenticate | None,
        has_guests: bool,
        load_key: Callable[[], Awaitable[bytes]],
    ) -> None:
        if not (authenticate is None or callable(authenticate)):
            raise CallboardError(
                "authenticate= takes a function of the request, which gives a Caller or None."
            )
        self.has_guests = has_guests
        self._authenticate, self._load_key, self._key = authenticate, load_key, b""
        self._by_hash: dict[bytes, Caller] = {}
        for token in tokens:
            if not isinstance(token, Token):
                raise CallboardError("Give tokens as a list of Token(name, secret, roles).")
            if earlier := self.find(token.secret):
                raise CallboardError(f"{earlier.name} and {token.name} have the same secret. Change one.")
            self._by_hash[_hash(token.secret)] = Caller(token.name, tuple(token.roles))
        self.names = {caller.name for caller in self._by_hash.values()}

    def __bool__(self) -> bool:
        """If not, whoever is on this machine is an admin."""
        return bool(self._by_hash or self._authenticate or self.has_guests)

    def is_role(self, name: str) -> bool:
        return name not in self.names and any(name in caller.roles for caller in self._by_hash.values())

    async def signing_key(self) -> bytes:
        self._key = self._key or await self._load_key()
        return self._key

    async def new_guest(self) -> tuple[str, str]:
        """A name, and the token that proves it."""
        name = f"guest-{secrets.token_hex(8)}"
        return name, sign(await self.signing_key(), "guest", [name])

    async def identify(self, request: HTTPConnection) -> Caller | None:
        if not self:
            return LOCAL
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if found := self.find(secret.strip()):
                return found
            if self.has_guests and (claims := verified(await self.signing_key(), "guest", secret.strip())):
                return Guest(claims[0])
        try:
            return self._authenticate and await _signed_in(self._authenticate, request)
        except HTTPException as error:
            raise Refused(error.status_code, str(error.detail), dict(error.headers or {})) from None
        except Exception:
            log.exception("authenticate= failed, so the request was refused.")
            raise Refused(500, "Signing in failed. The server's log says why.") from None

    def find(self, secret: str) -> Caller | None:
        return self._by_hash.get(_hash(secret))


async def _signed_in(authenticate: Authenticate, request: HTTPConnection) -> Caller | None:
    found: Any = await call(functools.partial(authenticate, request))
    if not (found is None or isinstance(found, identity.Caller)):
        raise CallboardError(f"It must give a Caller or None, and gave a {type(found).__name__}.")
    if found and "/" in found.name:
        raise CallboardError('A name cannot hold "/", which joins a caller to the users that it names.')
    return None if found is None else Caller(found.name, found.roles)


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
