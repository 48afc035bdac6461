"""The layers round every call, outermost first. A call passes only through those that cover it."""

from callboard.core.node import Layer
from callboard.policies import approval, budgets, guardrails, remedies, rules
from callboard.policies.effects import changed_code, making, relatives, repeats

LAYERS: list[Layer] = [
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
    repeats.EqualCalls(),
    making.BusinessKey(),
    relatives.Relatives(),
    approval.AwaitApproval(),
    budgets.TimeLimit(),
    guardrails.UserExchange(),
    making.Acting(),
]
