// The small parts that all screens share.

import { fill, h, keepFocus, newId } from "./dom.js";
import { icon } from "./icons.js";
import { language, t } from "./language.js";

export const statusNames = () => ({
  running: t("Running"),
  waiting: t("Waiting"),
  done: t("Done"),
  stopped: t("Stopped"),
  failed: t("Failed"),
  cancelled: t("Cancelled"),
});
const TONES = {
  running: "info",
  waiting: "warn",
  unfinished: "info",
  done: "good",
  finished: "good",
  stopped: "bad",
  failed: "bad",
};

export const badge = (content, tone) => h("span.badge", { class: tone }, content);

export function statusBadge(status) {
  const names = { ...statusNames(), finished: t("Done"), unfinished: t("Unfinished") };
  return badge([h("span.dot"), names[status] ?? status], TONES[status]);
}

export const spinner = () => h("span.spinner", { "aria-hidden": true });

const loading = () => h("div.empty.loading", { role: "status" }, spinner(), t("Loading…"));

export const empty = (picture, title, ...rest) =>
  h(
    "div.empty",
    h("div.picture", icon(picture)),
    h("h2", title),
    rest.map((part) => (typeof part === "string" ? h("p", part) : part)),
  );

export const notice = (tone, ...content) =>
  h("div.notice", { class: tone, role: tone === "bad" ? "alert" : null }, icon("warning"), h("div", content));

/** The server's own words. They are English, so for a reader of Chinese they are folded away, unless `isNeeded`. */
export function technical(text, isNeeded = false) {
  if (!text) return null;
  const shown = h("p.detail-text", text);
  const isForeign = language() !== "en" && !/\p{sc=Han}/u.test(text);
  return isForeign && !isNeeded ? h("details.folded", h("summary", t("Details")), shown) : shown;
}

export const errorNotice = ({ message, code, detail }) =>
  notice("bad", message, technical(detail, ["bad_answer", "bad_edit", "bad_event"].includes(code)));

export const noMatch = (picture, cleared) =>
  empty(picture, t("Nothing matches"), h("a.button", { href: cleared }, t("Clear filters")));

export const section = (title, ...content) => h("section.section", h("h3", title), content);

export const button = (label, onclick, look = "") =>
  h("button.button", { type: "button", class: look, onclick }, label);

export const iconButton = (name, label, onclick) =>
  h("button.icon-button", { type: "button", "aria-label": label, title: label, onclick }, icon(name));

export const backLink = (href) => h("a.icon-button.back", { href, "aria-label": t("Back") }, icon("back"));

/** Shows an error for a while in a corner, where no form can hold it. */
export function complain(error) {
  if (error.name === "AbortError") return;
  const toast = h(
    "div.toast.bad",
    icon("warning"),
    h("div", error.message, language() === "en" && technical(error.detail)),
  );
  document.getElementById("toasts").append(toast);
  setTimeout(() => toast.remove(), 8000);
}

const latest = new WeakMap();

/** Fill `place` with what `make` gives, or with its error and a way to try again. A later call wins. */
export async function show(place, make, { quietly = false } = {}) {
  const turn = {};
  const restoreFocus = keepFocus(place);
  latest.set(place, turn);
  if (!quietly) fill(place, loading());
  let content;
  try {
    content = await make();
  } catch (error) {
    if (error.name === "AbortError" || quietly) return;
    if (error.status === undefined) console.error(error);
    content = empty(
      "warning",
      t("This could not be loaded"),
      error.message,
      technical(error.detail),
      button(t("Try again"), () => show(place, make)),
    );
  }
  if (latest.get(place) !== turn) return;
  fill(place, content);
  restoreFocus();
}

/** A form that is locked while `act(submitter)` works, and keeps what was typed if that fails. */
export function actionForm(act, content, actions) {
  const problem = h("div.problem");
  const inside = h("fieldset.stack", content, problem, h("div.actions", actions));
  async function onsubmit(event) {
    event.preventDefault();
    fill(problem);
    inside.disabled = true;
    event.submitter?.classList.add("busy");
    try {
      await act(event.submitter);
    } catch (error) {
      fill(problem, errorNotice(error));
    }
    inside.disabled = false;
    event.submitter?.classList.remove("busy");
    if (!problem.firstChild) return;
    event.submitter?.focus();
    problem.scrollIntoView({ block: "nearest" });
  }
  return h("form", { onsubmit }, inside);
}

/** `make(close)` gives the content. The browser keeps the focus inside, and closes it on Escape. */
export function dialog(title, make) {
  const heading = h("h2", { id: newId() }, title);
  const close = () => element.close();
  const element = h(
    "dialog",
    { "aria-labelledby": heading.id, onclose: () => element.remove() },
    h("header", heading, iconButton("close", t("Close"), close)),
    make(close),
  );
  document.body.append(element);
  element.showModal();
  element.querySelector("input, textarea, select")?.focus();
}

/** Columns are [heading, cell of a row, class]. On a phone each row becomes a card. */
export function table(columns, rows) {
  const head = h(
    "tr",
    columns.map(([heading, , look]) => h("th", { scope: "col", class: look }, heading)),
  );
  const cells = (row) =>
    columns.map(([heading, cell, look]) => h("td", { class: look, "data-label": heading }, cell(row)));
  return h(
    "table.table",
    h("thead", head),
    h(
      "tbody",
      rows.map((row) => h("tr", cells(row))),
    ),
  );
}

/** A button that fetches the page after `cursor`, hands its items and the next cursor to `add`, and goes when there are no more. */
export function moreButton(cursor, fetchPage, add) {
  const element = button(
    t("Show more"),
    async () => {
      element.disabled = true;
      try {
        const page = await fetchPage(cursor);
        add(page.items, page.next);
        cursor = page.next;
        if (!cursor) element.remove();
      } catch (error) {
        complain(error);
      }
      element.disabled = false;
    },
    "more",
  );
  return cursor ? element : null;
}

/** Links that switch a view: [href, label, is current]. */
export const tabs = (label, links) =>
  h(
    "nav.tabs",
    { "aria-label": label },
    links.map(([href, content, current]) =>
      h("a", { href, "aria-current": current ? "page" : null }, content),
    ),
  );

/** Figures in a row: [label, value]. */
export const stats = (figures) =>
  h(
    "dl.stats",
    figures.filter(Boolean).map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
