"""Notices as signed HTTP requests, in the Standard Webhooks format."""

import base64
import binascii
import hmac
import time

from callboard.core.checks import check_url
from callboard.core.errors import CallboardError
from callboard.core.notices import Notice
from callboard.core.values import dumps, jsonable

_TIMEOUT_SECONDS = 10


class Webhook:
    """For `Runner(notify=)`: POSTs each notice as JSON. Any reply but a 2xx is tried again later."""

    def __init__(self, url: str, *, secret: str) -> None:
        # Neither is ever shown, since chat services put their token in the URL.
        check_url(url, "A webhook's URL")
        if not isinstance(secret, str) or not secret.removeprefix("whsec_"):
            raise CallboardError("A webhook needs a secret, with which its receiver checks the signature.")
        self._url, self._key = url, secret.encode()
        if secret.startswith("whsec_"):
            try:
                self._key = base64.b64decode(secret.removeprefix("whsec_") + "==")
            except binascii.Error:
                raise CallboardError("A secret that starts with whsec_ must go on in base64.") from None

    async def __call__(self, notice: Notice) -> None:
        import httpx2

        body, sent_at = dumps(jsonable(notice, "The notice")).encode(), str(int(time.time()))
        signature = hmac.digest(self._key, f"{notice.id}.{sent_at}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": notice.id,
            "webhook-timestamp": sent_at,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            async with (
                httpx2.AsyncClient(timeout=_TIMEOUT_SECONDS) as client,
                client.stream("POST", self._url, content=body, headers=headers) as response,
            ):
                status = response.status_code
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise CallboardError(f"the webhook was not reached: {type(error).__name__}") from None
        if not 200 <= status < 300:
            raise CallboardError(f"the webhook answered HTTP {status}")
