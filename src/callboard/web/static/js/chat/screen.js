import { get } from "../net/api.js";
import { every } from "../net/live.js";
import { current, href, mark } from "../routes.js";
import { fill, h } from "../ui/dom.js";
import { time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { sideList } from "../ui/list.js";
import { backLink, statusBadge } from "../ui/widgets.js";
import { conversation } from "./conversation.js";

export function chatScreen(me, signal) {
  const list = sideList({
    label: t("Conversations"),
    fetchPage: (cursor) => get("sessions", { cursor }, signal),
    entry,
    whenEmpty: () => h("div.empty", h("p", t("No conversations yet"))),
  });
  const newChat = (look) =>
    h("a.button.small", { href: href("chat"), class: look }, icon("plus"), t("New chat"));
  const [heading, body] = [h("h2.grow.clip"), h("div.screen")];
  const element = h(
    "div.split",
    h("div.side", h("div.bar", h("h1.grow", t("Chat")), newChat()), list.element),
    h("div.detail", h("div.bar", backLink(href("chat", { list: 1 })), heading, newChat("phone-only")), body),
  );
  every(10, signal, list.reload);

  function open(params, signal) {
    element.classList.toggle("opened", !params.list);
    function choose(session) {
      if (signal.aborted) return;
      list.choose(session);
      heading.textContent = list.items().find(({ id }) => id === session)?.title || me.app.name;
    }
    function onChange(session) {
      if (signal.aborted) return;
      mark("chat", { session });
      list
        .reload()
        .catch(() => {})
        .then(() => choose(session)); // the next reload makes up for a failure
    }
    choose(params.session);
    list.ready.then(() => choose(current().params.session));
    const opened = conversation(me, params.session, signal, onChange);
    fill(body, opened.element);
    opened.focus();
  }
  return { element, open };
}

const entry = (session) =>
  h(
    "a.entry",
    { href: href("chat", { session: session.id }) },
    h("div.clip", session.title || session.id),
    h("div.meta", time(session.updated_at), session.status !== "done" && statusBadge(session.status)),
  );
