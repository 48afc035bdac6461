// One request. It follows the server, since someone else or a deadline may get there first.

import { composer } from "../chat/composer.js";
import { get, post } from "../net/api.js";
import { every } from "../net/live.js";
import { href } from "../routes.js";
import { effectList } from "../run/effects.js";
import { fill, h, redraw, stayAtEnd } from "../ui/dom.js";
import { labelled } from "../ui/fields.js";
import { time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { drop, kept, listHref } from "../ui/kept.js";
import { t } from "../ui/language.js";
import { actionForm, backLink, button, complain, dialog, notice, technical } from "../ui/widgets.js";
import * as context from "./context.js";
import { answerForm } from "./forms.js";
import { kindBadge, marksOf, requestLink, stepOf, terms, titleOf } from "./summary.js";

/** `next()` gives the address of another request to go on with. */
export async function requestPage(me, id, signal, { onClosed, next }) {
  const path = `requests/${encodeURIComponent(id)}`;
  let detail = await get(path, {}, signal);
  const isTalk = detail.request.kind === "hand_over";
  const [bar, head, ending, background] = [
    h("div.bar.wraps"),
    h("div.stack"),
    h("div.problem"),
    h("div.stack.problem.background"),
  ];
  const log = h("div.log", { role: "log", "aria-label": t("Conversation") });
  const talk = h("div.context", { tabindex: 0 }, log);
  let [drawn, heard, pages, turn, ownAnswer, isClosed] = [null, null, 1, 0, null, false];
  let session = { messages: [], effects: [] };

  // Kept while the request is open, so that what was typed is still there after Back.
  const held = kept(path, () => {
    const made = {};
    made.form =
      !isTalk && !detail.request.for_user && answerForm(detail.request, (...given) => made.answer(...given));
    return made;
  });
  held.answer = answer;
  const box = isTalk && composer({ send: say, draft: () => `${me.name}:${id}` });

  async function act(verb, body) {
    try {
      return await post(`${path}/${verb}`, body);
    } finally {
      await refresh().catch(() => {}); // the next one makes up for it
    }
  }

  async function answer(value, reason, all = false) {
    const words =
      value === false && detail.request.kind !== "question" ? t("Rejected") : t("Your answer is recorded");
    try {
      await post(`${path}/answer`, { value, reason: reason || null, all });
      ownAnswer = words;
    } finally {
      await refresh().catch(() => {});
    }
    // The next request is not opened unasked: a second click must not answer it unread.
    ending.querySelector("a.primary")?.focus();
  }

  const take = () => act("reassign", { assignee: me.name });

  /** The first to write has taken it, so that two colleagues do not talk at once. */
  async function say(text) {
    if (detail.request.assignee !== me.name && !detail.passings.some((one) => one.by)) await take();
    toEnd();
    await act("say", { text });
  }

  async function refresh() {
    const began = ++turn;
    const found = await get(path, {}, signal);
    if (began !== turn) return;
    detail = found;
    draw();
    if (heard !== found.conversation) await listen().then(draw);
  }

  async function listen() {
    const version = detail.conversation;
    const found = await context.readSession(detail.run.session, pages, signal);
    if (version !== detail.conversation) return;
    const isSame = JSON.stringify(found.messages) === JSON.stringify(session.messages);
    [session, heard] = [found, version];
    const earlier = () => ((pages += 1), listen().then(draw, complain));
    if (!isSame || !log.firstChild)
      fill(
        log,
        found.hasMore && button(t("Show more"), earlier, "more"),
        context.messageList(found.messages, me.app),
      );
  }

  function draw() {
    const { request, run, status } = detail;
    const [isOpen, onward] = [status === "open", status !== "open" && next()];
    if (drawn === (drawn = JSON.stringify([detail, session.effects, ownAnswer, onward]))) return;
    const acts = isOpen && request.can_answer && !request.for_user;
    redraw(
      bar,
      backLink(listHref("inbox")),
      kindBadge(request),
      h("div.grow"),
      acts &&
        isTalk &&
        request.assignee !== me.name &&
        button(t("Take it"), () => take().catch(complain), "small primary"),
      acts && isTalk && button(t("Hand back"), () => handBackDialog(answer), "small"),
      acts && button(t("Reassign"), () => reassignDialog(act), "small"),
      run.state &&
        me.app.has_cases &&
        h("a.button.small", { href: href("cases", { id: run.id }) }, t("Open case")),
      h("a.button.small", { href: href("run", { id: run.id, step: request.path }) }, t("View run")),
    );
    redraw(
      head,
      h(
        "div.section",
        h("h2.text", titleOf(request)),
        h(
          "div.meta",
          request.user && h("span", icon("person"), request.user),
          h("span", t("Opened"), time(request.created_at)),
          terms(isOpen ? request : { assignee: request.assignee }),
          marksOf(request),
        ),
        context.passingsNotice(detail.passings),
      ),
      context.forkNotice(request),
      isOpen && !isTalk && context.saidSince(request),
      isOpen && !request.can_answer && notice("warn", whyNot(request, me)),
    );
    redraw(
      background,
      context.effectsSection(session.effects, request),
      context.votesSection(request),
      context.decisionsSection(detail),
    );
    if (held.form) held.form.hidden = !isOpen;
    if (held.form && held.form.classList.contains("locked") === acts)
      held.form.firstChild.disabled = held.form.classList.toggle("locked", !acts);
    if (box) box.element.hidden = !acts;
    if (!isOpen) drawEnding(onward);
    else if (isClosed) fill(ending); // a run may withdraw a request, and open it again
    if (!isOpen && !isClosed) close();
    isClosed = !isOpen;
  }

  function drawEnding(onward) {
    const { request, run } = detail;
    const own = run.effects.filter((effect) => effect.path === stepOf(request));
    redraw(
      ending,
      h(
        "div.card.section.closure",
        { role: "status" },
        ownAnswer && h("h2", ownAnswer),
        context.closure(detail),
        own.length > 0 && effectList(own),
        ["failed", "stopped"].includes(run.status) &&
          notice("bad", t("The run did not finish."), technical(run.reason)),
        run.requests
          .filter((other) => !other.for_user)
          .slice(0, 3)
          .map(requestLink),
        onward && h("div", h("a.button.small.primary", { href: onward }, t("Next request"))),
      ),
    );
  }

  function close() {
    drop(path);
    document.querySelector("dialog")?.close();
    onClosed();
    page.scrollTop = 0;
  }

  const title = me.app.input_schema && !isTalk ? t("The run began with") : t("Conversation");
  const said = h("section.section.talk.background", h("h3", title), talk);
  const body = h(
    "div.narrow.stack.request",
    { class: isTalk && "desk", "data-run": detail.run.id },
    ending,
    head,
    isTalk ? [background, said] : [said, background],
    held.form,
  );
  const page = h("div.page", body);
  const toEnd = stayAtEnd(talk, log, signal);
  if (box) box.update({ busy: false, takesText: true });
  await listen();
  draw();
  every(2, signal, refresh);
  return [bar, page, box && box.element];
}

function whyNot({ for_user: forUser, votes }, me) {
  if (forUser) return t("Only the customer can answer this, with a message of their own.");
  if (votes?.cast.some((vote) => vote.by === me.name)) return t("You have voted on this already.");
  return t("This request is for someone else to answer.");
}

function reassignDialog(act) {
  const [assignee, reason] = [h("input", { required: true }), h("textarea", { rows: 1 })];
  const content = [
    labelled(assignee, {
      label: t("Assignee"),
      hint: t("A person's name or a role, as their token has it."),
    }),
    labelled(reason, { label: t("Reason"), required: false }),
  ];
  const body = () => ({ assignee: assignee.value.trim(), reason: reason.value.trim() || null });
  dialog(t("Pass this request on"), (close) =>
    actionForm(() => act("reassign", body()).then(close), content, [
      h("button.button.primary", t("Reassign")),
      button(t("Cancel"), close),
    ]),
  );
}

function handBackDialog(answer) {
  const note = h("textarea", { rows: 2 });
  const hint = t("The assistant reads this and your exchange. The customer is not shown it.");
  dialog(t("Hand the conversation back?"), (close) =>
    actionForm(
      () => answer(note.value.trim()).then(close),
      labelled(note, { label: t("Note"), required: false, hint }),
      [h("button.button.primary", t("Hand back")), button(t("Cancel"), close)],
    ),
  );
}
