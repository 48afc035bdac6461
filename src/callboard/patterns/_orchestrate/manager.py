"""The manager's side of `orchestrate`: agreeing on a plan, having it carried out, and summing up."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from pydantic import ValidationError

from callboard.agents.agent import Agent
from callboard.base.values import as_text, clip, dumps, explain, jsonable
from callboard.core.context import Context
from callboard.core.node import Node
from callboard.core.requests import Assign
from callboard.core.step import Step
from callboard.patterns._critic import answering
from callboard.patterns._orchestrate.plan import Brief, Plan, faults, plan_type
from callboard.patterns._orchestrate.schedule import Board, Progress, Work, read
from callboard.patterns._orchestrate.team import Team, as_taken
from callboard.tools.tool import tool

_GLIMPSE = 200
_PAGE = 4000


class _Version(Node):
    """Puts a version of the plan in the trace."""

    kind = "plan"

    def __init__(self, number: int) -> None:
        self.name = f"plan:{number}"

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return args[0]

    def identity(self, input: Any) -> None:
        return None

    async def execute(self, step: Step, input: Any) -> Any:
        return input


class Management:
    def __init__(self, team: Team, ctx: Context, goal: str) -> None:
        self._team, self._ctx, self._goal = team, ctx, goal
        self._type = plan_type(team.workers)
        self._planner = answering(team.manager, plan_type(team.workers, team.max_tasks))
        self.board = Board()
        self._version = 0

    async def run(self) -> Any:
        team, ctx, news = self._team, self._ctx, list[str]()

        def give_up(progress: Progress) -> NoReturn:
            self.board.record(progress)
            self._give_up(f"{clip(' '.join(progress.news), 1000)} No replans are left, of {team.replans}.")

        for replanned in itertools.count():
            await self._agree(news)
            work = Work(self._version, team, give_up if replanned >= team.replans else None)
            self.board.record(progress := await ctx.call(work, self.board))
            if not (news := progress.news):
                break
        if team.writer is None and isinstance(team.manager, Agent):
            return await self._sum_up(team.manager)
        results = {task: await read(ctx._execution, result) for task, result in self.board.finished.items()}
        if team.writer is None:
            return results
        return await ctx.call(team.writer, as_taken(team.writer, Brief(self._goal, results=results)))

    async def _agree(self, news: list[str]) -> None:
        """Put a valid plan on the board, and an approved one if that is needed."""
        situation, why = self._situation(news), " ".join(news) or "The first plan."
        while True:
            plan = await self._draft(situation, why)
            if not self._team.approval or plan.model_dump() == self.board.plan.model_dump():
                return self.board.adopt(plan)
            plan, feedback = await self._submit(plan, why if self._version > 1 else "")
            if feedback is None:
                return self.board.adopt(plan)
            why = f"A person rejected the plan: {feedback}"
            situation += f"\n\nYou proposed:\n{_brief(plan)}\n{why}\nMake a new plan."

    async def _draft(self, situation: str, why: str) -> Plan:
        request, tries = situation, self._team.repairs + 1
        for _ in range(tries):
            said = await self._ctx.call(self._planner, request)
            tasks = jsonable(getattr(said, "tasks", said), "The plan")
            try:
                plan = Plan.model_validate({"tasks": tasks} if isinstance(tasks, list) else tasks)
            except ValidationError as error:
                shown, found = clip(as_text(tasks), 2000), f"That is not a plan: {explain(error)}."
            else:
                plan = self._typed(Plan(tasks=self.board.completed(plan.tasks)))
                shown, found = _brief(plan), self._faults(plan)
                await self._record(plan, why, found)
                if not found:
                    return plan
            why = f"The last plan had faults: {found}"
            request = f"{situation}\n\nYou proposed:\n{shown}\nIt has faults: {found}\nGive it again, mended."
        self._give_up(f"{self._team.manager.name} gave no valid plan in {tries} tries. {found}")

    async def _submit(self, plan: Plan, why: str) -> tuple[Plan, str | None]:
        """The plan as a person approved it, or else with their feedback."""
        title = f"Approve this plan for: {clip(self._goal, 200)}"
        note, found = why and f" (It has changed. {clip(why, 500)})", ""
        assign = self._team.approval if isinstance(self._team.approval, Assign) else self._team.assign
        while True:
            decision = await self._ctx.approve(title + note, plan, self._type, assign=assign)
            if not decision.approved:
                if decision.expired:
                    self._give_up("Nobody approved the plan before the deadline.")
                if not decision.reason:
                    self._give_up("A person rejected the plan, and gave no reason to make another.")
                return plan, decision.reason
            if decision.edited:
                plan = self._typed(decision.value)
                found = self._faults(plan)
                reason = f": {decision.reason}" if decision.reason else "."
                await self._record(plan, f"{decision.by or 'A person'} edited the plan{reason}", found)
            if not found:
                return plan, None
            note = f" (The edit has faults, so edit it again or reject it. {found})"

    def _typed(self, plan: Plan) -> Plan:
        return self._type.model_validate(plan.model_dump())

    def _faults(self, plan: Plan) -> str:
        team = self._team
        found = list(faults(plan, team.workers))
        if (size := sum(task.id not in self.board.finished for task in plan.tasks)) > team.max_tasks:
            found.append(f"The plan has {size} tasks to do, and the limit is {team.max_tasks}.")
        if not found and team.rules:
            found = _objections(team.rules(plan.model_copy(deep=True)))
        return " ".join(found)

    async def _record(self, plan: Plan, why: str, found: str) -> None:
        self._version += 1
        entry = {"version": self._version, "why": why, **({"faults": found} if found else {})}
        await self._ctx.call(_Version(self._version), entry | plan.model_dump(exclude_defaults=True))

    def _situation(self, news: list[str]) -> str:
        opening = f"Workers:\n{self._team.roster()}\n\nGoal: {self._goal}\n\n"
        if not news:
            return opening + "Plan the tasks that reach the goal."
        finished = self.board.finished.items()
        lines = [f"The plan so far:\n{_brief(self.board.plan)}\n\nFinished:"]
        lines += [f"- {name}: {clip(as_text(one.value), _GLIMPSE)}" for name, one in finished] or ["nothing"]
        lines += ["\nNews:", *news[:10], *([f"And {len(news) - 10} more."] if news[10:] else [])]
        closing = (
            "\n\nPlan the tasks that are still to do. They may need finished tasks, which are kept unless "
            "you change them. Give no tasks to go on with the plan as it is."
        )
        return opening + "\n".join(lines) + closing

    def _give_up(self, reason: str) -> NoReturn:
        self._ctx.stop(reason, self.board.summary())

    async def _sum_up(self, manager: Agent) -> Any:
        """The manager sees how each large result begins, and may look up more."""
        large = {name: one.artifact for name, one in self.board.finished.items() if one.artifact}

        @tool(repeatable=True)
        async def read_result(task: str, ctx: Context, page: int = 1) -> dict[str, Any]:
            """Read a page of a task's long result."""
            if task not in large:
                raise ValueError(f"only these have more to read: {', '.join(large)}")
            text = (await ctx.read_artifact(large[task])).decode()
            return {"pages": -(-len(text) // _PAGE), "text": text[(page - 1) * _PAGE : page * _PAGE]}

        results = [
            f"Result of {name}{' (read_result has the rest)' * (name in large)}:\n{as_text(one.value)}"
            for name, one in self.board.finished.items()
        ]
        tools = [*manager.tools, read_result] if large else manager.tools
        request = [*results, f"The work is done. From these results, write the answer to: {self._goal}"]
        writing = dataclasses.replace(manager, output_schema=None, tools=tools)
        return await self._ctx.call(writing, "\n\n".join(request))


def _objections(said: bool | str | Iterable[str] | None) -> list[str]:
    """As at a gate, True and None pass, and False does not."""
    if said is None or isinstance(said, bool):
        return ["The plan breaks a rule."] if said is False else []
    return [said] if isinstance(said, str) else list(said)


def _brief(plan: Plan) -> str:
    return dumps(plan.model_dump(exclude_defaults=True))
