"""Which of the checks that run before storing apply to what."""

import os
from collections.abc import Iterable
from typing import Any

from callboard.base.values import dumps, jsonable
from callboard.journal.records import Request
from callboard.policies.guardrails import Guardrail, screen_unstored

OWN_CHECK = "*"


class Redaction(Guardrail):
    """Unlike an app's own check, it is known to suit any text, whoever wrote it."""

    kinds: tuple[str, ...] = ()


def kinds_redacted(guardrails: Iterable[Guardrail]) -> list[str]:
    return sorted(
        {kind for g in guardrails for kind in (g.kinds if isinstance(g, Redaction) else [OWN_CHECK])}
    )


async def screen_name(guardrails: Iterable[Guardrail], name: str) -> str:
    """A file keeps its suffix, which would pass for the end of an email address."""
    cleaned: str = (await screen_unstored([g for g in guardrails if isinstance(g, Redaction)], name))[0]
    suffix = os.path.splitext(name)[1]
    return cleaned + suffix if suffix[1:].isalpha() and not cleaned.endswith(suffix) else cleaned


async def screen_answer(guardrails: Iterable[Guardrail], request: Request, value: Any) -> Any:
    """An answer as it may be stored. What staff approve, or choose from those offered, must stay as it is."""
    if not request.for_user:
        if request.kind not in ("question", "hand_over"):
            return value
        guardrails = [g for g in guardrails if isinstance(g, Redaction)]
    plain = jsonable(value, "The answer")
    screened, rewriters = await screen_unstored(guardrails, plain)
    is_offered = rewriters and not request.for_user and dumps(plain) in dumps(request.schema)
    return screened if rewriters and not is_offered else value
