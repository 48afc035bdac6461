// One session: its turns, and the box to write in.

import { announce, encodeFile, get, post, poster, runPath } from "../net/api.js";
import { every } from "../net/live.js";
import { startDialog } from "../start.js";
import { h } from "../ui/dom.js";
import { t } from "../ui/language.js";
import { complain, empty, moreButton, show } from "../ui/widgets.js";
import { composer } from "./composer.js";
import { Turn } from "./turn.js";

const PAGE = 20;

export function conversation(me, session, signal, onChange) {
  const turns = new Map();
  const log = h("div.log.narrow", { role: "log", "aria-label": t("Conversation") });
  const scroller = h("div.page.transcript", log);
  const welcome = empty(
    "chat",
    t("Talk to {name}", me.app),
    me.app.description || t("Send a message to start a run."),
  );
  const postOnce = poster();
  const box = composer({
    send,
    stop,
    start: () => startDialog(t("New run"), me.app, session, adopt),
    mostBytes: me.max_body_bytes,
  });
  const some = (test) => [...turns.values()].filter((turn) => test(turn.run));

  function update() {
    const isAsked = some((run) => run.requests.some((request) => request.for_user)).length > 0;
    box.update({
      busy: some((run) => run.status === "running").length > 0,
      takesText: isAsked || !me.app.input_schema,
    });
  }

  function makeTurn(run, events) {
    function onRest() {
      update();
      onChange(session);
      announce("inbox");
    }
    const turn = new Turn(run, events, {
      me,
      signal,
      onRest,
      reply: (text) => send(text, []).catch(complain),
    });
    turns.set(run.id, turn);
    return turn.element;
  }

  /** Show a run that has just been started, or has moved on. */
  function adopt(run) {
    session = run.session;
    welcome.remove();
    if (!turns.has(run.id)) log.append(makeTurn(run));
    turns.get(run.id).catchUp();
    update();
    onChange(session);
  }

  async function send(input, files) {
    await loaded;
    const run = await postOnce("runs", { input, session, files: await Promise.all(files.map(encodeFile)) });
    pinned = true;
    adopt(run);
  }

  function stop() {
    for (const turn of some((run) => run.status === "running"))
      post(runPath(turn.run.id, "/cancel")).catch(complain);
  }

  async function load() {
    if (!session) return welcome;
    const fetchPage = (cursor) => get("history", { session, cursor, limit: PAGE }, signal);
    const draw = (items) => items.toReversed().map(({ run, events }) => makeTurn(run, events));
    const page = await fetchPage();
    const earlier = moreButton(page.next, fetchPage, (items) => earlier.after(...draw(items)));
    const drawn = draw(page.items);
    update();
    return drawn.length ? [earlier, drawn] : welcome;
  }

  // A waiting run is asked about and not streamed, because a browser opens only six connections to a server.
  every(2, signal, async () => {
    if (!some((run) => run.status === "waiting").length) return;
    for (const run of (await get("runs", { session }, signal)).items) {
      const known = turns.get(run.id)?.run;
      if (known?.status === "waiting" && (run.seq > known.seq || run.status !== "waiting")) adopt(run);
    }
  });

  // Stay at the end as text arrives, unless the reader has scrolled up.
  let [pinned, lastTop] = [true, 0];
  scroller.addEventListener("scroll", () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    [pinned, lastTop] = [atEnd || (pinned && scroller.scrollTop >= lastTop), scroller.scrollTop];
  });
  const growth = new ResizeObserver(() => pinned && scroller.scrollTo(0, scroller.scrollHeight));
  growth.observe(log);
  signal.addEventListener("abort", () => growth.disconnect());

  update();
  const loaded = show(log, load);
  return { element: [scroller, box.element], focus: box.focus };
}
