from callboard import Agent
from callboard.testing import ScriptedModel, call
from tests.helpers import results_in

PAY, LARGE = call("pay", order="A1"), call("pay", order="A1", amount=500)


def desk(tools, *script, name="desk", **options):
    """An agent that follows the script, and then reports its last results."""
    report = [lambda prompt: " | ".join(results_in(prompt)) or "Nothing."] * 5
    return Agent(name, model=ScriptedModel([*script, *report]), tools=tools, **options)


def statuses(result):
    return [effect.status for effect in result.effects]


def all_text(prompt):
    return "\n".join([prompt.system, *(message.text for message in prompt.messages)])


def lose_the_reply():
    raise ConnectionError("The reply was lost.")
