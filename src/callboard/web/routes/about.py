"""The server, the app and the caller."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter

from callboard.agents.agent import Agent
from callboard.base.errors import CallboardError
from callboard.base.signature import schema_of
from callboard.core.function import FromFunction
from callboard.core.node import Node
from callboard.outline.parts import walk_all
from callboard.policies.conversation.hand_over import HandOver
from callboard.sop import SOP
from callboard.web import shapes
from callboard.web.service import Anyone, Shared
from callboard.web.shapes import Json

router = APIRouter()


@router.get("/health", response_model=shapes.Health)
async def health(service: Shared) -> Json:
    """Whether the store can be read. It needs no token."""
    await service.store.run("")
    return Json({"status": "ok"})


@router.get("/me", response_model=shapes.Me)
async def me(service: Shared, caller: Anyone) -> Json:
    """The caller's name and rights, and what the app takes."""
    root = service.root
    app = shapes.App(
        name=service.app,
        kind=root.kind,
        description=root.description,
        input_schema=input_schema(root),
        has_cases=isinstance(root, SOP),
        hands_over=any(isinstance(node, HandOver) for node, _ in walk_all(root)),
    )
    who = {"name": caller.name, "roles": list(caller.roles), "can": caller.rights}
    server = {"tokens": bool(service.callers), "max_body_bytes": service.max_body_bytes}
    return Json({**who, **server, "app": app, "version": version("callboard")})


def input_schema(root: Node) -> dict[str, Any] | None:
    """Of a run's one input; `parameters` would wrap a plain value in an object, as a model needs."""
    if isinstance(root, Agent):
        return None if root.input_schema in (None, str) else schema_of(root.input_schema)
    try:
        schema = root.parameters
    except (CallboardError, NotImplementedError):
        return {}
    fields = schema.get("properties", {})
    takes_one = isinstance(root, FromFunction) and fields and len(schema.get("required", ())) <= 1
    if takes_one or list(fields) == ["request"]:
        schema = next(iter(fields.values())) | {key: schema[key] for key in ("$defs",) if key in schema}
    return None if schema.get("type") == "string" and "enum" not in schema else schema
