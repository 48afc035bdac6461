// Signs in, and shows the screen that the address names.

import { get, news } from "./net/api.js";
import { every } from "./net/live.js";
import { current, mark } from "./routes.js";
import { applyPreferences, sections, shell, signIn, unreachable } from "./shell.js";
import { fill } from "./ui/dom.js";
import { refreshTimes } from "./ui/format.js";
import { dropAll } from "./ui/kept.js";

// A screen is made once, as {element, open}. `open(params, signal)` is called for each address within it.
const SCREENS = new Map([
  ["chat", async () => (await import("./chat/screen.js")).chatScreen],
  ["inbox", async () => (await import("./inbox/screen.js")).inboxScreen],
  ["cases", async () => (await import("./cases/screen.js")).casesScreen],
  ["runs", async () => (await import("./runs/screen.js")).runsScreen],
  ["run", async () => (await import("./run/screen.js")).runScreen],
]);
const app = document.getElementById("app");
let signedIn = new AbortController();

async function start() {
  signedIn.abort();
  const { signal } = (signedIn = new AbortController());
  applyPreferences();
  dropAll();
  try {
    const [me] = await Promise.all([get("me", {}, signal), SCREENS.get(current().screen)?.()]);
    showConsole(me, signal);
  } catch (error) {
    if (!signal.aborted) fill(app, error.status === 401 ? signIn(start) : unreachable(error, start));
  }
}

function showConsole(me, signal) {
  const frame = shell(me, signal, start);
  const allowed = sections(me).map(([name]) => name);
  let [shown, screen, onScreen, atAddress] = [null, null, new AbortController(), new AbortController()];

  async function route() {
    let { screen: name, params } = current();
    if (!allowed.includes(name === "run" ? "runs" : name)) {
      [name, params] = [allowed.includes("cases") ? "cases" : allowed[0], {}];
      mark(name);
    }
    atAddress.abort();
    const here = (atAddress = new AbortController());
    // A browser never tries a failed import again.
    const make = await SCREENS.get(name)().catch(() => location.reload());
    if (here.signal.aborted || !make) return;
    document.querySelector("dialog")?.close();
    if (name !== shown) {
      onScreen.abort();
      onScreen = new AbortController();
      screen = make(me, onScreen.signal);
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
  // So that the others still open while the server restarts.
  setTimeout(() => SCREENS.forEach((load) => load().catch(() => {})), 2000);
}

start();
