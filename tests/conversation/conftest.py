import pytest

from callboard import Agent, tool
from callboard.testing import ScriptedModel


class Shop:
    """A tool that needs the customer's yes, and a desk whose model follows a script."""

    def __init__(self, runner_for):
        self.runner_for, self.cancelled, self.fee = runner_for, [], 0

    def cancel(self, **options):
        def cancel(order_id: str, reason: str = "none") -> str:
            self.cancelled.append(order_id)
            return f"Cancelled {order_id}."

        def question(order_id):
            return f"Cancel order {order_id}{f' for a fee of {self.fee}' if self.fee else ''}?"

        return tool(cancel, **{"confirm": question, **options})

    def desk(self, script, *tools, **options):
        self.model = ScriptedModel(script)
        return self.runner_for(Agent("desk", tools=tools or [self.cancel()]), model=self.model, **options)

    @property
    def seen(self):
        return [(m.role, m.text) for m in self.model.prompts[-1].messages if m.text]


@pytest.fixture
def shop(runner_for):
    return Shop(runner_for)
