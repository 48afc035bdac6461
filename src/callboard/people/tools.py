"""Tools with which an agent opens a request of its own accord."""

from typing import Any

from callboard.core.context import Context
from callboard.core.orchestration import node
from callboard.tools.tool import Tool


class _Permission(Tool):
    def approval_title(self, arguments: Any) -> str:
        return f"Approve this? {arguments['action']}"


def _approved(action: str) -> str:
    """Ask a person to approve an action before you take it.

    Args:
        action: What you intend to do, with all that the person needs to decide.
    """
    return f"A person approved this: {action}"


# A gated tool rather than a question, so that later calls of the same turn wait for the decision.
request_human_approval: Tool = _Permission(
    _approved, name="request_human_approval", approval=True, repeatable=True
)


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
