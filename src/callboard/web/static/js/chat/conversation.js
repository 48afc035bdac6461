// One session: its turns, and the box to write in.

import { announce, encodeFile, get, post, poster, runPath } from "../net/api.js";
import { every } from "../net/live.js";
import { startDialog } from "../start.js";
import { fill, h, stayAtEnd } from "../ui/dom.js";
import { t } from "../ui/language.js";
import { complain, empty, moreButton, show } from "../ui/widgets.js";
import { composer } from "./composer.js";
import { timeline } from "./timeline.js";
import { Turn } from "./turn.js";

const LATEST = { sort: "updated", limit: 20 };

export function conversation(me, session, signal, onChange) {
  const turns = new Map();
  const log = h("div.log.narrow", { role: "log", "aria-label": t("Conversation") });
  const scroller = h("div.page.transcript", log);
  const put = timeline(log);
  const toEnd = stayAtEnd(scroller, log, signal);
  const welcome = empty(
    "chat",
    t("Talk to {name}", me.app),
    me.app.description ||
      (me.can.includes("read") ? t("Send a message to start a run.") : t("How can we help?")),
  );
  const postOnce = poster();
  const box = composer({
    send,
    stop,
    start: () => startDialog(me.app.has_cases ? t("New case") : t("New run"), me.app, session, adopt),
    starts: me.app.has_cases ? t("New case") : t("New run"),
    draft: () => `${me.name}:${session ?? ""}`,
    mostBytes: me.max_body_bytes,
  });
  const some = (test) => [...turns.values()].filter((turn) => test(turn.run));
  let isLoaded = false;

  function update() {
    const isAsked = some((run) => run.handed_over || run.requests.some((one) => one.for_user)).length > 0;
    box.update({
      busy: some((run) => run.status === "running" && !run.handed_over).length > 0,
      takesText: isAsked || !me.app.input_schema,
    });
  }

  function addTurn(run, events) {
    if (turns.has(run.id) || run.parent) return;
    function onRest() {
      update();
      onChange(session);
      announce("inbox");
    }
    const reply = (text, question) => send(text, [], question);
    turns.set(run.id, new Turn(run, events, { me, signal, put, onRest, reply, adopt }));
  }

  /** Show a run that has just been started, or has moved on, here or anywhere else. */
  function adopt(run) {
    session = run.session;
    welcome.remove();
    if (!turns.has(run.id)) for (const turn of turns.values()) turn.overtake();
    addTurn(run);
    turns.get(run.id).catchUp();
    update();
    onChange(session);
  }

  async function send(input, attached, question) {
    await loaded;
    const files = await Promise.all(attached.map(encodeFile));
    const run = await postOnce("runs", { input, session, files, reply_to: question });
    toEnd();
    adopt(run);
  }

  function stop() {
    for (const turn of some((run) => run.status === "running"))
      post(runPath(turn.run.id, "/cancel")).catch(complain);
  }

  async function load() {
    const fetchPage = (cursor) => get("history", { session, cursor, ...LATEST }, signal);
    const page = session ? await fetchPage() : { items: [] };
    const draw = (items) => items.toReversed().forEach(({ run, events }) => addTurn(run, events));
    // Someone else's address, or one that was deleted. Only an admin may name a new session.
    if (session && !page.items.length && !me.can.includes("manage")) onChange((session = undefined));
    fill(log, page.items.length ? moreButton(page.next, fetchPage, draw) : welcome);
    draw(page.items);
    update();
    isLoaded = true;
    return [...log.children];
  }

  // A run at rest is asked about and not streamed, because a browser opens only six connections to a server.
  every(2, signal, async () => {
    if (!session || !isLoaded) return;
    for (const run of (await get("runs", { session, ...LATEST }, signal)).items.toReversed()) {
      const known = turns.get(run.id)?.run;
      const isNews = !known || run.seq > known.seq || ![known.status, "cancelled"].includes(run.status);
      if (isNews && !run.parent && known?.status !== "running") adopt(run);
    }
  });

  update();
  const loaded = show(log, load);
  return { element: [scroller, box.element], focus: box.focus };
}
