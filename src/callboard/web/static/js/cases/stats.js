// Where the open cases stick: how long they have been in each state, and with each assignee.

import { get } from "../net/api.js";
import { href } from "../routes.js";
import { h } from "../ui/dom.js";
import { number, span } from "../ui/format.js";
import { t } from "../ui/language.js";
import { badge, empty, section, table } from "../ui/widgets.js";

export async function statsView(signal) {
  const { states, assignees } = await get("stats", {}, signal);
  if (!states.length) return empty("cases", t("No case is open"));
  const longest = Math.max(...[...states, ...assignees].map((row) => row.p90)) || 1;
  const chart = (heading, rows, link) =>
    table(
      [
        [
          heading,
          ({ name, median, p90 }) => [
            h("a.clip", { href: link(name) }, name ?? t("Unassigned")),
            h("div.spread", {
              "--median": `${(100 * median) / longest}%`,
              "--slowest": `${(100 * p90) / longest}%`,
              "aria-hidden": true,
            }),
          ],
          "main",
        ],
        [t("Open"), (row) => number(row.count), "right"],
        [t("Median"), (row) => span(row.median), "right"],
        [t("Slowest tenth"), (row) => span(row.p90), "right"],
        [t("Overdue"), ({ overdue }) => (overdue ? badge(percent(overdue), "bad") : "0%"), "right"],
      ],
      rows,
    );
  return h(
    "div.stack.narrow.chart",
    h(
      "div.meta",
      h("span", h("span.key.median"), t("Half have waited this long")),
      h("span", h("span.key.slowest"), t("The slowest tenth have waited this long")),
    ),
    section(
      t("In each state"),
      chart(t("State"), states, (state) => href("cases", { state })),
    ),
    assignees.length > 0 &&
      section(
        t("With each assignee"),
        chart(t("Assignee"), assignees, (q) => href("inbox", { q })),
      ),
  );
}

const percent = (share) => (share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
