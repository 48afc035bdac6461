"""The console's files, from memory: a page asks for dozens, and a thread for each would slow it down."""

import hashlib
from functools import cache
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_STATIC = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


async def console_file(request: Request) -> Response:
    found = _files().get(request.path_params.get("name", "index.html"))
    if found is None:
        raise HTTPException(404)
    content, media_type, tag = found
    if request.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers={"etag": tag})
    return Response(content, media_type=media_type, headers={"etag": tag})


@cache
def _files() -> dict[str, tuple[bytes, str, str]]:
    files = {}
    for path in (path for path in _STATIC.rglob("*") if path.suffix in _TYPES):
        content = path.read_bytes()
        tag = f'"{hashlib.sha256(content).hexdigest()[:16]}"'
        files[path.relative_to(_STATIC).as_posix()] = content, _TYPES[path.suffix], tag
    return files
