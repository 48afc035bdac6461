import { get } from "../net/api.js";
import { go, href } from "../routes.js";
import { startDialog } from "../start.js";
import { h } from "../ui/dom.js";
import { headline, number, oneLine, time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { button, empty, pagedTable, show } from "../ui/widgets.js";
import { caseBadges, casePage } from "./case.js";

function shortFields({ id, data }) {
  const isShort = (value) =>
    value != null && value !== "" && oneLine(value).length <= 20 && value !== headline(data);
  return [
    id,
    ...Object.values(data ?? {})
      .filter(isShort)
      .map((value) => oneLine(value)),
  ].join(" · ");
}

export function casesScreen(me) {
  const element = h("div.screen");

  async function board(state, signal) {
    const columns = [
      [
        t("Case"),
        (run) => [
          h("a.clip", { href: href("cases", { id: run.id }) }, headline(run.data) || run.id),
          h("div.mono.muted.clip", shortFields(run)),
        ],
        "main",
      ],
      [t("State"), (run) => h("div.line.unbroken", caseBadges(run))],
      [t("Entered"), (run) => time(run.state_since), "muted"],
    ];
    const [{ items: states }, cases] = await Promise.all([
      get("states", {}, signal),
      pagedTable(columns, (cursor) => get("cases", { state, cursor }, signal)),
    ]);
    const all = { count: states.reduce((sum, { count }) => sum + count, 0) };
    const tile = (one) =>
      h(
        "a.tile",
        {
          href: href("cases", { state: one.state }),
          class: !one.count && "muted",
          "aria-current": one.state === state ? "page" : null,
        },
        h("span", one.state ?? t("All")),
        h("strong", number(one.count)),
      );
    const start = () => startDialog(t("New case"), me.app, undefined, (run) => go("cases", { id: run.id }));
    return [
      h(
        "div.bar",
        h("h1.grow", t("Cases")),
        button(t("Refresh"), () => show(element, () => board(state, signal)), "small"),
        me.can.includes("chat") && button([icon("plus"), t("New case")], start, "small primary"),
      ),
      h(
        "div.page.stack",
        h("nav.tiles", { "aria-label": t("States") }, [all, ...states].map(tile)),
        h("div", cases ?? empty("cases", state ? t("No case is in this state") : t("No cases yet"))),
      ),
    ];
  }

  return {
    element,
    open: ({ id, state }, signal) =>
      show(element, () => (id ? casePage(me, id, signal) : board(state, signal))),
  };
}
