"""A name with its roles, as an app's own sign-in gives it. `access` adds what it may do."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from callboard.base.errors import CallboardError

Right = Literal["chat", "read", "approve", "manage"]
RIGHTS: dict[str, tuple[Right, ...]] = {
    "user": ("chat",),
    "approver": ("read", "approve"),
    "admin": ("chat", "read", "approve", "manage"),
}


@dataclass(frozen=True)
class Caller:
    """Who is calling. The name becomes `ctx.user`, and the roles are as a token's."""

    name: str
    roles: Collection[str] = ("user",)

    def __post_init__(self) -> None:
        check_identity(self.name, self.roles)
        vars(self)["roles"] = tuple(self.roles)


def check_identity(name: object, roles: Any) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise CallboardError(f"A token's or a caller's name must be printable text, not {name!r}.")
    if not isinstance(roles, list | tuple | set | frozenset) or not all(type(r) is str for r in roles):
        raise CallboardError(f'The roles of {name} must be a list, such as ["approver", "finance"].')
    if RIGHTS.keys().isdisjoint(roles):
        raise CallboardError(f"{name} needs at least one of the roles {', '.join(RIGHTS)}.")
