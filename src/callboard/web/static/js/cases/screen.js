import { get } from "../net/api.js";
import { go, href, mark } from "../routes.js";
import { startDialog } from "../start.js";
import { h, redraw } from "../ui/dom.js";
import { number, oneLine, time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { placeIn } from "../ui/kept.js";
import { t } from "../ui/language.js";
import { filterBar, isFiltered, liveList } from "../ui/list.js";
import { button, complain, empty, noMatch, show, table, tabs } from "../ui/widgets.js";
import { caseBadges, casePage } from "./case.js";
import { statsView } from "./stats.js";

/** Those that its title leaves out. */
function shortFields({ id, user, title, data }) {
  const isShort = ([, value]) =>
    value != null && value !== "" && oneLine(value).length <= 20 && !title.includes(oneLine(value));
  const pairs = Object.entries(data ?? {}).filter(isShort);
  return [user, ...pairs.map(([name, value]) => `${name}: ${oneLine(value)}`), id]
    .filter(Boolean)
    .join(" · ");
}

export function casesScreen(me) {
  const element = h("div.screen");

  function frame(tab, refresh, ...content) {
    const start = () => startDialog(t("New case"), me.app, undefined, (run) => go("cases", { id: run.id }));
    return [
      h(
        "div.bar.plain",
        h("h1.grow", t("Cases")),
        button(t("Refresh"), refresh, "small"),
        me.can.includes("chat") && button([icon("plus"), t("New case")], start, "small primary"),
      ),
      tabs(t("Views"), [
        [href("cases"), t("Cases"), !tab],
        [href("cases", { tab: "stats" }), t("Where cases stick"), Boolean(tab)],
      ]),
      content,
    ];
  }

  function board(params, signal) {
    const columns = [
      [
        t("Case"),
        (run) => [
          h("a.clip", { href: href("cases", { id: run.id }) }, run.title || run.id),
          h("div.muted.clip.small-print", shortFields(run)),
        ],
        "main",
      ],
      [t("State"), (run) => h("div.line.unbroken", caseBadges(run))],
      [t("Entered"), (run) => time(run.state_since), "muted"],
    ];
    const sorts = {
      longest: t("Longest in its state"),
      deadline: t("Nearest deadline"),
      newest: t("Newest first"),
      oldest: t("Oldest first"),
      updated: t("Last changed"),
    };
    const filters = filterBar({ sorts, onChange: search });
    const [tiles, results] = [h("nav.tiles", { "aria-label": t("States") }), h("div")];
    const page = h("div.page.stack", tiles, filters.element, results);
    const { state } = params;
    let [query, list] = [null, null];

    async function count() {
      const { items: states } = await get("states", {}, signal);
      const all = { count: states.reduce((sum, { count }) => sum + count, 0) };
      const tile = (one) =>
        h(
          "a.tile",
          {
            href: href("cases", { ...query, state: one.state }),
            class: !one.count && "muted",
            "aria-current": one.state === state ? "page" : null,
          },
          h("span", one.state ?? t("All")),
          h("strong", number(one.count)),
        );
      redraw(tiles, [all, ...states].map(tile));
    }

    function search(wanted) {
      const asked = (query = { ...wanted, state });
      mark("cases", asked);
      const counted = count().catch(complain);
      list = liveList({
        element: results,
        scroller: page,
        place: placeIn("cases", asked),
        fetchPage: async (cursor) =>
          (await Promise.all([get("cases", { ...asked, cursor }, signal), counted]))[0],
        draw: (items) => table(columns, items),
        whenEmpty: () =>
          isFiltered(wanted)
            ? noMatch("cases", href("cases", { state }))
            : empty("cases", state ? t("No case is in this state") : t("No cases yet")),
      });
    }

    search(filters.set(params));
    return frame(null, () => Promise.all([count(), list.reload()]).catch(complain), page);
  }

  function stats(signal) {
    const page = h("div.page.stack");
    const load = () => show(page, () => statsView(signal));
    load();
    return frame("stats", load, page);
  }

  const view = (params, signal) =>
    params.id ? casePage(params.id, signal) : params.tab ? stats(signal) : board(params, signal);
  return { element, open: (params, signal) => show(element, () => view(params, signal)) };
}
