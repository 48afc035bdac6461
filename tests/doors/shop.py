"""The app behind the doors, and a server that can be killed."""

import json
import re
import socket

from callboard import Agent, Context, tool
from callboard.people import Assign, hand_over
from callboard.testing import ScriptedModel, call
from callboard.toolbox import remote_agent
from tests.helpers import append, python, results_in
from tests.web.served import TOKENS

QUESTION = "Refund order A1?"
SECRETS = {token.name: token.secret for token in TOKENS}


def shop(pay, **guards):
    @tool(**{"confirm": "Refund order {order}?", "approval": lambda order: order == "B2"} | guards)
    def refund(order: str) -> str:
        pay(order)
        return f"已退款 {order}"

    def note(ctx: Context, word: str) -> str:
        ctx.state["words"] = [*ctx.state.get("words", []), word]
        return f"{ctx.user}: {' '.join(ctx.state['words'])}"

    def front(prompt):
        said = prompt.messages[-1].text
        if results_in(prompt):
            return f"Result: {said}"
        match said.split():
            case ["refund", order, *_]:
                return call("refund", order=order)
            case ["note", word]:
                return call("note", word=word)
            case ["order"]:
                return call("orders", request="find")
            case ["person"]:
                return call("hand_over")
            case ["fail"]:
                return RuntimeError("INTERNAL")
        return f"Heard: {' / '.join(m.text for m in prompt.messages if m.role == 'user')}"

    def orders(prompt):
        answers = [message.text for message in prompt.messages[1:] if message.role == "user"]
        return call("finish_task", result=" ".join(answers)) if len(answers) == 2 else "Number?"

    return Agent(
        "shop",
        description="Refunds orders.",
        model=ScriptedModel(front),
        tools=[refund, note, hand_over(Assign("finance"), say="One moment.")],
        sub_agents=[Agent("orders", mode="task", model=ScriptedModel(orders))],
    )


def front(url, token=SECRETS["ann"]):
    def script(prompt):
        return " ".join(results_in(prompt)) or call("shop", request=prompt.messages[-1].text)

    return Agent(
        "front", model=ScriptedModel(script), sub_agents=[remote_agent(url, token=token, name="shop")]
    )


def ledger_shop():
    return shop(lambda order: append("paid", order))


class Process:
    """`callboard web`, which comes back on the same port."""

    def __init__(self, folder, source="from tests.doors.shop import *\nroot_agent = ledger_shop()"):
        self.folder, self._process = folder, None
        folder.mkdir(exist_ok=True)
        (folder / "app.py").write_text(source, encoding="utf-8")
        tokens = [{"name": one.name, "secret": one.secret, "roles": one.roles} for one in TOKENS]
        (folder / "tokens.json").write_text(json.dumps(tokens), encoding="utf-8")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        words = ("-m", "callboard", "web", "app.py", "--tokens", "tokens.json", "--port", self.port)
        self._process = python(*words, cwd=self.folder, stderr=None)
        return self

    def wait(self):
        assert re.search("Serving", self._process.stdout.readline())

    def kill(self):
        if self._process is not None:
            with self._process as process:
                process.kill()


async def approve(api, value=True):
    [request] = [one for one in (await api.as_("root").get("inbox"))["items"] if not one["for_user"]]
    await api.as_("root").post(f"requests/{request['id']}/answer", value=value)
    await api.as_("root").to_rest(request["run_id"])
