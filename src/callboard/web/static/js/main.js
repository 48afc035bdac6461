// Signs in, and shows the screen that the address names.

import { casesScreen } from "./cases/screen.js";
import { chatScreen } from "./chat/screen.js";
import { inboxScreen } from "./inbox/screen.js";
import { get, news } from "./net/api.js";
import { every } from "./net/live.js";
import { current, mark } from "./routes.js";
import { runScreen } from "./run/screen.js";
import { runsScreen } from "./runs/screen.js";
import { applyPreferences, sections, shell, signIn, unreachable } from "./shell.js";
import { fill } from "./ui/dom.js";
import { refreshTimes } from "./ui/format.js";

// A screen is made once, as {element, open}. `open(params, signal)` is called for each address within it.
const SCREENS = {
  chat: chatScreen,
  inbox: inboxScreen,
  cases: casesScreen,
  runs: runsScreen,
  run: runScreen,
};
const app = document.getElementById("app");
let signedIn = new AbortController();

async function start() {
  signedIn.abort();
  const { signal } = (signedIn = new AbortController());
  applyPreferences();
  try {
    showConsole(await get("me", {}, signal), signal);
  } catch (error) {
    if (!signal.aborted) fill(app, error.status === 401 ? signIn(start) : unreachable(error, start));
  }
}

function showConsole(me, signal) {
  const frame = shell(me, signal, start);
  const allowed = sections(me).map(([name]) => name);
  let [shown, screen, onScreen, atAddress] = [null, null, new AbortController(), new AbortController()];

  function route() {
    let { screen: name, params } = current();
    if (!allowed.includes(name === "run" ? "runs" : name)) {
      [name, params] = [allowed.includes("cases") ? "cases" : allowed[0], {}];
      mark(name);
    }
    atAddress.abort();
    atAddress = new AbortController();
    document.querySelector("dialog")?.close();
    if (name !== shown) {
      onScreen.abort();
      onScreen = new AbortController();
      screen = SCREENS[name](me, onScreen.signal);
      frame.show(name === "run" ? "runs" : name, screen.element);
      shown = name;
    }
    screen.open(params, atAddress.signal);
  }

  signal.addEventListener("abort", () => [onScreen, atAddress].forEach((one) => one.abort()));
  news.addEventListener("unauthorized", start, { signal });
  addEventListener("hashchange", route, { signal });
  every(20, signal, refreshTimes);
  fill(app, frame.element);
  route();
}

start();
