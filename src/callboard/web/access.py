"""Who is calling, and what they may do."""

import hashlib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from callboard.base.errors import CallboardError
from callboard.forking.fork import is_fork
from callboard.journal.records import Request, Run

Right = Literal["chat", "read", "approve", "manage"]
RIGHTS: dict[str, tuple[Right, ...]] = {
    "user": ("chat",),
    "approver": ("read", "approve"),
    "admin": ("chat", "read", "approve", "manage"),
}
_SHORTEST_SECRET = 16


class Refused(CallboardError):
    """An error with an HTTP status of its own."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


@dataclass(frozen=True)
class Token:
    """A bearer token. Its roles hold "user", "approver" or "admin", and any that requests are assigned to."""

    name: str
    secret: str = field(repr=False)
    roles: Collection[str] = ("user",)

    def __post_init__(self) -> None:
        name, secret, roles = self.name, self.secret, self.roles
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise CallboardError(f"A token's name must be printable text, not {name!r}.")
        if not (isinstance(secret, str) and secret.isascii() and secret.isprintable()) or (
            len(secret) < _SHORTEST_SECRET or " " in secret
        ):
            raise CallboardError(
                f"The secret of {name} must be {_SHORTEST_SECRET} or more ASCII characters without spaces. "
                'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
            )
        if not isinstance(roles, list | tuple | set | frozenset) or not all(type(r) is str for r in roles):
            raise CallboardError(f'The roles of {name} must be a list, such as ["approver", "finance"].')
        if RIGHTS.keys().isdisjoint(roles):
            raise CallboardError(f"{name} needs at least one of the roles {', '.join(RIGHTS)}.")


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


@dataclass(frozen=True)
class Caller:
    name: str
    roles: tuple[str, ...]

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

    def refusal(self, request: Request, run: Run) -> str | None:
        """Why they may not answer a request of this run, if they may not."""
        if request.for_user:
            is_asked = run.user == self.name or (self is LOCAL and run.user is None)
            return None if is_asked else "is a question to the customer, whose own message answers it"
        if self.can("manage"):
            return None
        if not self.can("approve") or request.assignee not in (None, self.name, *self.roles):
            return f"is assigned to {request.assignee or 'staff'}"
        if request.votes and any(vote["by"] == self.name for vote in request.votes["cast"]):
            return "is about something on which you have voted, and one person counts once"
        return (
            "belongs to a run that you began, so someone else must answer it"
            if run.user == self.name
            else None
        )


LOCAL = Caller("local", ("admin",))


class Callers:
    """Secrets are looked up by their hashes, so the time that it takes tells nothing about them."""

    def __init__(self, tokens: Iterable[Token]) -> None:
        self._by_hash: dict[bytes, Caller] = {}
        for token in tokens:
            if not isinstance(token, Token):
                raise CallboardError("Give tokens as a list of Token(name, secret, roles).")
            if earlier := self.find(token.secret):
                raise CallboardError(f"{earlier.name} and {token.name} have the same secret. Change one.")
            self._by_hash[_hash(token.secret)] = Caller(token.name, tuple(token.roles))

    def __bool__(self) -> bool:
        return bool(self._by_hash)

    def find(self, secret: str) -> Caller | None:
        return self._by_hash.get(_hash(secret))


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
