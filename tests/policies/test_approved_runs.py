"""What was approved is what runs, and a rule never fails open."""

import dataclasses
import itertools
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr, computed_field, model_validator

from callboard import Agent, CallboardError, Context, Tool, node, tool
from callboard.guardrails import Block, Guardrail, Rule
from callboard.people import Assign
from callboard.testing import FakeClock, ScriptedModel, call
from tests.helpers import calls_then_reports


def fresh():
    return uuid.uuid4().hex


def desk(runner_for, one, options=None, **arguments):
    model = ScriptedModel(calls_then_reports(call(one.name, **arguments)))
    return runner_for(Agent("desk", tools=[one]), model=model, **options or {})


@pytest.mark.parametrize("caller", ["model", "code", "root"])
async def test_a_value_that_a_validator_looks_up_anew_is_put_to_the_approver_again(runner_for, caller):
    prices, paid = {"A1": 1899}, []

    class Order(BaseModel):
        id: str
        amount: int = 0

        @model_validator(mode="after")
        def look_up(self):
            self.amount = prices[self.id]
            return self

    @tool(approval=lambda order: Assign("cfo") if order.amount > 5000 else True)
    def refund(order: Order) -> None:
        paid.append(order.amount)

    @node
    async def flow(ctx: Context) -> None:
        await ctx.call(refund, {"id": "A1"})

    runner = {"model": desk(runner_for, refund, order={"id": "A1"}), "code": runner_for(flow)}.get(caller)
    runner = runner or runner_for(refund)
    [first] = (await runner.run({"id": "A1"})).requests
    prices["A1"] = 18990
    [second] = (await runner.answer(first.id, True)).requests
    assert (second.kind, second.assignee, paid) == ("approval", "cfo", [])
    assert (
        second.payload["arguments"] == {"order": {"id": "A1", "amount": 18990}} and "changed" in second.title
    )
    assert (await runner.answer(second.id, True)).status == "done" and paid == [18990]


class Line(BaseModel):
    sku: str
    ref: str = Field(default_factory=fresh, alias="lineRef")
    label: str = ""

    @model_validator(mode="after")
    def name_it(self):
        self.label = f"{self.sku}/{self.ref}"
        return self


@dataclasses.dataclass
class Memo:
    text: str
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


async def test_every_default_is_shown_and_generated_ones_are_kept(runner_for):
    used = []

    @tool(approval=True)
    def wire(lines: list[Line], memo: Memo, ref: str = Field(default_factory=fresh), currency: str = "CNY"):
        used.append((lines[0].model_dump(by_alias=True), memo.id, ref, currency))

    runner = desk(runner_for, wire, lines=[{"sku": "K"}], memo={"text": "x"})
    [request] = (await runner.run("Pay")).requests
    assert (await runner.answer(request.id, True)).status == "done"
    shown = request.payload["arguments"]
    assert used == [(shown["lines"][0], uuid.UUID(shown["memo"]["id"]), shown["ref"], shown["currency"])]


async def test_a_generated_default_in_a_call_by_code_is_kept_and_is_no_change_of_code(runner_for):
    used = []

    @tool(approval=True)
    def wire(payee: str, ref: str = Field(default_factory=fresh)) -> None:
        used.append(ref)

    @node
    async def flow(ctx: Context) -> None:
        await ctx.call(wire, "P1")
        await ctx.ask("Done?", bool)

    runner = runner_for(flow)
    [request] = (await runner.run()).requests
    [last] = (await runner.answer(request.id, True)).requests
    assert (await runner.answer(last.id, True)).status == "done"
    assert used == [request.payload["arguments"]["ref"]]


async def test_a_retry_runs_with_what_was_approved(runner_for):
    numbers, used = itertools.count(), []

    @tool(approval=True)
    def wire(payee: str, ref: int = Field(default_factory=lambda: next(numbers))) -> None:
        used.append(ref)
        if len(used) == 1:
            raise ConnectionError

    runner = runner_for(wire)
    [request] = (await runner.run("P1")).requests
    failed = await runner.answer(request.id, True)
    assert (await runner.resume(failed.run_id, retry=True)).status == "done"
    assert used == [request.payload["arguments"]["ref"]] * 2


async def test_a_plain_default_that_a_deploy_changes_is_put_to_the_approver_again(runner_for):
    def version(default):
        @tool(approval=True)
        def wire(payee: str, currency: str = default) -> str:
            return currency

        return desk(runner_for, wire, payee="P1")

    [first] = (await version("CNY").run("Pay")).requests
    [second] = (await version("USD").answer(first.id, True)).requests
    assert [r.payload["arguments"]["currency"] for r in (first, second)] == ["CNY", "USD"]


async def test_a_reminder_shows_what_the_request_showed(runner_for):
    @tool(approval=Assign("finance", deadline="1h", then="remind"))
    def wire(ref: str = Field(default_factory=fresh)) -> str:
        return ref

    runner = desk(runner_for, wire, {"clock": (clock := FakeClock())})
    [request] = (await runner.run("Pay")).requests
    clock.advance(hours=2)
    [[reminded]] = [result.requests for result in await runner.run_due()]
    assert (reminded.payload, reminded.title) == (request.payload, request.title)
    assert (await runner.answer(request.id, True)).output == request.payload["arguments"]["ref"]


class Details(BaseModel):
    note: str
    part: int | None = Field(None, alias="partialAmount")


async def test_an_edit_changes_only_what_it_names(runner_for):
    used = []

    @tool(approval=True)
    def refund(
        details: Details,
        cents: Annotated[int, AfterValidator(lambda yuan: yuan * 100)],
        tags: dict[str, int],
        express: bool = False,
        memo: str = None,  # noqa: RUF013
        ref: str = Field(default_factory=fresh),
    ) -> None:
        used.append((details.note, details.part, cents, tags, express, ref))

    given = {"details": {"note": "a", "partialAmount": 20}, "cents": 3, "tags": {"x": 1}, "express": True}
    runner = desk(runner_for, refund, **given)
    [request] = (await runner.run("Refund")).requests
    with pytest.raises(CallboardError, match="nothing"):
        await runner.answer(request.id, {"edit": {"nothing": 1}})
    await runner.answer(request.id, {"edit": {"details": {"note": "b"}, "tags": {"y": 2}}})
    assert used == [("b", 20, 300, {"y": 2}, True, request.payload["arguments"]["ref"])]


async def test_an_edit_that_validation_changes_is_shown_before_it_runs(runner_for):
    @tool(approval=True)
    def pay(cents: Annotated[int, AfterValidator(lambda yuan: yuan * 100)], rate: Decimal) -> int:
        return cents

    runner = desk(runner_for, pay, cents=5, rate=1)
    [request] = (await runner.run("Pay")).requests
    [again] = (await runner.answer(request.id, {"edit": {"cents": 400, "rate": 2}}, by="li")).requests
    assert again.payload["arguments"] == {"cents": 40000, "rate": "2"}
    assert (await runner.answer(again.id, {"edit": {"rate": 3}})).output.endswith("40000")


async def test_the_next_approver_sees_the_edit_and_who_made_it(runner_for):
    @tool(approval=lambda amount: Assign("cfo" if amount > 1000 else "finance"))
    def pay(to: str, amount: int) -> int:
        return amount

    runner = desk(runner_for, pay, to="P1", amount=200)
    [first] = (await runner.run("Pay")).requests
    [second] = (await runner.answer(first.id, {"edit": {"amount": 9000}}, by="李敏", reason="More")).requests
    [edit] = second.payload["edits"]
    assert second.title == 'Edited by 李敏. Approve pay(to="P1", amount=9000)?'
    assert (edit["by"], edit["reason"], edit["changes"]) == ("李敏", "More", {"amount": 9000})


async def test_an_edit_of_a_proposal_changes_only_what_it_names(runner_for):
    @node
    async def flow(ctx: Context) -> int | None:
        return (await ctx.approve("OK?", Details(note="a", partialAmount=20))).value.part

    runner = runner_for(flow)
    [request] = (await runner.run()).requests
    assert (await runner.answer(request.id, {"edit": {"note": "b"}})).output == 20


class Payment(BaseModel):
    amounts: list[float]


@pytest.mark.parametrize("text", ["NaN", "nan", "-inf", "Infinity", "-1e999"])
async def test_a_number_that_is_not_finite_reaches_no_rule(runner_for, text):
    @tool(approval=lambda payment: payment.amounts[0] > 100)
    def pay(payment: Payment) -> str:
        return "paid"

    result = await desk(runner_for, pay, payment={"amounts": [text]}).run("Pay")
    assert "not a finite number" in result.output and result.effects == []


async def test_nor_does_one_from_code(runner_for):
    pay = tool(lambda amount: "paid", name="pay", approval=lambda amount: amount > 100)

    @node
    async def flow(ctx: Context) -> str:
        return await ctx.call(pay, float("nan"))

    assert "not a finite number" in (await runner_for(flow).run()).reason


@pytest.mark.parametrize(
    ("verdict", "told"),
    [
        (Block("Only pending orders."), "Only pending orders."),
        ("Only pending orders.", "return Block(reason). To allow, return True"),
        ((False, "Too late"), "gave a tuple"),
        (["Too late"], "gave a list"),
        (ValueError("Too late"), "gave a ValueError"),
        (Assign("finance"), "could mean yes or no"),
        (None, "not permitted"),
    ],
)
async def test_only_a_plain_yes_lets_a_call_through(runner_for, verdict, told):
    cancel = tool(lambda: "ran", name="cancel", allow=lambda: verdict)
    output = (await desk(runner_for, cancel).run("Cancel")).output
    assert output.startswith("Error") and told in output


async def test_rules_are_tried_in_order_and_the_first_refusal_gives_its_reason(runner_for):
    rules = [lambda: True, Rule(lambda order: order == "A1", "That is another's."), lambda: 1 / 0]
    cancel = tool(lambda order: "ran", name="cancel", allow=rules)
    assert (await desk(runner_for, cancel, order="B2").run("Cancel")).output.endswith("That is another's.")
    assert "ZeroDivisionError" in (await desk(runner_for, cancel, order="A1").run("Cancel")).output


def test_a_rule_with_a_misspelt_argument_is_refused():
    with pytest.raises(CallboardError, match="Did you mean currency"):
        tool(lambda currency: None, name="pay", approval=lambda currncy: currncy == "USD")


async def test_a_request_carries_what_the_customer_has_said_since(runner_for):
    refund = tool(lambda order: "paid", name="refund", approval=True)
    model = ScriptedModel([call("refund", order="A1"), "Noted.", "Hello.", "Noted."])
    runner = runner_for(Agent("desk", tools=[refund]), model=model)
    first = await runner.run("Refund A1", session="s")
    await runner.run("等等，不要退款", session="s")
    await runner.run("Someone else", session="other")
    await runner.run("I will keep it.", session="s")
    [request] = await runner.inbox()
    assert (first.requests[0].said_since, request.said_since) == ([], ["等等，不要退款", "I will keep it."])
    assert (await runner.get(first.run_id)).requests == [request]


@pytest.mark.parametrize(
    "titles",
    [
        ("Pay 1899?", "Pay 18990?"),
        ("Pay Acme", "Pay Other"),
        ("Pay Acme Two", "Pay Acme"),
        ("付给甲", "付给乙"),
    ],
)
async def test_code_asks_again_if_its_question_has_changed_by_the_time_of_the_yes(runner_for, titles):
    title = titles[0]

    @node
    async def buy(ctx: Context):
        return (await ctx.approve(title)).approved

    runner = runner_for(buy)
    [first] = (await runner.run()).requests
    title = titles[1]
    [second] = (await runner.answer(first.id, True)).requests
    assert second.title == f"This has changed since it was approved. {title}"
    assert (await runner.answer(second.id, True)).output is True


async def test_a_node_keeps_to_the_price_that_was_approved(runner_for):
    price, paid = 10, []

    class Order(BaseModel):
        price: int = 0

        @model_validator(mode="after")
        def look_up(self):
            self.price = price
            return self

    @node(approval=True)
    async def buy(ctx: Context, order: Order) -> None:
        await ctx.ask("In stock?", bool)
        await ctx.call(lambda amount: paid.append(amount), order.price)

    @node
    async def flow(ctx: Context) -> None:
        await ctx.call(buy, order={})
        await ctx.ask("Ship it?", bool)

    runner, titles = runner_for(flow), []
    result = await runner.run()
    for later in (20, 20, 30, 40):
        price = later
        titles.append(result.requests[0].title)
        result = await runner.answer(result.requests[0].id, True)
    assert titles[1:] == [
        'This has changed since it was approved. Approve buy(order={"price":20})?',
        "In stock?",
        "Ship it?",
    ]
    assert (result.status, paid) == ("done", [20])


@pytest.mark.parametrize("assignee", ["li", ["li", "wang"]])
async def test_a_reminder_does_not_get_a_yes_for_other_words(runner_for, assignee):
    payee, clock = "Acme", FakeClock()

    @node
    async def buy(ctx: Context):
        assign = Assign(assignee, deadline="1h", then="remind")
        return await ctx.ask(f"Pay {payee}?", bool, assign=assign) and payee

    runner = runner_for(buy, clock=clock)
    await runner.run()
    payee = "Other"
    clock.advance(hours=1)
    [reminded] = await runner.run_due()
    payee, request = "Acme", reminded.requests[0]
    assert (request.title, (await runner.answer(request.id, True)).output) == ("Pay Acme?", "Acme")


async def test_a_number_that_a_validator_would_replace_is_refused_as_an_edit(runner_for):
    class Offer(BaseModel):
        count: int
        total: int = 0

        @model_validator(mode="after")
        def work_out(self):
            self.total = self.count * 1000
            return self

    @node
    async def buy(ctx: Context):
        return (await ctx.approve("Pay?", Offer(count=5))).value.total

    runner = runner_for(buy)
    [first] = (await runner.run()).requests
    [second] = (await runner.answer(first.id, {"edit": {"total": 1200}})).requests
    assert "would make 5000 of 1200" in second.title
    assert (await runner.answer(second.id, {"edit": {"count": 2}})).output == 2000


async def test_a_schemas_default_is_what_the_rule_sees_and_the_function_gets(runner_for):
    schema = {"properties": {"to": {"type": "string"}, "amount": {"type": "number", "default": 10}}}
    pay = Tool.from_schema(
        "pay", schema, lambda to, amount=5000: amount, approval=lambda amount: amount == 10
    )
    runner = desk(runner_for, pay, to="x")
    [request] = (await runner.run("go")).requests
    assert request.payload["arguments"] == {"to": "x", "amount": 10}
    assert (await runner.answer(request.id, True)).effects[0].result == 10


async def test_an_edit_inside_a_union_keeps_the_other_fields(runner_for):
    class Card(BaseModel):
        kind: Literal["card"]
        amount: int
        currency: str = "USD"

    class Bank(Card):
        kind: Literal["bank"]

    @tool(approval=True)
    def pay(how: Annotated[Card | Bank, Field(discriminator="kind")]) -> str:
        return f"{how.amount} {how.currency}"

    runner = desk(runner_for, pay, how={"kind": "card", "amount": 5000, "currency": "JPY"})
    [request] = (await runner.run("go")).requests
    assert (await runner.answer(request.id, {"edit": {"how": {"amount": 3000}}})).output.endswith("3000 JPY")


async def test_an_edit_does_not_approve_a_parameter_that_was_added_meanwhile(runner_for):
    def old(amount: int): ...

    def new(amount: int, fee: int = 9900): ...

    [request] = (await runner_for(tool(old, name="pay", approval=True)).run(1)).requests
    runner = runner_for(tool(new, name="pay", approval=True))
    [again] = (await runner.answer(request.id, {"edit": {"amount": 2}})).requests
    assert again.payload["arguments"] == {"amount": 2, "fee": 9900}


async def test_a_computed_field_is_shown_and_held_to(runner_for):
    price = [1899]

    class Order(BaseModel):
        sku: str

        @computed_field
        def total(self) -> int:
            return price[0]

    @tool(approval=True)
    def pay(order: Order) -> int:
        return order.total

    runner = desk(runner_for, pay, order={"sku": "a"})
    [first] = (await runner.run("go")).requests
    price[0] = 18990
    [second] = (await runner.answer(first.id, True)).requests
    assert first.title.endswith("total=1899.") and second.title.endswith("total=18990.")


@pytest.mark.parametrize("asks", [{"approval": True}, {"confirm": "Pay?"}])
async def test_a_rule_is_asked_about_the_generated_value_that_would_run(runner_for, asks):
    balance, paid = [900], []

    @tool(allow=lambda amount: amount <= balance[0], **asks)
    def pay(amount: int = Field(default_factory=lambda: balance[0])):
        paid.append(amount)

    runner = desk(runner_for, pay)
    [request] = (await runner.run("go", session="s")).requests
    balance[0] = 10
    result = await (runner.run("yes", session="s") if request.for_user else runner.answer(request.id, True))
    assert (result.status, paid) == ("done", [])


async def test_a_guardrail_sees_defaults(runner_for):
    paid = []
    pay = tool(lambda amount=5000: paid.append(amount), name="pay")
    cap = Guardrail(lambda call: call["arguments"].get("amount", 0) <= 1000, on="tool")
    model = ScriptedModel(calls_then_reports(call("pay")))
    await runner_for(Agent("desk", tools=[pay], guardrails=[cap]), model=model).run("go")
    assert paid == []


@pytest.mark.parametrize("rule", [{"allow": lambda: {"error": "No"}}, {"approval": lambda: [Assign("cfo")]}])
async def test_a_verdict_of_the_wrong_shape_refuses(runner_for, rule):
    result = await desk(runner_for, tool(lambda: "Paid.", name="pay", **rule)).run("go")
    assert result.status == "done" and "was not made" in result.output


async def test_a_key_in_a_validators_error_reaches_no_request(runner_for):
    def look(amount):
        if amount == 2:
            raise ValueError("404 for https://api.example.com/v1?key=SEKRETKEY123456")
        return amount

    @tool(approval=True)
    def pay(amount: Annotated[int, AfterValidator(look)]): ...

    result = await desk(runner_for, pay, amount=2).run("go")
    assert "key=***" in result.output and "SEKRET" not in result.output


async def test_different_secrets_are_different_business_keys(runner_for):
    @tool(once="code")
    def redeem(code: SecretStr) -> str:
        return "Redeemed."

    outputs = [(await desk(runner_for, redeem, code=code).run("go")).output for code in ("A", "B", "A")]
    assert [output == "Redeemed." for output in outputs] == [True, True, False]


async def test_no_key_can_be_spelt_as_another_users(runner_for):
    runner = runner_for(tool(lambda text: text, name="echo"))
    await runner.run("a", key='{"user":"ann","key":"k"}')
    assert (await runner.run("b", user="ann", key="k")).output == "b"
