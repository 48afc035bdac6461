name: expense
description: Takes an expense claim through its approvals to its payment.
initial: NEW
calendar: {zone: Asia/Shanghai, country: CN, hours: ["09:00-12:00", "13:00-18:00"]}
case: {purpose: str, amount: float, manager: str, pay_on: date | None, receipt: str | None}
events:
  withdraw: {by: requester, undo: true, to: WITHDRAWN}
states:
  NEW:
    next:
      - {when: amount <= 0 or not strip(manager), set: {why: Give an amount and a manager.}, to: RETURNED}
      - {when: receipt, do: read_receipt, input: receipt, to: READ, on_error: MANAGER}
      - {to: MANAGER}
  READ:
    next:
      - {when: total != null and amount > total, set: {why: The receipt is for less.}, to: RETURNED}
      - {to: MANAGER}
  MANAGER:
    decide:
      title: "Pay {amount} for {purpose}?"
      assignee: "{manager}"
      deadline: 2 working days
      then: {assignee: director, deadline: 1 working day, then: remind}
      reason_into: why
      choices: {approve: {do: reserve, to: RESERVED}, reject: RETURNED}
  RESERVED:
    next: [{when: amount > 5000, to: BOARD}, {to: SCHEDULED}]
  BOARD:
    decide:
      title: "Pay {amount} for {purpose}? It is over 5000."
      assignee: [finance, legal, audit]
      need: 2
      deadline: 3 working days
      reason_into: why
      choices: {approve: SCHEDULED, reject: {undo: true, to: RETURNED}}
    events:
      cfo_override: {by: cfo, to: SCHEDULED}
  RETURNED:
    events:
      resubmit: {by: requester, fields: [purpose, amount, manager, receipt], set: {why: null}, to: NEW}
    after: {10 working days: DECLINED}
  SCHEDULED:
    next: [{when: pay_on == null, do: pay, to: PAID}]
    at: {pay_on: {do: pay, to: PAID}}
  PAID: {final: true}
  DECLINED: {final: true}
  WITHDRAWN: {final: true}
