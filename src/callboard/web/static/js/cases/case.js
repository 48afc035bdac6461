// One case: its fields, what may happen next, and what has happened.

import { requestLink } from "../inbox/summary.js";
import { announce, get, poster, runPath } from "../net/api.js";
import { every } from "../net/live.js";
import { href } from "../routes.js";
import { h, redraw } from "../ui/dom.js";
import { schemaForm } from "../ui/form.js";
import { dateTime, headline, time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { fields } from "../ui/value.js";
import {
  actionForm,
  backLink,
  badge,
  button,
  dialog,
  notice,
  section,
  spinner,
  statusBadge,
} from "../ui/widgets.js";

export const caseBadges = (run) => [
  run.state && badge(run.state, run.status === "done" ? "" : "accent"),
  run.overdue && badge([icon("clock"), t("Overdue")], "bad"),
  !["waiting", "done"].includes(run.status) && statusBadge(run.status),
];

export async function casePage(me, id, signal) {
  const [bar, body] = [h("div.bar"), h("div.columns")];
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

  function send(name, schema) {
    const hasFields = Object.keys(schema.properties ?? {}).length > 0;
    const form = hasFields && schemaForm(schema, undefined, { label: t("Fields") });
    const post = poster();
    dialog(t("Send {name}", { name }), (close) => {
      async function act() {
        await post(runPath(id, "/events"), { event: name, fields: form ? form.read() : {} });
        close();
        announce("inbox");
        await refresh();
      }
      return actionForm(act, form ? form.element : h("p.muted", t("This event has no fields.")), [
        h("button.button.primary", t("Send")),
        button(t("Cancel"), close),
      ]);
    });
  }

  function draw({ run, data, audit, events }) {
    const buttons = me.can.includes("approve")
      ? Object.entries(events).map(([name, schema]) => button(name, () => send(name, schema)))
      : [];
    const idle =
      run.status === "running"
        ? h("div.meta", spinner(), t("Working…"))
        : h("p.muted", t("No event can be sent now."));
    redraw(
      bar,
      backLink(href("cases")),
      h("h1.grow.clip", headline(data) || t("Case")),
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
      section(t("Audit trail"), h("ol.trail", audit.map(transition))),
    );
  }

  await refresh();
  every(2, signal, refresh);
  return [bar, h("div.page", body)];
}

const transition = ({ time, from, to, rule, actor, reason, action, fields: changed, result, error }) =>
  h(
    "li",
    h(
      "div.line",
      from && from !== to && [h("span.muted", from), icon("arrow")],
      h("strong", to ?? t("Failed")),
    ),
    h("div.meta", h("span", dateTime(time)), actor && h("span", icon("person"), actor), h("span.mono", rule)),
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
