"""Apps on scripted models, for the tests of evaluation."""

from callboard import SOP, Agent, tool
from callboard.testing import ScriptedModel, call
from tests.helpers import results_in


def shop(paid, *, limit=100, wording="Paid {result}.", instruction="Help."):
    """A desk with a task agent, a chat agent and a refund that needs approval above `limit`."""

    @tool(approval=lambda amount: amount > limit, reply=wording)
    def refund(amount: int) -> int:
        paid.append(amount)
        return amount

    def desk(prompt):
        said = prompt.messages[-1].text
        if results := results_in(prompt):
            return f"Result: {results[0]}"
        if said.startswith("refund"):
            return call("refund", amount=int(said.split()[1]))
        routes = {"order": call("orders", request="find"), "投诉": call("complaints", request="")}
        return routes.get(said) or (
            RuntimeError("the model broke") if said == "break" else f"You said {said}"
        )

    def orders(prompt):
        return (
            call("finish_task", result=f"{prompt.messages[-1].text} shipped")
            if prompt.messages[1:]
            else "Number?"
        )

    def complaints(prompt):
        is_over = prompt.messages[-1].text == "bye"
        return call("transfer_to_agent", agent_name="desk") if is_over else "很抱歉"

    return Agent(
        "desk",
        model=ScriptedModel(desk),
        instruction=instruction,
        tools=[refund],
        sub_agents=[
            Agent("orders", mode="task", model=ScriptedModel(orders)),
            Agent("complaints", model=ScriptedModel(complaints)),
        ],
    )


def ticket(sent, *, closes_after="72h"):
    def send_survey(user: str) -> dict:
        sent.append(user)
        return {"surveyed": True}

    def remind() -> None:
        sent.append("reminder")

    states = {
        "OPEN": {
            "every": {"24h": {"do": "remind"}},
            "events": {"resolved": {"fields": ["note"], "do": "survey", "to": "RESOLVED"}},
        },
        "RESOLVED": {"events": {"confirmed": {"to": "CLOSED"}}, "after": {closes_after: {"to": "CLOSED"}}},
        "CLOSED": {"final": True},
    }
    return SOP("ticket", initial="OPEN", states=states, actions={"survey": send_survey, "remind": remind})


def problems(report):
    return [attempt.problems for attempt in report.attempts]
