// Lists that grow by a page on request, and can be reloaded without losing those pages, the focus or the scroll.

import { h, isComposing, redraw } from "./dom.js";
import { t } from "./language.js";
import { moreButton, show } from "./widgets.js";

/** `draw(items)` gives the rows. `place` is from `placeIn`, and is kept up to date. */
export function liveList({ element, scroller = element, fetchPage, draw, whenEmpty, place = { pages: 1 } }) {
  let [items, next, drawn, turn] = [[], null, null, 0];

  function content() {
    drawn = JSON.stringify([items, next]);
    const more = moreButton(next, fetchPage, (added, cursor) => {
      [items, next, turn] = [joined(items, added), cursor, turn + 1];
      place.pages += 1;
      redraw(element, content());
    });
    return items.length || more ? [draw(items), more] : whenEmpty();
  }

  /** False if the reader has done something to the list meanwhile. */
  async function fetchAll() {
    const began = ++turn;
    let page = await fetchPage();
    for (let count = 1; count < place.pages && page.next; count++) {
      const later = await fetchPage(page.next);
      page = { items: joined(page.items, later.items), next: later.next };
    }
    if (began === turn) ({ items, next } = page);
    return began === turn;
  }

  async function reload() {
    await ready;
    if ((await fetchAll()) && JSON.stringify([items, next]) !== drawn) redraw(element, content());
  }

  function remove(id) {
    [items, turn] = [items.filter((item) => item.id !== id), turn + 1];
    redraw(element, content());
  }

  const restore = () => (scroller.scrollTop = place.scroll ?? 0);
  scroller.onscroll = null;
  const ready = show(element, () => fetchAll().then(content)).then(() => {
    restore();
    scroller.onscroll = () => scroller.offsetParent && (place.scroll = scroller.scrollTop);
  });
  return { ready, reload, remove, restore, items: () => items };
}

/** A row that has moved down since its page was read comes once. */
function joined(items, added) {
  const fresh = new Set(added.map((item) => item.id));
  return [...items.filter((item) => !fresh.has(item.id)), ...added];
}

/** The list at the side of a split screen. */
export function sideList({ label, entry, ...options }) {
  const element = h("nav.list", { "aria-label": label });
  let chosen = null;

  function link(item) {
    const made = entry(item);
    made.dataset.id = item.id;
    made.ariaCurrent = item.id === chosen ? "true" : null;
    return made;
  }

  function choose(id) {
    chosen = id;
    for (const child of element.querySelectorAll(".entry"))
      child.ariaCurrent = child.dataset.id === id ? "true" : null;
  }

  return { element, choose, ...liveList({ element, draw: (items) => items.map(link), ...options }) };
}

/**
 * A search box, an order, and the filters for mine and overdue. `sorts` maps values to labels, the default first.
 * `more` has further inputs by name. `onChange` is given the query, as `read` gives it.
 */
export function filterBar({ sorts, more = {}, onChange }) {
  const [standard] = Object.keys(sorts);
  const options = Object.entries(sorts).map(([name, label]) =>
    h("option", { value: name === standard ? "" : name }, label),
  );
  const inputs = {
    q: h("input.query", {
      type: "search",
      maxlength: 200,
      "aria-label": t("Search"),
      placeholder: t("Search…"),
    }),
    ...more,
    sort: h("select", { "aria-label": t("Sort by") }, options),
    mine: h("input", { type: "checkbox" }),
    overdue: h("input", { type: "checkbox" }),
  };
  const valueOf = (input) => (input.type === "checkbox" ? (input.checked ? "true" : "") : input.value.trim());
  const read = () =>
    Object.fromEntries(Object.entries(inputs).map(([name, input]) => [name, valueOf(input)]));
  let [timer, last] = [null, null];

  function set(params) {
    clearTimeout(timer);
    for (const [name, input] of Object.entries(inputs)) {
      if (input.type === "checkbox") input.checked = Boolean(params[name]);
      else if (valueOf(input) !== (params[name] ?? "")) input.value = params[name] ?? "";
    }
    last = JSON.stringify(read());
    return read();
  }

  function changed() {
    clearTimeout(timer);
    if (!element.isConnected || last === (last = JSON.stringify(read()))) return;
    onChange(read());
  }

  /** Not on leaving a box, which would redraw the list under the click that left it. */
  function oninput(event) {
    const address = location.hash;
    clearTimeout(timer);
    if (event.target.type !== "search") changed();
    else if (!isComposing(event)) timer = setTimeout(() => location.hash === address && changed(), 300);
  }

  const { mine, overdue, ...boxes } = inputs;
  const element = h(
    "div.filters",
    { role: "search", oninput, oncompositionend: oninput },
    Object.values(boxes),
    h("label.tick", mine, t("Mine")),
    h("label.tick", overdue, t("Overdue")),
  );
  return { element, set };
}

export const isFiltered = ({ sort, tab, ...filters }) => Object.values(filters).some(Boolean);
