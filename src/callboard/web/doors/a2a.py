"""A2A. A task is a run, read from the journal each time, so it is current whoever has advanced it."""

import contextlib
import re
from collections.abc import AsyncGenerator, Iterator
from importlib.metadata import version
from typing import Any

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes.common import DefaultServerCallContextBuilder
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.types import TaskState
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.requests import Request
from starlette.responses import Response

from callboard.base.errors import CallboardError
from callboard.base.values import as_text, digest, readable
from callboard.intake import Message
from callboard.journal.records import Run
from callboard.policies.conversation import hand_over
from callboard.sop.cases import requesters_output
from callboard.stores.paging import each_run
from callboard.toolbox.remote import ONCE, data_of
from callboard.tools.attachments import mentioned
from callboard.web.access import Caller
from callboard.web.disclosure import users_files
from callboard.web.doors.turns import Turn, check_name, file_name, lines_of, run_with_key, user_of
from callboard.web.problems import as_refusal
from callboard.web.service import Service

_STATES = {
    "done": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "stopped": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}
_LARGEST_FILE = 8 * 2**20
_BRANCH = re.compile("[0-9a-f]{12}~[0-9a-f]{16}")  # contexts that begin alike share their effects


def card(service: Service, url: str) -> dict[str, Any]:
    name, modes = service.app, ["text/plain", "application/json"]
    about = service.root.description or f"The app {name}."
    once = types.AgentExtension(uri=ONCE, description="A message whose id is sent again counts once.")
    made = types.AgentCard(
        name=name,
        description=about,
        version=version("callboard"),
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=spoken)
            for spoken in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False, extensions=[once]),
        default_input_modes=modes,
        default_output_modes=modes,
        skills=[types.AgentSkill(id=name, name=name, description=about, tags=[service.root.kind])],
    )
    if service.callers:
        made.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        made.security_requirements.add().schemes["bearer"].SetInParent()
    return agent_card_to_dict(made)


async def answer(service: Service, caller: Caller, request: Request) -> Response:
    dispatcher = JsonRpcDispatcher(_Tasks(service, caller), _Contexts(), enable_v0_3_compat=True)
    return await dispatcher.handle_requests(request)


class _Contexts(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        """The SDK may log a context, so it gets no credentials."""
        return ServerCallContext(state={"headers": {"a2a-version": request.headers.get("a2a-version")}})


@contextlib.contextmanager
def _as_a2a() -> Iterator[None]:
    try:
        yield
    except CallboardError as error:
        refusal = as_refusal(error)
        kind = errors.InternalError if refusal.status >= 500 else errors.InvalidParamsError
        raise kind(str(refusal)) from None


class _Tasks(RequestHandler):
    """A session is named for its caller and its context, so a caller reaches no task but its own."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self._service, self._caller = service, caller
        self._prefix = f"a2a_{digest(caller.name)}:"
        self._trunks = f"chat_{digest('a2a', caller.name, length=12)}"

    @validate_request_params
    async def on_message_send(self, params: types.SendMessageRequest, context: Any) -> types.Task:
        with _as_a2a():
            turn = await self._send(params)
            if not params.configuration.return_immediately:
                async for _ in turn.pieces(drafts=False):
                    pass
            return apply_history_length(await self._task(turn.run.id), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: Any
    ) -> AsyncGenerator[Any]:
        with _as_a2a():
            turn = await self._send(params)
            task = await self._task(turn.run.id)
            # However far it has come by now, the updates that follow tell all of it.
            task.status.CopyFrom(types.TaskStatus(state=TaskState.TASK_STATE_WORKING))
            del task.artifacts[:]
            yield apply_history_length(task, params.configuration)
            async for update in self._updates(turn, task):
                yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: Any
    ) -> AsyncGenerator[Any]:
        with _as_a2a():
            run, task = await self._run(params.id), await self._task(params.id)
            if task.status.state in _STATES.values():
                raise errors.UnsupportedOperationError("The task has ended. Get it for its outcome.")
            yield task
            while task.status.state == TaskState.TASK_STATE_WORKING and await self._moves(run):
                turn = Turn(self._service, run, run.seq)
                async for update in self._updates(turn, task):
                    yield update
                run = turn.run

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: Any) -> types.Task:
        validate_history_length(params)
        with _as_a2a():
            return apply_history_length(await self._task(params.id), params)

    @validate_request_params
    async def on_list_tasks(self, params: types.ListTasksRequest, context: Any) -> types.ListTasksResponse:
        validate_history_length(params)
        validate_page_size(size := params.page_size if params.HasField("page_size") else 50)
        service, ids = self._service, []
        since = params.status_timestamp_after.ToNanoseconds() / 1e9
        with _as_a2a():
            context_id = params.context_id
            only = {"session": self._session(context_id)} if context_id else {"user": self._caller.name}
            async for run in each_run(service.store, service.app, **only):
                if self._is_task(run) and run.updated_at >= since:
                    is_wanted = not params.status or (await self._task(run.id)).status.state == params.status
                    ids += [run.id] * is_wanted
            if params.page_token and params.page_token not in ids:
                raise errors.InvalidParamsError(
                    "That page token is no longer valid. Begin again without one."
                )
            rest = ids[ids.index(params.page_token) if params.page_token else 0 :]
            tasks = [apply_history_length(await self._task(run_id), params) for run_id in rest[:size]]
        following = "".join(rest[size : size + 1])
        return types.ListTasksResponse(
            tasks=tasks, next_page_token=following, page_size=size, total_size=len(ids)
        )

    @validate_request_params
    async def on_cancel_task(self, params: types.CancelTaskRequest, context: Any) -> types.Task:
        with _as_a2a():
            run = await self._run(params.id)
            if run.status in ("done", "failed", "stopped"):
                raise errors.TaskNotCancelableError("The task has ended.")
            await self._service.host.cancel(run)
            return await self._task(run.id)

    async def _no_pushes(self, params: Any, context: Any) -> Any:
        raise errors.PushNotificationNotSupportedError("Subscribe to the task, or get it later.")

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_pushes
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_pushes

    async def on_get_extended_agent_card(self, params: Any, context: Any) -> Any:
        raise errors.UnsupportedOperationError("There is only the one card.")

    def _session(self, context_id: str) -> str:
        prefix = self._trunks if _BRANCH.fullmatch(context_id) else self._prefix
        return prefix + check_name(context_id, "The context's id")

    def _is_task(self, run: Run) -> bool:
        is_theirs = self._caller.began(run) and run.parent is None
        return is_theirs and run.session.startswith((self._prefix, self._trunks))

    async def _run(self, task_id: str) -> Run:
        run = await self._service.run(task_id)
        if not (run and self._is_task(run)):
            raise errors.TaskNotFoundError
        return run

    async def _send(self, params: types.SendMessageRequest) -> Turn:
        """Only a message that names its task answers a question. Its metadata may name the question too."""
        service, message = self._service, params.message
        validate_history_length(params.configuration)
        if message.role != types.Role.ROLE_USER:
            raise errors.InvalidParamsError("A message must have the user's role.")
        metadata, key = MessageToDict(message.metadata), digest("a2a", message.message_id, length=32)
        text, files = _content(message)
        if not message.task_id:
            user = user_of(service, self._caller, metadata.get("user"))
            session = self._session(message.context_id or f"ctx_{digest(user, key)}")
            return await Turn.send(service, Message(text, session, user, key, files, may_answer=False))
        run = await self._run(message.task_id)
        if "user" in metadata and user_of(service, self._caller, metadata["user"]) != run.user:
            raise errors.TaskNotFoundError
        if message.context_id and self._session(message.context_id) != run.session:
            raise errors.InvalidParamsError("The task belongs to another context.")
        requests = await service.requests_of(run)
        question = next((request.id for request in requests if request.for_user), None)
        is_resent = await run_with_key(service, run.user or "", key)
        if not (question or is_resent or any(request.kind == hand_over.KIND for request in requests)):
            if service.status(run) in _STATES:
                raise errors.UnsupportedOperationError(
                    "The task has ended. Leave its id out, to begin another."
                )
            why = "A person on the staff must decide" if requests else "It is still at work"
            raise errors.UnsupportedOperationError(
                f"The task asks you nothing. {why}, so get it again later."
            )
        reply_to = question and check_name(metadata.get("reply_to", question), "reply_to")
        return await Turn.send(service, Message(text, run.session, run.user, key, files, reply_to))

    async def _moves(self, run: Run) -> bool:
        """Wait until it has. False if the server stops first, or the run is deleted."""
        with self._service.host.events(run.id, run.seq) as events:
            async for batch in events:
                if self._service.closing:
                    return False
                if batch.run and (batch.run.seq, self._service.status(batch.run)) != (run.seq, "waiting"):
                    return True
        return False

    async def _updates(self, turn: Turn, task: types.Task) -> AsyncGenerator[Any]:
        """Until the run rests. It leaves the task's status up to date."""
        ids: dict[str, Any] = {"task_id": task.id, "context_id": task.context_id}
        async for piece in turn.pieces(drafts=False):
            if piece.text:
                said = _message(task, piece.id, piece.text)
                status = types.TaskStatus(state=TaskState.TASK_STATE_WORKING, message=said)
                yield types.TaskStatusUpdateEvent(**ids, status=status)
        now = await self._task(task.id)
        for artifact in now.artifacts:
            yield types.TaskArtifactUpdateEvent(**ids, artifact=artifact, last_chunk=True)
        task.status.CopyFrom(now.status)
        yield types.TaskStatusUpdateEvent(**ids, status=now.status, metadata=now.metadata)

    async def _task(self, task_id: str) -> types.Task:
        service, run = self._service, await self._run(task_id)
        turn, status = Turn(service, run, 0), service.status(run)
        context_id = run.session.removeprefix(self._trunks).removeprefix(self._prefix)
        task = types.Task(id=run.id, context_id=context_id)
        lines = [line for line in await lines_of(service, run) if line.entry.seq <= run.seq]
        task.history.extend(_message(task, line.id, line.text, line.is_users) for line in lines)
        task.status.state = _STATES.get(status, TaskState.TASK_STATE_WORKING)
        task.status.timestamp.FromMicroseconds(int(run.updated_at * 1e6))
        requests = await service.requests_of(run) if status == "waiting" else []
        last = lines[-1] if lines and not lines[-1].is_users else None
        if question := next((request for request in requests if request.for_user), None):
            said, task.metadata["waits_for"] = _message(task, question.id, question.title), question.kind
            task.status.state = TaskState.TASK_STATE_INPUT_REQUIRED
        elif last and "by" in last.entry.data and any(r.kind == hand_over.KIND for r in requests):
            said, task.metadata["waits_for"] = _message(task, last.id, last.text), "question"
            task.status.state = TaskState.TASK_STATE_INPUT_REQUIRED
        elif remark := await turn.remark():
            said = _message(task, f"{run.id}.remark{run.seq}", remark)
        else:
            said = _message(task, last.id, last.text) if last and status != "running" else types.Message()
        if said.parts:
            task.status.message.CopyFrom(said)
        if status == "waiting" and "waits_for" not in task.metadata:
            task.metadata["waits_for"] = "staff" if requests else "time"
        if status == "done":
            await self._add_results(task, run, {name for line in lines for name in mentioned(line.text)})
        return task

    async def _add_results(self, task: types.Task, run: Run, uploads: set[str]) -> None:
        if (output := await requesters_output(self._service.store, run, readable(run.output))) is not None:
            part = {"text": output} if isinstance(output, str) else {"data": output}
            ParseDict({"artifactId": "output", "name": "output", "parts": [part]}, task.artifacts.add())
        for file in await users_files(self._service.store, run):
            is_sent = file.id not in uploads and file.size <= _LARGEST_FILE
            if is_sent and (found := await self._service.store.artifact(run.app, run.session, file.id)):
                raw = types.Part(raw=found[1], filename=file.name, media_type=file.media_type)
                task.artifacts.add(artifact_id=file.id, name=file.name, parts=[raw])


def _message(task: types.Task, name: str, text: str, is_users: bool = False) -> types.Message:
    role, parts = types.Role.ROLE_USER if is_users else types.Role.ROLE_AGENT, [types.Part(text=text)]
    return types.Message(message_id=name, task_id=task.id, context_id=task.context_id, role=role, parts=parts)


def _content(message: types.Message) -> tuple[str, list[tuple[str, bytes]]]:
    texts, files = [], []
    for part in message.parts:
        if part.HasField("url"):
            raise errors.ContentTypeNotSupportedError("Send a file's content. Addresses are not fetched.")
        if part.HasField("raw"):
            files.append((file_name(part.filename, part.media_type), part.raw))
        else:
            texts.append(as_text(data_of(part)) if part.HasField("data") else part.text)
    if not ((text := "\n".join(texts)).strip() or files):
        raise errors.InvalidParamsError("The message is empty.")
    return text, files
