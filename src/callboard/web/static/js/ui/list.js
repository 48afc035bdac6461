import { h, redraw } from "./dom.js";
import { moreButton, show } from "./widgets.js";

/** The list at the side of a split screen. It can be reloaded without losing the focus or its later pages. */
export function sideList({ label, fetchPage, entry, whenEmpty }) {
  const element = h("nav.list", { "aria-label": label });
  let [items, chosen, drawn, pages] = [[], null, null, 1];

  function link(item) {
    const made = entry(item);
    made.dataset.id = item.id;
    made.ariaCurrent = item.id === chosen ? "true" : null;
    return made;
  }

  function content(page) {
    [items, drawn] = [page.items, JSON.stringify(page)];
    const more = moreButton(page.next, fetchPage, (added) => {
      [items, drawn, pages] = [[...items, ...added], null, pages + 1];
      more.before(...added.map(link));
    });
    return items.length || more ? [items.map(link), more] : whenEmpty();
  }

  async function reload() {
    let page = await fetchPage();
    for (let count = 1; count < pages && page.next; count++) {
      const later = await fetchPage(page.next);
      page = { items: [...page.items, ...later.items], next: later.next };
    }
    if (JSON.stringify(page) !== drawn) redraw(element, content(page));
  }

  const find = (id) => [...element.children].find((child) => child.dataset.id === id);

  function choose(id) {
    chosen = id;
    for (const child of element.querySelectorAll(".entry"))
      child.ariaCurrent = child.dataset.id === id ? "true" : null;
  }

  function remove(id) {
    items = items.filter((item) => item.id !== id);
    find(id)?.remove();
  }

  const ready = show(element, async () => content(await fetchPage()));
  return { element, ready, reload, choose, remove, items: () => items };
}
