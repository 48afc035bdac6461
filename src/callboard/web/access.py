"""Who is calling, and what they may do."""

import functools
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

import callboard.web.identity as identity
from callboard.base.errors import CallboardError
from callboard.base.signing import sign, verified
from callboard.base.threads import call
from callboard.forking.fork import is_fork
from callboard.journal.records import Request, Run
from callboard.web.identity import RIGHTS, Right, Token
from callboard.web.problems import Refused, log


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

    def began(self, run: Run) -> bool:
        """They did, or one of the users that they named."""
        return f"{run.user or ''}/".startswith(f"{self.name}/")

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
        return "belongs to a run that you began, so someone else must answer it" if self.began(run) else None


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
            raise Refused(error.status_code, error.detail, headers=error.headers) from None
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
