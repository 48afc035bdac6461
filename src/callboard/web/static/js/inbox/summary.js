// A request in brief, wherever it is mentioned.

import { href } from "../routes.js";
import { h } from "../ui/dom.js";
import { now, oneLine, time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { badge } from "../ui/widgets.js";

export const requestHref = (request) => href("inbox", { request: request.id, run: request.run_id });

export function kindBadge({ kind, for_user: forUser }) {
  if (forUser) return badge(t("Waiting for the user"));
  const [label, tone] = {
    approval: [t("Approval"), "warn"],
    question: [t("Question"), "info"],
    correction: [t("Correction"), "accent"],
    tie_break: [t("Tie-break"), "info"],
    unknown_outcome: [t("Unknown outcome"), "bad"],
    diverged: [t("Code changed"), "bad"],
  }[kind] ?? [kind];
  return badge(label, tone);
}

export const terms = ({ assignee, deadline }) => [
  assignee && h("span", { title: t("Assignee") }, icon("person"), assignee),
  deadline &&
    h(
      "span.deadline",
      { class: deadline < now() && "late" },
      icon("clock"),
      deadline < now() ? t("Was due") : t("Due"),
      time(deadline),
    ),
];

/** The titles of recovery requests tell a terminal's user what to type. Here there are buttons. */
export function titleOf({ kind, title, payload }) {
  if (kind === "unknown_outcome" && "result" in payload)
    return t("{tool} succeeded, but its result could not be stored.", payload);
  if (kind === "unknown_outcome" && payload.error)
    return t("{tool} failed, and may or may not have taken effect.", payload);
  if (kind === "approval" && payload?.repeat) return t("This is a repeat. Call {tool} again?", payload);
  if (kind === "unknown_outcome")
    return t("{tool} was interrupted, and may or may not have taken effect.", payload);
  // Who edited it has a notice of its own.
  if (kind === "approval" && payload?.edits) title = title.replace(/^Edited by .*?\. (?=Approve )/, "");
  if (kind === "approval" && title.startsWith(`Approve ${payload?.tool}(`))
    return t("Approve {call}?", { call: title.slice("Approve ".length).replace(/\?$/, "") });
  return kind === "diverged" ? title.split(" Put the old code back")[0] : title;
}

export const requestLink = (request) =>
  h(
    "a.pending",
    { href: requestHref(request) },
    kindBadge(request),
    h("span.grow.clip", oneLine(titleOf(request))),
    h("span.go", t("Review"), icon("next")),
  );
