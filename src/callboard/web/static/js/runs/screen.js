import { get } from "../net/api.js";
import { go, href } from "../routes.js";
import { h, redraw } from "../ui/dom.js";
import { labelled } from "../ui/fields.js";
import { cost, headline, number, time, tokens } from "../ui/format.js";
import { t } from "../ui/language.js";
import { button, empty, pagedTable, show, statusBadge, statusNames, tabs } from "../ui/widgets.js";
import { costTables } from "./costs.js";

export function runsScreen() {
  const statuses = Object.entries(statusNames()).map(([value, label]) => h("option", { value }, label));
  const inputs = {
    status: h("select", h("option", { value: "" }, t("All")), statuses),
    session: h("input", { type: "search" }),
    user: h("input", { type: "search" }),
  };
  const labels = { status: t("Status"), session: t("Session"), user: t("User") };
  const filters = () =>
    Object.fromEntries(Object.entries(inputs).map(([name, input]) => [name, input.value.trim()]));
  const form = h(
    "div.filters",
    { role: "search", onchange: () => go("runs", { ...filters(), tab }) },
    Object.entries(inputs).map(([name, input]) => labelled(input, { label: labels[name] })),
  );
  const [views, results] = [h("div"), h("div")];
  let [tab, reload] = [null, null];

  function open(params, signal) {
    tab = params.tab;
    for (const [name, input] of Object.entries(inputs)) input.value = params[name] ?? "";
    const query = filters();
    redraw(
      views,
      tabs(t("Views"), [
        [href("runs", query), t("Runs"), tab !== "cost"],
        [href("runs", { ...query, tab: "cost" }), t("Cost"), tab === "cost"],
      ]),
    );
    reload = () => show(results, () => (tab === "cost" ? costs : runs)(query, signal));
    reload();
  }

  const bar = h(
    "div.bar.plain",
    h("h1.grow", t("Runs")),
    button(t("Refresh"), () => reload(), "small"),
  );
  return { element: [bar, views, h("div.page.stack", form, results)], open };
}

async function runs(query, signal) {
  const columns = [
    [
      t("Run"),
      (run) => [
        h("a.clip", { href: href("run", { id: run.id }) }, headline(run.input) || run.id),
        h("div.mono.muted.clip", [run.id, run.user].filter(Boolean).join(" · ")),
      ],
      "main",
    ],
    [t("Status"), (run) => statusBadge(run.status)],
    [t("Started"), (run) => time(run.created_at), "muted"],
    [t("Model calls"), (run) => number(run.usage.model_calls), "right extra"],
    [t("Tokens in → out"), (run) => tokens(run.usage), "right extra"],
    [t("Cost"), (run) => cost(run.usage.cost), "right"],
  ];
  const found = await pagedTable(columns, (cursor) => get("runs", { ...query, cursor }, signal));
  if (found) return found;
  if (!Object.values(query).some(Boolean))
    return empty("runs", t("No runs yet"), t("Each message or case starts a run, which appears here."));
  return empty(
    "runs",
    t("No run matches"),
    t("A session or a user must be given in full."),
    h("a.button", { href: href("runs") }, t("Clear filters")),
  );
}

async function costs(query, signal) {
  const { runs: count, items } = await get("costs", query, signal);
  return h(
    "div.stack",
    items.length > 0 && h("p.muted", t("Summed over the latest runs that match: {count}", { count })),
    costTables(items),
  );
}
