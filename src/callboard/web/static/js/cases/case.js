// One case: its fields, what may happen next, and what has happened.

import { requestLink } from "../inbox/summary.js";
import { get, runPath } from "../net/api.js";
import { every } from "../net/live.js";
import { href } from "../routes.js";
import { h, redraw } from "../ui/dom.js";
import { dateTime, time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { listHref } from "../ui/kept.js";
import { t } from "../ui/language.js";
import { fields } from "../ui/value.js";
import { backLink, badge, complain, notice, section, spinner, statusBadge } from "../ui/widgets.js";
import { eventButtons } from "./events.js";

export const caseBadges = (run) => [
  run.state && badge(run.state, run.status === "done" ? "" : "accent"),
  run.overdue && badge([icon("clock"), t("Overdue")], "bad"),
  !["waiting", "done"].includes(run.status) && statusBadge(run.status),
];

export async function casePage(id, signal) {
  const [bar, body] = [h("div.bar"), h("div.columns", { "data-run": id })];
  let shown = null;

  async function refresh() {
    const run = await get(runPath(id), {}, signal);
    const version = JSON.stringify([run.seq, run.status, run.overdue]);
    if (version === shown) return;
    // A case that has only just been started has no state yet.
    draw(
      run.state
        ? await get(`cases/${encodeURIComponent(id)}`, {}, signal)
        : { run, data: {}, audit: [], events: {} },
    );
    shown = version;
  }

  function draw({ run, data, move, audit, events }) {
    const buttons = eventButtons({ run, move, events }, () => refresh().catch(complain));
    const idle =
      run.status === "running"
        ? h("div.meta", spinner(), t("Working…"))
        : h("p.muted", t("No event can be sent now."));
    redraw(
      bar,
      backLink(listHref("cases")),
      h("h1.grow.clip", run.title || t("Case")),
      h("a.button.small", { href: href("run", { id }) }, t("View run")),
    );
    redraw(
      body,
      h(
        "div.stack",
        h(
          "div.card.stack.standing",
          h(
            "div.section",
            h("div.line", caseBadges(run)),
            h(
              "div.meta",
              h("span.mono", run.id),
              run.user && h("span", icon("person"), run.user),
              run.state_since && h("span", t("Entered"), time(run.state_since)),
              run.status === "waiting" && run.due_at > 0 && h("span", t("Next timer"), time(run.due_at)),
            ),
          ),
          run.reason && notice("bad", run.reason),
          run.requests.map(requestLink),
          section(t("Events"), buttons.length ? h("div.actions", buttons) : idle),
        ),
        section(t("Fields"), h("div.card", fields(data ?? {}))),
      ),
      section(
        t("Audit trail"),
        h(
          "ol.trail",
          audit.map((row) => (row.is_move ? transition(row) : happening(row))),
        ),
      ),
    );
  }

  await refresh();
  every(2, signal, refresh);
  return [bar, h("div.page", body)];
}

const meta = ({ time, actor, path }, ...more) =>
  h(
    "div.meta",
    h("span", dateTime(time)),
    actor && h("span", icon("person"), actor),
    more,
    path.includes("/") && h("span.mono", path.split("/").at(-1)),
  );

function happening({ rule, reason, action, values, ...row }) {
  const [label, tone] = {
    approved: [t("Approved"), "good"],
    edited: [t("Approved as edited"), "warn"],
    rejected: [t("Rejected"), "bad"],
    answered: [t("Answered"), "info"],
    escalated: [t("Escalated"), "warn"],
    reassigned: [t("Reassigned"), "info"],
    uncounted: [t("Vote not counted")],
    expired: [t("Expired"), "warn"],
    withdrawn: [t("Withdrawn")],
    settled: [t("Outcome settled"), "info"],
    diverged: [t("Code changed"), "info"],
    undone: [t("Undone"), "warn"],
    cancelled: [t("Cancelled"), "bad"],
  }[rule] ?? [rule];
  return h(
    "li",
    h("div.line", badge(label, tone), action && h("span.mono", action)),
    meta(row),
    reason && h("p.text", reason),
    named(values),
  );
}

function named(values) {
  const labels = {
    request: t("Request"),
    arguments: t("Arguments"),
    proposal: t("Proposal"),
    draft: t("Draft"),
    case: t("Case"),
    before: t("Before the edit"),
    answer: t("Answer"),
    assignee: t("Assignee"),
    move: t("Move not made"),
    made: t("Already done"),
    edits: t("Edited by an approver"),
  };
  const pairs = Object.entries(values).map(([name, value]) => [labels[name] ?? name, value]);
  return pairs.length > 0 && fields(Object.fromEntries(pairs));
}

const transition = ({ from, to, rule, reason, action, fields: changed, result, error, values, ...row }) =>
  h(
    "li",
    h(
      "div.line",
      from && from !== to && [h("span.muted", from), icon("arrow")],
      h("strong", to ?? t("Failed")),
    ),
    meta(row, h("span.mono", rule)),
    named(values),
    reason && h("p.text", reason),
    error && notice("bad", error),
    Object.keys(changed ?? {}).length > 0 && h("details.folded", h("summary", t("Fields")), fields(changed)),
    action &&
      h(
        "details.folded",
        h("summary", icon("tool"), h("span.mono", action)),
        result == null ? h("p.muted", t("No output")) : fields(result),
      ),
  );
