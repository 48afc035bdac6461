"""Who may call: a token, or a name from an app's own sign-in. `access` adds what they may do."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from callboard.base.errors import CallboardError

Right = Literal["chat", "read", "approve", "manage"]
RIGHTS: dict[str, tuple[Right, ...]] = {
    "user": ("chat",),
    "approver": ("read", "approve"),
    "admin": ("chat", "read", "approve", "manage"),
}
_SHORTEST_SECRET = 16


@dataclass(frozen=True)
class Caller:
    """Who is calling. The name becomes `ctx.user`, and the roles are as a token's."""

    name: str
    roles: Collection[str] = ("user",)

    def __post_init__(self) -> None:
        name, roles = self.name, self.roles
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise CallboardError(f"A token's or a caller's name must be printable text, not {name!r}.")
        if not isinstance(roles, list | tuple | set | frozenset) or not all(type(r) is str for r in roles):
            raise CallboardError(f'The roles of {name} must be a list, such as ["approver", "finance"].')
        if RIGHTS.keys().isdisjoint(roles):
            raise CallboardError(f"{name} needs at least one of the roles {', '.join(RIGHTS)}.")
        vars(self)["roles"] = tuple(roles)


@dataclass(frozen=True)
class Token:
    """A bearer token. Its roles hold "user", "approver" or "admin", and any that requests are assigned to."""

    name: str
    secret: str = field(repr=False)
    roles: Collection[str] = ("user",)

    def __post_init__(self) -> None:
        name, secret = self.name, self.secret
        Caller(name, self.roles)  # which checks both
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
