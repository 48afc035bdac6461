import { announce, get } from "../net/api.js";
import { every } from "../net/live.js";
import { href, isPhone, mark } from "../routes.js";
import { fill, h, redraw } from "../ui/dom.js";
import { oneLine, time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { placeIn } from "../ui/kept.js";
import { t } from "../ui/language.js";
import { filterBar, isFiltered, sideList } from "../ui/list.js";
import { badge, empty, noMatch, show, tabs } from "../ui/widgets.js";
import { requestPage } from "./request.js";
import { amountOf, kindBadge, marksOf, terms, titleOf } from "./summary.js";

export function inboxScreen(me, signal) {
  const sorts = {
    oldest: t("Oldest first"),
    newest: t("Newest first"),
    deadline: t("Nearest deadline"),
    amount: t("Largest amount"),
  };
  const filters = filterBar({ sorts, onChange });
  const [views, holder, detail] = [h("div"), h("div.screen"), h("div.detail")];
  const side = h("div.side", h("div.bar", h("h1", t("Inbox"))), views, filters.element, holder);
  const element = h("div.split.wide", side, detail);
  const link = (request) => href("inbox", { ...query, request: request.id });
  let [query, list, chosen, whileIdle] = [null, null, null, null];

  function search(wanted) {
    if (JSON.stringify(wanted) === JSON.stringify(query)) return;
    query = wanted;
    const { kind, ...narrowed } = wanted;
    list = sideList({
      label: t("Open requests"),
      place: placeIn("inbox", wanted),
      fetchPage: (cursor) => get("inbox", { ...wanted, cursor }, signal),
      entry: (request) => entry(request, link(request)),
      whenEmpty: () =>
        isFiltered(narrowed)
          ? noMatch("inbox", href("inbox", { kind }))
          : h("div.empty", h("p", t("Nothing is waiting"))),
    });
    fill(holder, list.element);
    const view = (kind, label) => [href("inbox", { ...wanted, kind }), label, kind === wanted.kind];
    if (me.app.hands_over)
      redraw(views, tabs(t("Views"), [view(undefined, t("All")), view("hand_over", t("Hand-overs"))]));
  }

  function onChange(wanted) {
    search({ ...wanted, kind: query.kind });
    list.choose(chosen);
    mark("inbox", { ...query, request: chosen });
  }

  async function open(params, signal) {
    element.classList.toggle("opened", Boolean(params.request));
    whileIdle = null;
    search({ ...filters.set(params), kind: params.kind });
    if (!params.request) await list.ready;
    if (signal.aborted) return;
    if (isPhone()) list.restore(); // it was hidden behind the request
    chosen = params.request ?? (isPhone() ? null : list.items()[0]?.id);
    list.choose(chosen);
    if (!chosen) {
      whileIdle = () => !isPhone() && list.items().length && open(query, signal);
      return show(detail, () =>
        empty(
          "inbox",
          t("All caught up"),
          t("Approvals, questions and corrections appear here when a run needs a person."),
        ),
      );
    }
    mark("inbox", { ...query, request: chosen });
    const id = chosen;
    function onClosed() {
      list.remove(id);
      announce("inbox");
      list.reload().catch(() => {}); // the next reload makes up for it
    }
    const next = () =>
      list
        .items()
        .filter((one) => one.can_answer && one.id !== id)
        .slice(0, 1)
        .map(link)[0];
    show(detail, () => requestPage(me, id, signal, { onClosed, next }));
  }

  every(3, signal, async () => {
    await list.reload();
    whileIdle?.();
  });
  return { element, open };
}

const entry = (request, href) =>
  h(
    "a.entry",
    { href },
    h(
      "div.line.unbroken",
      kindBadge(request),
      h("strong.grow.clip.who", request.user && [icon("person"), request.user]),
      amountOf(request),
    ),
    h("div.title", oneLine(titleOf(request))),
    request.about && h("div.muted.clip.small-print", request.about),
    h(
      "div.meta",
      time(request.created_at),
      terms(request),
      request.said_since?.length > 0 && badge(t("New message"), "bad"),
      marksOf(request),
    ),
  );
