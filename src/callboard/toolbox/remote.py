"""Another team's agent, reached over A2A, as a node of ours."""

import asyncio
import contextlib
import itertools
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from callboard.base.errors import CallboardError, Parked
from callboard.base.options import check_url, require
from callboard.base.values import as_text, clip, digest
from callboard.core.context import Call, Context
from callboard.core.function import Function, Orchestration
from callboard.core.node import Node
from callboard.core.requests import Asking
from callboard.core.step import Step
from callboard.core.waits import Ask
from callboard.journal.records import trunk_of
from callboard.models.connections import transport_for
from callboard.policies.conversation import consent
from callboard.policies.conversation.assent import is_yes

ONCE = "urn:callboard:messages-count-once"  # the extension by which a card says that resending is safe
log = logging.getLogger("callboard")
_CARD = "/.well-known/agent-card.json"
_TIMEOUT_SECONDS = 60
_STAY_UP_SECONDS = 60.0
_LONGEST_PAUSE = 300.0
_LATEST_RUNS = 10
_ADVICE: dict[int | None, str] = {401: " Check its token.", 403: " Check its token.", 404: " Check its URL."}
Report = dict[str, Any]  # where a remote task stands: its `task`, `state`, `text`, `output` and `message`


def remote_agent(
    url: str, *, token: str | None = None, name: str = "remote_agent", description: str | None = None
) -> Node:
    """An A2A agent, for `sub_agents`, `tools` or `ctx.call`. Nothing is contacted until it is called.

    Its questions are put to our own user, and the run parks while it waits.

    Args:
        url: Where its server is, such as "https://billing.example".
        token: Sent as a bearer token, and only to that server.
        description: What it is for. Our model chooses by this.
    """
    require("a2a", "a2a")
    if token is not None and not (isinstance(token, str) and re.fullmatch("[ -~]+", token)):
        raise CallboardError("A remote agent's token must be ASCII text on one line.")
    remote = _Remote(check_url(url, "A remote agent's URL"), token, name)
    return Orchestration(remote.delegate, name, description or f"Pass a request to the agent {name}.")


class _Outage(CallboardError):
    """It may well pass."""


class _Remote:
    def __init__(self, url: str, token: str | None, name: str) -> None:
        self._url = url.rstrip("/").removesuffix(_CARD)
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self.name = name
        self._greet = Function(self._counts_once, name="read_card", repeatable=True)
        # Where resending is not safe, a crash during the call is put to a person, as for any effect.
        self._senders = {
            False: Function(self._send, name="send_message"),
            True: Function(self._resend, name="send_message", repeatable=True),
        }

    async def delegate(self, ctx: Context, request: str) -> Any:
        """
        Args:
            request: What it is to do, with all that it needs to know. It cannot see this conversation.
        """
        counts_once = await ctx.call(self._greet)
        send, context, text, asked = self._senders[counts_once], "", "", 0
        report: Any = None
        while True:
            message, answered = await Call[dict[str, Any]](ctx, _Address(self, not context), None), None
            if message["contextId"] == context:
                message |= {"taskId": report["task"], "contextId": report["context"]}
                message |= {"metadata": {"reply_to": report["message"]}, "parts": [{"text": text}]}
            else:
                # A fork has its original's task, and begins its own. An answer to the first question is
                # kept only in a branch, where the other side knows what the original did.
                if counts_once and asked == 1 and message["contextId"].startswith(context.split("~")[0]):
                    answered = report["text"]
                context, message["parts"], asked = message["contextId"], [{"text": request}], 0
            pauses = (min(2.0**tries, _LONGEST_PAUSE) for tries in itertools.count())
            while (report := await ctx.call(send, message)) is None:
                await ctx.sleep(next(pauses))
            if report["state"] == "working":
                report = await Call[Report](ctx, _Wait(self, is_long=False), report)
            if report["state"] == "working":
                if report["text"]:
                    await ctx.say(report["text"])
                report = await Call[Report](ctx, _Wait(self, is_long=True), report)
            if report["state"] == "completed":
                return report["output"]
            if report["state"] != "input_required":
                state = report["state"].replace("_", " ")
                raise CallboardError(f"The task of {self.name} ended as {state}. {report['text']}".strip())
            asked += 1
            if report["text"] == answered:
                continue
            # Unless it says that it only asks, the answer may be taken for consent.
            kind = Ask if report["waits_for"] == "question" else _Confirm
            title = report["text"] or f"{self.name} needs more information."
            about = {"tool": self.name, "arguments": {}}
            text = as_text(await Call[Any](ctx, kind(title, Any, for_user=True), about))

    @contextlib.asynccontextmanager
    async def _client(self) -> AsyncIterator[tuple[Any, Any]]:
        """With its card. An error says nothing of the address, which may hold a key."""
        import httpx2
        from a2a.client import A2ACardResolver, A2AClientError, ClientConfig, ClientFactory
        from a2a.utils.errors import A2AError, InternalError

        transport, own = transport_for(self._url), urlsplit(self._url)
        async with httpx2.AsyncClient(
            headers=self._headers, timeout=_TIMEOUT_SECONDS, transport=transport
        ) as http:
            try:
                card = await A2ACardResolver(http, self._url).get_agent_card()
                for offered in card.supported_interfaces:  # a card cannot send the token elsewhere
                    place = urlsplit(offered.url)._replace(scheme=own.scheme, netloc=own.netloc)
                    offered.url = place.geturl()
                bindings = ["JSONRPC", "HTTP+JSON"]
                config = ClientConfig(False, True, httpx_client=http, supported_protocol_bindings=bindings)
                yield ClientFactory(config).create(card), card
            except (A2AClientError, InternalError) as error:
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                why = f"HTTP {status}" if status else type(error.__cause__ or error).__name__
                kind = CallboardError if status in (400, 413) else _Outage
                raise kind(f"{self.name} did not answer ({why}).{_ADVICE.get(status, '')}") from None
            except (A2AError, ValueError) as error:
                raise CallboardError(f"{self.name} refused: {clip(str(error), 500)}") from None

    async def _counts_once(self) -> bool:
        async with self._client() as (_, card):
            return any(extension.uri == ONCE for extension in card.capabilities.extensions)

    async def _send(self, message: dict[str, Any]) -> Report:
        from a2a.types import SendMessageRequest
        from google.protobuf.json_format import ParseDict

        request = ParseDict({"message": message | {"role": "ROLE_USER"}}, SendMessageRequest())
        try:
            async with self._client() as (client, _):
                [reply] = [one async for one in client.send_message(request)]
        except _Outage as outage:
            raise _Outage(f"{outage} It may have taken the message, so do not send it again.") from None
        except CallboardError:
            # The task may have gone on while our user thought it over.
            now = await self.look(message["taskId"]) if "taskId" in message else None
            if now is None or now["message"] == message["metadata"]["reply_to"]:
                raise
            return now
        if reply.HasField("task"):
            return _report(reply.task)
        return {"state": "completed", "output": _value(reply.message.parts)}

    async def _resend(self, message: dict[str, Any]) -> Report | None:
        try:
            return await self._send(message)
        except _Outage:
            log.warning("%s is out of reach. Its message will be sent again.", self.name)
            return None

    async def look(self, task_id: str) -> Report:
        from a2a.types import GetTaskRequest

        async with self._client() as (client, _):
            return _report(await client.get_task(GetTaskRequest(id=task_id, history_length=0)))

    async def withdraw(self, task_id: str) -> None:
        """If it still asks. Should this fail, the next call tries again."""
        from a2a.types import CancelTaskRequest

        with contextlib.suppress(CallboardError):
            if (await self.look(task_id))["state"] == "input_required":
                async with self._client() as (client, _):
                    await client.cancel_task(CancelTaskRequest(id=task_id))


class _Address(Node):
    """Begins a message. It is a step, so that a fork replays those of its original and then has its own."""

    name, kind = "address", "check"
    repeatable = True

    def __init__(self, remote: _Remote, is_first: bool) -> None:
        self._remote, self._is_first = remote, is_first

    async def execute(self, step: Step, input: None) -> dict[str, Any]:
        if step.started is None:
            step.start()
        run, name = step.execution.run, self._remote.name
        context = digest(run.session, run.user, name, length=32)
        if (trunk := trunk_of(run.session)) != run.session:  # Callboard's door lets these share their effects
            context = f"{digest(trunk, run.user, name, length=12)}~{context[:16]}"
        if self._is_first:
            await self._withdraw_abandoned(step, context)
        user = digest(run.user or run.session)  # so that it keeps our users apart
        return {"contextId": context, "messageId": secrets.token_hex(16), "metadata": {"user": user}}

    async def _withdraw_abandoned(self, step: Step, context: str) -> None:
        """A question that no run of ours will answer would hold up all that follows in its context."""
        store, own = step.execution.store, step.execution.run
        for run in await store.runs(app=own.app, session=own.session, limit=_LATEST_RUNS):
            entries = await store.entries(run.id) if run.status in ("done", "cancelled") else []
            outputs = (entry.data.get("output") for entry in entries if entry.kind == "finished")
            reports = (one for one in outputs if isinstance(one, dict) and one.get("context") == context)
            for task_id, state in {one["task"]: one["state"] for one in reports}.items():
                if state in ("input_required", "working"):
                    await self._remote.withdraw(task_id)


class _Wait(Node):
    """Until a task is no longer working; or, unless `is_long`, until it is clear that this will take a while.

    A look that finds nothing new writes nothing, so days of waiting leave the journal as it is.
    """

    name = "wait"
    repeatable = True

    def __init__(self, remote: _Remote, is_long: bool) -> None:
        self._remote, self._is_long = remote, is_long
        self.kind = "sleep" if is_long else "check"

    def identity(self, input: Report) -> None:
        return None

    async def execute(self, step: Step, input: Report) -> Report:
        if step.started is None:
            step.start()
        began, report = time.monotonic(), input
        while True:
            try:
                report = await self._remote.look(input["task"])
            except _Outage as outage:
                log.warning("%s It will be asked again.", outage)
                break
            waited = time.monotonic() - began
            takes_long = self._is_long or report["waits_for"] or waited > _STAY_UP_SECONDS
            if report["state"] != "working" or takes_long:
                break
            await asyncio.sleep(min(0.05 + waited / 5, 2))
        if report["state"] != "working" or not self._is_long:
            return report
        now, since = step.execution.now(), step.entries[0].at
        raise Parked(wake_at=now + min(max((now - since) / 10, 1), _LONGEST_PAUSE))


class _Confirm(Ask):
    """A question that only the user's own message answers, and a yes only if it was the last thing said."""

    async def execute(self, step: Step, input: Any) -> Any:
        if step.started is None:
            step.start()
        for number in itertools.count():
            asking = Asking(step, consent.KIND, self.title, {"type": "string"}, input, [number], True)
            answer = asking.answer()
            if answer.expired:
                raise consent.Unconfirmed("A colleague took the conversation over before the user answered.")
            is_overtaken = (answer.reason or "").startswith(consent.OVERTAKEN)
            if not (is_overtaken and is_yes(as_text(answer.value), self.title)):
                return answer.value


def _report(task: Any) -> Report:
    from a2a.types import TaskState

    state = TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
    text, parts = _value(task.status.message.parts), [part for made in task.artifacts for part in made.parts]
    return {
        "task": task.id,
        "context": task.context_id,
        "state": "working" if state == "submitted" else state,
        "message": task.status.message.message_id,
        "text": as_text(text),
        "output": _value(parts) if parts else text,
        "waits_for": dict(task.metadata.items()).get("waits_for"),
    }


def _value(parts: Any) -> Any:
    """Data that stands alone is given as it is. Files are only named."""
    values = [
        data_of(part) if part.HasField("data") else part.text or f"[File: {part.filename or part.url}]"
        for part in parts
        if part.text or not part.HasField("text")
    ]
    return values[0] if len(values) == 1 else "\n".join(map(as_text, values))


def data_of(part: Any) -> Any:
    from google.protobuf.json_format import MessageToDict

    return _with_integers(MessageToDict(part.data))


def _with_integers(value: Any) -> Any:
    """Protocol buffers make every number a float."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
