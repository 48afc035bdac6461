"""The HTTP API and the web console, as one ASGI app."""

from callboard.base.options import require

require("web", "fastapi")

from callboard.web.app import create_app  # noqa: E402
from callboard.web.identity import Caller, Token, load_tokens  # noqa: E402

__all__ = ["Caller", "Token", "create_app", "load_tokens"]
