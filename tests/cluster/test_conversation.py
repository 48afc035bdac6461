from callboard import Agent, tool
from callboard.guardrails import signed_in
from callboard.people import Assign, hand_over
from callboard.testing import ScriptedModel, call
from tests.cluster import serving

cluster = serving.cluster


async def test_sign_in_consent_and_a_hand_over_on_workers(cluster):
    cancelled = []
    find = tool(lambda email: "C1", name="find", signs_in=True)
    cancel = tool(
        lambda order: cancelled.append(order), name="cancel", allow=signed_in, confirm="Cancel {order}?"
    )
    wanted = [call("find", email="a@b.cn"), call("cancel", order="A1"), call("cancel", order="A2")]
    model = ScriptedModel([wanted, call("hand_over"), "Anything else?"])
    runner = cluster(Agent("desk", model=model, tools=[find, cancel, hand_over(Assign("support"))]))
    assert (await runner.run("I am a@b.cn", session="s")).output == "Cancel A1?"
    assert (await runner.run("yes", session="s")).output == "Cancel A2?"
    [request] = (await runner.run("No, get me a person", session="s")).requests
    assert (request.kind, cancelled) == ("hand_over", ["A1"])
    assert (await runner.say("s", "Hello", by="support")).said == ["Hello"]
    assert (await runner.hand_back("s", by="support")).output == "Anything else?"
