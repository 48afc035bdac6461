import { get } from "../net/api.js";
import { href, mark } from "../routes.js";
import { h, redraw } from "../ui/dom.js";
import { cost, number, oneLine, time, tokens } from "../ui/format.js";
import { placeIn } from "../ui/kept.js";
import { t } from "../ui/language.js";
import { filterBar, isFiltered, liveList } from "../ui/list.js";
import {
  button,
  complain,
  empty,
  noMatch,
  show,
  statusBadge,
  statusNames,
  table,
  tabs,
} from "../ui/widgets.js";
import { costTables } from "./costs.js";

export function runsScreen() {
  const statuses = Object.entries(statusNames()).map(([value, label]) => h("option", { value }, label));
  const exactly = (label) => h("input", { type: "search", "aria-label": label, placeholder: label });
  const filters = filterBar({
    sorts: {
      newest: t("Newest first"),
      oldest: t("Oldest first"),
      updated: t("Last changed"),
      cost: t("Highest cost"),
    },
    more: {
      status: h(
        "select",
        { "aria-label": t("Status") },
        h("option", { value: "" }, t("Any status")),
        statuses,
      ),
      session: exactly(t("Session")),
      user: exactly(t("User")),
    },
    onChange: search,
  });
  const [views, results] = [h("div"), h("div")];
  const page = h("div.page.stack", filters.element, results);
  let [tab, signal, reload] = [null, null, null];

  function search(query) {
    mark("runs", { ...query, tab });
    redraw(
      views,
      tabs(t("Views"), [
        [href("runs", query), t("Runs"), tab !== "cost"],
        [href("runs", { ...query, tab: "cost" }), t("Cost"), tab === "cost"],
      ]),
    );
    if (tab === "cost") return (reload = () => show(results, () => costs(query, signal)))();
    ({ reload } = liveList({
      element: results,
      scroller: page,
      place: placeIn("runs", query),
      fetchPage: (cursor) => get("runs", { ...query, cursor }, signal),
      draw: (items) => table(columns(), items),
      whenEmpty: () =>
        isFiltered(query)
          ? noMatch("runs", href("runs"))
          : empty("runs", t("No runs yet"), t("Each message or case starts a run, which appears here.")),
    }));
  }

  function open(params, given) {
    [tab, signal] = [params.tab, given];
    search(filters.set(params));
  }

  const bar = h(
    "div.bar.plain",
    h("h1.grow", t("Runs")),
    button(t("Refresh"), () => reload().catch(complain), "small"),
  );
  return { element: [bar, views, page], open };
}

const columns = () => [
  [
    t("Run"),
    (run) => [
      h("a.clip", { href: href("run", { id: run.id }) }, run.title || run.id),
      ["failed", "stopped"].includes(run.status) && h("div.fault.clip.small-print", oneLine(run.reason)),
      h("div.mono.muted.clip", [run.user, run.id].filter(Boolean).join(" · ")),
    ],
    "main",
  ],
  [t("Status"), (run) => statusBadge(run.status)],
  [t("Started"), (run) => time(run.created_at), "muted"],
  [t("Model calls"), (run) => number(run.usage.model_calls), "right extra"],
  [t("Tokens in → out"), (run) => tokens(run.usage), "right extra"],
  [t("Cost"), (run) => cost(run.usage.cost), "right"],
];

async function costs({ sort, ...query }, signal) {
  const { runs: count, items } = await get("costs", query, signal);
  return h(
    "div.stack",
    items.length > 0 && h("p.muted", t("Summed over the latest runs that match: {count}", { count })),
    costTables(items),
  );
}
