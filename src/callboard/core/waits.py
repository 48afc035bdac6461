"""Nodes that wait: for a person, and for a time."""

import asyncio
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from callboard.core.node import Node
from callboard.core.signals import Parked
from callboard.core.step import Step
from callboard.core.values import adapter, decode, explain


@dataclass
class Ask(Node):
    """Its input is the request's payload."""

    title: str
    output_type: Any = str
    for_user: bool = False
    screens: bool = True  # guardrails see an exchange with the user, unless the caller attends to that
    name = "ask"
    kind = "ask"

    def identity(self, input: Any) -> Any:
        return [input]  # the title is a prompt, and may be reworded

    async def execute(self, step: Step, input: Any) -> Any:
        guardrails = step.inherited.guardrails if self.for_user and self.screens else ()
        if not guardrails:
            return await self._ask(step, self.title, input)
        from callboard.core.screening import (
            screen_or_stop,
            screen_sent,
        )  # they need a Context, which needs us

        title = await screen_or_stop(guardrails, "output", step, self.title)
        return await screen_sent(guardrails, step, await self._ask(step, title, input))

    async def _ask(self, step: Step, question: str, input: Any) -> Any:
        kind = "approval" if self.output_type is bool else "question"
        schema, title, refused = (
            adapter(str if self.for_user else self.output_type).json_schema(),
            question,
            0,
        )
        while True:
            key = [step.fingerprint, step.count("retry"), refused]
            answer = step.ask(kind, title, schema, input, key=key, for_user=self.for_user)
            try:
                return decode(answer.value, self.output_type)
            except ValidationError as error:
                # A validator can refuse what the schema allowed; asking again keeps the run from wedging.
                title, refused = f"{question} (The last answer was refused: {explain(error)})", refused + 1


@dataclass
class Sleep(Node):
    """Its input is a number of seconds. The run parks only if more than `stay_up` of them are left."""

    stay_up: float = 0.0
    name = "sleep"
    kind = "sleep"

    def identity(self, input: Any) -> None:
        return None  # a timer that is already running keeps its time

    async def execute(self, step: Step, input: float) -> None:
        now = step.execution.now()
        until = step.started.data["until"] if step.started else now + input
        if step.started is None:
            step.start(until=until)
        if until - now > self.stay_up:
            raise Parked(wake_at=until)
        if now < until:
            await asyncio.sleep(until - now)
