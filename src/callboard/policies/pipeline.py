"""The layers round every call, outermost first. A call passes only through those that cover it."""

from callboard.core.node import Layer
from callboard.policies import afresh, approval, budgets, guardrails, polls, remedies, rules
from callboard.policies.conversation import calls, consent, hand_over, sign_in, talk
from callboard.policies.effects import changed_code, making, relatives, repeats, undo

LAYERS: list[Layer] = [
    rules.InRun(),
    afresh.UsedInput(),
    afresh.JudgedAgain(),
    relatives.StillDone(),
    hand_over.PassOn(),
    consent.Overtaking(),
    making.Reporting(),
    making.Proposal(),
    rules.BlockedReply(),
    changed_code.BeganWith(),
    remedies.TakeOver(),
    budgets.Metering(),
    guardrails.GuardrailsInForce(),
    remedies.Incidents(),
    guardrails.InputChecks(),
    guardrails.OutputChecks(),
    guardrails.ParallelChecks(),
    guardrails.AwaitVerdicts(),
    guardrails.ToolChecks(),
    changed_code.ChangedCode(),
    rules.AllowRule(),
    sign_in.SignIn(),
    relatives.LeftOpen(),
    repeats.EqualCalls(),
    making.BusinessKey(),
    relatives.Relatives(),
    consent.AwaitConsent(),
    approval.AwaitApproval(),
    budgets.TimeLimit(),
    budgets.Extras(),
    talk.UserExchange(),
    making.Acting(),
]


class Lent:
    """What the kernel's `Context` offers, and features do."""

    undo = undo.Undoing()  # its input is the path under which the effects lie
    say = talk.Say()
    poll = staticmethod(polls.poll)
    calls = staticmethod(calls.calls)
    customer = staticmethod(sign_in.customer_in)
