"""Short texts that a visitor carries and cannot alter: a guest's identity, and a link's authority."""

import base64
import hmac
import json
from typing import Any

from callboard.base.values import dumps


def sign(key: bytes, purpose: str, claims: list[Any]) -> str:
    body = _encoded(dumps(claims).encode())
    return f"{body}.{_mark(key, purpose, body)}"


def verified(key: bytes, purpose: str, signed: str) -> list[Any] | None:
    body, _, mark = signed.partition(".")
    if not (signed.isascii() and hmac.compare_digest(mark, _mark(key, purpose, body))):
        return None
    return list(json.loads(base64.urlsafe_b64decode(f"{body}==")))


def _mark(key: bytes, purpose: str, body: str) -> str:
    # In hex, since mail readers leave a last "-" or "_" out of a link.
    return hmac.digest(key, f"{purpose}.{body}".encode(), "sha256")[:20].hex()


def _encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
