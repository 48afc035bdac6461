// A request in brief, wherever it is mentioned.

import { href } from "../routes.js";
import { h } from "../ui/dom.js";
import { now, oneLine, time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { isObject } from "../ui/json.js";
import { t } from "../ui/language.js";
import { badge } from "../ui/widgets.js";

export function kindBadge({ kind, for_user: forUser }) {
  if (forUser) return badge(t("Waiting for the user"));
  const [label, tone] = {
    approval: [t("Approval"), "warn"],
    question: [t("Question"), "info"],
    correction: [t("Correction"), "accent"],
    tie_break: [t("Tie-break"), "info"],
    hand_over: [t("Hand-over"), "accent"],
    unknown_outcome: [t("Unknown outcome"), "bad"],
    diverged: [t("Code changed"), "bad"],
  }[kind] ?? [kind];
  return badge(label, tone);
}

/** It is late from its first deadline on, although a reminder or an escalation sets another. */
export function terms({ assignee, deadline, late_at: lateAt }) {
  const first = lateAt ?? deadline;
  return [
    assignee && h("span", { title: t("Assignee") }, icon("arrow"), assignee),
    first && first < now()
      ? h("span.deadline.late", icon("clock"), t("Was due"), time(first))
      : deadline && h("span.deadline", icon("clock"), t("Due"), time(deadline)),
  ];
}

export const amountOf = ({ amount }) =>
  Object.entries(amount ?? {}).map(([name, value]) =>
    h("strong.amount", { title: name }, value.toLocaleString("en", { maximumFractionDigits: 20 })),
  );

/** The payload of a request about a call. Any other may have keys of the same names. */
export const isCall = (payload) =>
  typeof payload?.tool === "string" && isObject(payload) && "arguments" in payload;

export const earlierCallOf = (payload, key) =>
  isCall(payload) && payload[key]?.run_id ? payload[key] : null;

/** Each of several approvers is asked beside the step that they decide on. */
export const stepOf = ({ path }) => path.replace(/~[^/]*$/, "");

export const marksOf = ({ payload, forked_from: origin, votes }) => [
  earlierCallOf(payload, "repeat") && badge(t("Repeat"), "bad"),
  origin && badge([icon("fork"), t("In a fork")], "bad"),
  votes && badge(t("{cast} of {of} have voted", { cast: votes.cast.length, of: votes.of })),
];

/** In the reader's language, where the words are Callboard's own. Some tell a terminal's user what to type. */
export function titleOf({ kind, title, payload }) {
  if (kind === "unknown_outcome" && "result" in payload)
    return t("{tool} succeeded, but its result could not be stored.", payload);
  if (kind === "unknown_outcome" && payload.error)
    return t("{tool} failed, and may or may not have taken effect.", payload);
  if (kind === "unknown_outcome")
    return t("{tool} was interrupted, and may or may not have taken effect.", payload);
  if (kind === "hand_over") return payload?.summary || t("A customer needs a person.");
  if (kind === "diverged") return title.split(" Put the old code back")[0];
  if (kind !== "approval") return title;
  if (earlierCallOf(payload, "repeat")) return t("This is a repeat. Call {tool} again?", payload);
  if (title.startsWith("Approve this plan for: "))
    return t("Approve this plan for: {goal}", { goal: title.slice("Approve this plan for: ".length) });
  // Who edited or rejected it before has a notice of its own.
  const call = isCall(payload) ? title.indexOf(`Approve ${payload.tool}(`) : -1;
  if (call < 0) return title;
  const remarks = [
    title.includes("This has changed since it was approved.") && t("This has changed since it was approved."),
    title.includes("Validation changed the edit.") && t("Validation changed the edit."),
    t("Approve {call}?", { call: `${payload.tool}(${oneLine(payload.arguments, 200)})` }),
    /\(The last answer was refused: .*$/s.exec(title)?.[0],
  ];
  return remarks.filter(Boolean).join(" ");
}

export const requestLink = (request) =>
  h(
    "a.pending",
    { href: href("inbox", { request: request.id }) },
    kindBadge(request),
    h("span.grow.clip", oneLine(titleOf(request))),
    request.assignee && h("span.muted", request.assignee),
    h("span.go", t("Review"), icon("next")),
  );
