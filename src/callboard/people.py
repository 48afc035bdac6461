"""People in a run: whom to ask, how long to wait, how to tell them, and tools with which an agent asks."""

import base64
import binascii
import hmac
import time
from collections.abc import Callable

from callboard.base.errors import CallboardError
from callboard.base.options import check_url
from callboard.base.values import dumps, jsonable
from callboard.core.context import Context
from callboard.core.node import Node
from callboard.core.requests import Assign, Default
from callboard.core.waits import Decision
from callboard.models.connections import transport_for
from callboard.notifying import Notify
from callboard.policies.approval import Approval
from callboard.policies.conversation.hand_over import HandOver
from callboard.policies.notices import Notice
from callboard.tools.orchestration import node
from callboard.tools.tool import Tool

__all__ = [
    "Assign",
    "Decision",
    "Default",
    "Notice",
    "Notify",
    "Webhook",
    "ask_user",
    "hand_over",
    "request_human_approval",
]


def _approved(action: str) -> str:
    """Ask a person to approve an action before you take it.

    Args:
        action: What you intend to do, with all that the person needs to decide.
    """
    return f"A person approved this: {action}"


# An approval rather than a question, so that later calls of the same turn wait for the decision.
request_human_approval = Tool(_approved, name="request_human_approval", repeatable=True, once=False)
request_human_approval.policies = {
    **request_human_approval.policies,
    Approval: Approval(True, title=lambda arguments: f"Approve this? {arguments['action']}"),
}


@node
async def ask_user(ctx: Context, question: str, choices: list[str] | None = None) -> str:
    """Ask the user a question, and wait for the answer.

    Args:
        choices: The possible answers, if there are only a few.
    """
    numbered = {str(number): choice for number, choice in enumerate(choices or (), 1)}
    title = "\n".join([question, *(f"{number}. {choice}" for number, choice in numbered.items())])
    reply: str = await ctx.ask(title, payload={"choices": choices} if choices else None, for_user=True)
    return reply if reply.strip() in numbered.values() else numbered.get(reply.strip(), reply)


def hand_over(assign: Assign, *, say: str | Callable[..., str] | None = None) -> Node:
    """A tool that passes the conversation to a person, until `runner.hand_back`.

    Args:
        assign: Who is to take it. The deadline is for their first message.
        say: What the user is told at once, or a function of `ctx` that words it.
    """
    if not (say is None or isinstance(say, str) or callable(say)):
        raise CallboardError(f"say= takes the text for the user, not {say!r}.")
    return HandOver(assign, say)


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
                httpx2.AsyncClient(timeout=_TIMEOUT_SECONDS, transport=transport_for(self._url)) as client,
                client.stream("POST", self._url, content=body, headers=headers) as response,
            ):
                status = response.status_code
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise CallboardError(f"the webhook was not reached: {type(error).__name__}") from None
        if not 200 <= status < 300:
            raise CallboardError(f"the webhook answered HTTP {status}")
