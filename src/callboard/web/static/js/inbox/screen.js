import { announce, get, post, runPath } from "../net/api.js";
import { every } from "../net/live.js";
import { href, isPhone, mark } from "../routes.js";
import { fill, h } from "../ui/dom.js";
import { oneLine, time } from "../ui/format.js";
import { structured } from "../ui/json.js";
import { t } from "../ui/language.js";
import { sideList } from "../ui/list.js";
import { fields } from "../ui/value.js";
import { backLink, badge, empty, notice, section, show } from "../ui/widgets.js";
import { answerForm } from "./forms.js";
import { kindBadge, requestHref, terms, titleOf } from "./summary.js";

export function inboxScreen(me, signal) {
  const list = sideList({
    label: t("Open requests"),
    fetchPage,
    entry,
    whenEmpty: () => h("div.empty", h("p", t("Nothing is waiting"))),
  });
  const detail = h("div.detail");
  const element = h("div.split", h("div.side", h("div.bar", h("h1", t("Inbox"))), list.element), detail);
  const top = (...content) => h("div.bar", backLink(href("inbox")), content);
  const runLink = (id, step) => h("a.button.small", { href: href("run", { id, step }) }, t("View run"));
  let whileIdle = null;
  let showNews = null;

  /** A question put to a chat's user is theirs to answer, so it comes last. */
  async function fetchPage(cursor) {
    const page = await get("inbox", { cursor }, signal);
    return { ...page, items: page.items.toSorted((a, b) => a.for_user - b.for_user) };
  }

  async function open(params, signal) {
    element.classList.toggle("opened", Boolean(params.request));
    whileIdle = showNews = null;
    if (!params.run) await list.ready;
    if (signal.aborted) return;
    const found = params.request
      ? list.items().find(({ id }) => id === params.request)
      : !isPhone() && list.items()[0];
    const [id, runId] = [params.request ?? found?.id, params.run ?? found?.run_id];
    list.choose(id);
    if (!id) {
      whileIdle = () => list.items().length && open(params, signal);
      return show(detail, () =>
        empty(
          "inbox",
          t("All caught up"),
          t("Approvals, questions and corrections appear here when a run needs a person."),
        ),
      );
    }
    mark("inbox", { request: id, run: runId });
    show(detail, async () => {
      const run = runId && (await get(runPath(runId), {}, signal));
      const request = run?.requests.find((one) => one.id === id);
      if (!request) return closed(t("This request is no longer open"), runId);
      const listed = (await get("runs", { session: run.session }, signal)).items; // only a list has inputs
      return page(request, listed.find((one) => one.id === run.id) ?? run, signal);
    });
  }

  function closed(title, runId) {
    const next = list.items().find((request) => !request.for_user && request.can_answer);
    return [
      top(),
      empty(
        "check",
        title,
        h(
          "div.line",
          runId && runLink(runId),
          next && h("a.button.small.primary", { href: requestHref(next) }, t("Next request")),
        ),
      ),
    ];
  }

  function page(request, run, signal) {
    async function answer(value, reason, all = false) {
      await post(`requests/${encodeURIComponent(request.id)}/answer`, { value, reason: reason || null, all });
      list.remove(request.id);
      announce("inbox");
      list.reload().catch(() => {}); // the next reload makes up for it
      if (signal.aborted) return;
      // The next request is not opened unasked: a second click must not answer it unread.
      fill(
        detail,
        closed(
          value === false && request.kind !== "question" ? t("Rejected") : t("Your answer is recorded"),
          run.id,
        ),
      );
      [...detail.querySelectorAll(".empty a")].at(-1).focus();
    }
    const form = answerForm(request, answer);
    // The customer may speak while this page is open.
    const news = h("div.problem", saidSince(request));
    let heard = request.said_since?.length;
    showNews = () => {
      const latest = list.items().find(({ id }) => id === request.id);
      if (!latest || latest.said_since?.length === heard) return;
      heard = latest.said_since?.length;
      fill(news, saidSince(latest));
    };
    form.firstChild.disabled = !request.can_answer;
    return [
      top(kindBadge(request), h("div.grow"), runLink(run.id, request.path)),
      h(
        "div.page",
        h(
          "div.narrow.stack.request",
          h(
            "div.section",
            h("h2.text", titleOf(request)),
            h("div.meta", h("span", t("Opened"), time(request.created_at)), terms(request)),
          ),
          news,
          run.input &&
            section(
              me.tokens && run.user ? t("What {user} sent", run) : t("The run began with"),
              h("div.context", fields(me.app.input_schema ? structured(run.input) : run.input)),
            ),
          !request.can_answer && notice("warn", t("This request is for someone else to answer.")),
          form,
        ),
      ),
    ];
  }

  every(3, signal, async () => {
    await list.reload();
    whileIdle?.();
    showNews?.();
  });
  return { element, open };
}

const saidSince = ({ said_since: said }) =>
  said?.length > 0 &&
  notice(
    "bad",
    h("strong", t("Since this was asked, the customer has said:")),
    said.map((text) => h("p.text", text)),
  );

const entry = (request) =>
  h(
    "a.entry",
    { href: requestHref(request) },
    h(
      "div.meta",
      kindBadge(request),
      request.said_since?.length > 0 && badge(t("New message"), "bad"),
      time(request.created_at),
    ),
    h("div.title", oneLine(titleOf(request))),
    (request.assignee || request.deadline) && h("div.meta", terms(request)),
  );
