// What surrounds the screens: navigation, preferences and signing in.

import { get, keepToken, news, token } from "./net/api.js";
import { every } from "./net/live.js";
import { mark } from "./routes.js";
import { fill, h } from "./ui/dom.js";
import { labelled } from "./ui/fields.js";
import { icon } from "./ui/icons.js";
import { dropAll, listHref } from "./ui/kept.js";
import { language, t } from "./ui/language.js";
import { load, save } from "./ui/settings.js";
import { actionForm, button, empty, iconButton, notice } from "./ui/widgets.js";

const isDark = () =>
  (load("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";

export function applyPreferences() {
  document.documentElement.lang = language();
  document.documentElement.dataset.theme = load("theme") ?? "";
}

/** The [name, label] of each part of the console that this person may use. */
export function sections(me) {
  const reads = me.can.includes("read");
  return [
    me.can.includes("chat") && ["chat", t("Chat")],
    reads && ["inbox", t("Inbox")],
    reads && me.app.has_cases && ["cases", t("Cases")],
    reads && ["runs", t("Runs")],
  ].filter(Boolean);
}

export function shell(me, signal, restart) {
  const waiting = h("span.count");
  const links = new Map(
    sections(me).map(([name, label]) => [
      name,
      h(
        "a",
        { href: listHref(name), onclick: ({ currentTarget }) => (currentTarget.href = listHref(name)) },
        icon(name),
        h("span", label),
        name === "inbox" && waiting,
      ),
    ]),
  );
  const offline = h(
    "div.notice.warn.offline",
    { role: "status", hidden: true },
    icon("warning"),
    t("The server cannot be reached. Trying again…"),
  );
  const place = h("div.screen", { tabindex: -1 });

  function signOut() {
    keepToken("");
    dropAll({ drafts: true });
    mark(""); // the address may name this person's conversation
    restart();
  }

  async function check() {
    if (!links.has("inbox")) return offline.hidden || get("health", {}, signal);
    const { items, next } = await get("inbox", { limit: 50 }, signal);
    waiting.textContent = items.length ? `${items.length}${next ? "+" : ""}` : "";
  }

  const checkNow = () => check().catch(() => {}); // the banner says when the server is away
  news.addEventListener("offline", () => (offline.hidden = false), { signal });
  news.addEventListener("online", () => (offline.hidden = true), { signal });
  news.addEventListener("inbox", checkNow, { signal });
  every(5, signal, check);
  checkNow();

  const element = h(
    "div.shell",
    button(t("Skip to content"), () => place.focus(), "skip"),
    brand(me.app.name),
    h("nav.nav", { "aria-label": t("Sections") }, [...links.values()]),
    h("main", offline, place),
    h(
      "div.prefs",
      me.tokens && h("div.who.clip", { title: me.roles.join(", ") }, me.name),
      preferences(restart),
      me.tokens && iconButton("leave", t("Sign out"), signOut),
    ),
  );

  function show(name, screen) {
    for (const [key, link] of links) link.ariaCurrent = key === name ? "page" : null;
    document.title = `${new Map(sections(me)).get(name)} · ${me.app.name} · Callboard`;
    fill(place, screen);
  }
  return { element, show };
}

const brand = (caption) =>
  h(
    "header.brand",
    h("img", { src: "static/icon.svg", alt: "" }),
    h("div.grow", h("strong", "Callboard"), h("div.muted.clip", caption)),
  );

function preferences(restart) {
  const [other, name] = language() === "en" ? ["zh-CN", "中文"] : ["en", "English"];
  const theme = iconButton(isDark() ? "sun" : "moon", t("Switch between light and dark"), () => {
    save("theme", isDark() ? "light" : "dark");
    applyPreferences();
    fill(theme, icon(isDark() ? "sun" : "moon"));
  });
  function switchLanguage() {
    save("language", other);
    restart();
  }
  return [h("button.icon-button", { type: "button", lang: other, onclick: switchLanguage }, name), theme];
}

export function signIn(restart) {
  const refused = Boolean(token());
  keepToken("");
  const input = h("input", { type: "password", required: true, autocomplete: "current-password" });
  function submit() {
    if (/[^ -~]/.test(input.value.trim())) throw new Error(t("That token was not accepted."));
    keepToken(input.value.trim());
    return restart();
  }
  const form = actionForm(
    submit,
    [
      labelled(input, { label: t("Access token"), hint: t("Ask whoever runs this server for one.") }),
      refused && notice("bad", t("That token was not accepted.")),
    ],
    h("button.button.primary", t("Sign in")),
  );
  requestAnimationFrame(() => input.focus());
  return h(
    "div.gate",
    h("div.card.stack", h("div.line", h("div.grow", brand()), h("div.prefs", preferences(restart))), form),
  );
}

export const unreachable = (error, restart) =>
  h(
    "div.gate",
    empty("warning", t("This could not be loaded"), error.message, button(t("Try again"), restart)),
  );
