name: tickets
description: Takes a support ticket from its first message to its close.
initial: NEW
message: description
case: {user_id: str = "", description: str = "", email: str | None}
states:
  NEW:
    next:
      - {when: 'matches(user_id, r"[\w.@-]+") and len(strip(description)) >= 20', to: CLASSIFYING}
      - {do: request_more_info, to: WAITING_USER_INPUT}
  WAITING_USER_INPUT:
    events:
      user_reply: {fields: [user_id, description, email], to: NEW}
    after: {7d: {to: CLOSED}}
  CLASSIFYING:
    judge:
      instruction: Classify the customer's support ticket.
      sees: [description]
      into: category
      choices:
        technical_fault: {description: "crash, error, bug, broken, 闪退, 报错", to: CLASSIFIED}
        billing: {description: "charge, invoice, bill, payment, refund, 扣款, 账单", to: CLASSIFIED}
        feature_question: {description: "how to, is it possible, 怎么, 支持吗", to: CLASSIFIED}
  CLASSIFIED:
    next:
      - {when: category == 'technical_fault', set: {queue: urgent}, do: assign_team, to: ASSIGNED}
      - {when: category == 'billing', set: {queue: routine}, do: assign_team, to: ASSIGNED}
      - {set: {queue: catch-all}, do: assign_team, to: ASSIGNED}
  ASSIGNED:
    events:
      responded: {fields: {staff_note: str | None}, set: {responded: true, note: null, notes_apart: true}}
      resolved: {fields: {note: str | None}, do: send_survey, to: RESOLVED}
    every:
      24h: {when: not responded, do: remind_lead, on_error: ignore}
    after:
      4h: {when: queue == 'urgent', do: report_overdue}
      48h: {when: queue == 'routine', do: report_overdue}
      72h: {when: queue == 'catch-all', do: report_overdue}
  RESOLVED:
    events:
      confirmed: {fields: {rating: [1, 2, 3, 4, 5, null]}, to: CLOSED}
      reopened: {fields: {why: str | None}, set: {responded: false, note: null}, to: CLASSIFIED}
    after: {72h: {to: CLOSED}}
  CLOSED: {final: true}
