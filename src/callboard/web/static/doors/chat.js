// The console's conversation by itself, for a frame in another site.

import { conversation } from "../js/chat/conversation.js";
import { get, keepToken } from "../js/net/api.js";
import { fill, h } from "../js/ui/dom.js";
import { language, t } from "../js/ui/language.js";
import { load, save } from "../js/ui/settings.js";
import { button, notice } from "../js/ui/widgets.js";

const page = document.getElementById("chat");
let shown = new AbortController();

/** Whoever the site has signed in; or else the guest that this browser was before; or else a new one. */
async function identify() {
  for (const become of [() => {}, () => keepToken(load("guest") ?? ""), newGuest]) {
    await become();
    try {
      return await get("me");
    } catch (error) {
      if (error.status !== 401 || become === newGuest) throw error;
    }
  }
}

async function newGuest() {
  const response = await fetch("chat/guests", { method: "POST" });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  save("guest", body.token);
  keepToken(body.token);
}

function open(me, session) {
  shown.abort();
  shown = new AbortController();
  const keep = (session) => save(`chat:${me.name}`, session ?? "");
  keep(session);
  const { element } = conversation(me, session, shown.signal, keep);
  const bar = h("div.bar", h("h1.grow.clip", me.app.name), button(t("New chat"), () => open(me), "small"));
  fill(page, bar, h("div.screen", element));
}

document.documentElement.lang = language();
try {
  const me = await identify();
  document.title = me.app.name;
  open(me, load(`chat:${me.name}`) || undefined);
} catch (error) {
  fill(page, h("div.page", notice("bad", error.message)));
}
