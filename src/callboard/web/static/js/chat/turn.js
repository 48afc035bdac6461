// One run's part of a conversation: what was said, the steps taken in between, and how it stands.

import { eventButtons } from "../cases/events.js";
import { requestLink } from "../inbox/summary.js";
import { get, post, runPath } from "../net/api.js";
import { follow } from "../net/live.js";
import { href } from "../routes.js";
import { artifactChips } from "../run/artifacts.js";
import { fill, h, newId, oncePerFrame } from "../ui/dom.js";
import { cost, oneLine } from "../ui/format.js";
import { icon, stepIcon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { exact, fields, prose } from "../ui/value.js";
import { badge, button, complain, notice, section, spinner, technical } from "../ui/widgets.js";
import { blankMessage, fillMessage } from "./message.js";
import { endSentences, hasReceipt, receipt, waitSentence } from "./standing.js";
import { ASKED, AWAITED, WRITING } from "./timeline.js";

const MOST_STEPS = 60;
const MOST_RECEIPTS = 12;
const SLOW_SECONDS = 10;

export class Turn {
  #drafts = new Map();
  #steps = new Map();
  #receipts = [];
  #sent = new Set(); // the ids of the user's own files
  #footer = h("div.outcome");
  #following = false;
  #lastText = null;
  #colleague = null;
  #clock = 0;
  #slow;
  #after;
  #options;

  /** `events` is the run's past; without it, all is still to be streamed. */
  constructor(run, events, options) {
    this.run = run;
    this.#options = options;
    this.#footer.dataset.run = run.id;
    this.#after = events ? run.seq : 0;
    events?.forEach((event) => this.#take(event));
    if (events && run.status === "running") this.catchUp();
    else if (events) this.#conclude();
  }

  async catchUp() {
    if (this.#following) return;
    this.#setLive(true);
    // A colleague who has the conversation is not "working", and the user may write on meanwhile.
    if (!this.run.handed_over) {
      this.run = { ...this.run, status: "running", requests: [] };
      fill(this.#footer, h("div.meta", spinner(), t("Working…")));
      this.#put(this.#footer, AWAITED);
      this.#awaitNews();
    }
    try {
      this.run = await follow(this.run.id, this.#after, this.#options.signal, (event) => {
        this.#awaitNews();
        this.#take(event);
      });
      this.#after = this.run.seq;
    } catch (error) {
      if (this.#options.signal.aborted) return;
      this.run = { ...this.run, status: "failed", reason: error.message };
    }
    this.#setLive(false);
    this.#conclude(true);
    this.#options.onRest();
  }

  /** The user has gone on to something else. */
  overtake() {
    if (!this.run.can_retry || this.#following) return;
    this.run = { ...this.run, can_retry: false };
    this.#conclude();
  }

  #setLive(isLive) {
    this.#following = isLive;
    clearTimeout(this.#slow);
    for (const { element } of this.#steps.values()) element.classList.toggle("live", isLive);
  }

  #awaitNews() {
    clearTimeout(this.#slow);
    this.#footer.querySelector(".hint")?.remove();
    const hint = t("This is taking longer than usual. It goes on even if you leave this page.");
    this.#slow = setTimeout(() => this.#footer.append(h("p.hint", hint)), SLOW_SECONDS * 1000);
  }

  #put(element, at, about = () => t("About: {title}", this.run)) {
    this.#options.put(element, at, this, about);
  }

  /** Its own entries keep their order, even if the clocks of those who wrote them differ. */
  #timeOf(event) {
    return (this.#clock = Math.max(this.#clock, event.at));
  }

  #take(event) {
    if (event.kind === "step") return this.#step(event);
    const { app } = this.#options.me;
    const draft = this.#drafts.get(event.path) ?? { element: blankMessage(event, app), text: "" };
    if (event.kind === "text") {
      draft.text = (event.reset ? "" : draft.text) + event.text;
      draft.redraw ??= oncePerFrame(
        () => draft.isWhole || fill(draft.element.querySelector(".content"), prose(draft.text)),
      );
      if (!this.#drafts.has(event.path)) this.#put(draft.element, WRITING);
      this.#drafts.set(event.path, draft);
      return draft.redraw();
    }
    this.#drafts.delete(event.path);
    draft.isWhole = true;
    this.#lastText = event.text;
    if (event.by && event.role !== "user") this.#colleague = event.by;
    for (const { id } of event.files ?? []) this.#sent.add(id);
    fillMessage(draft.element, event, app, this.run.id);
    this.#put(draft.element, this.#timeOf(event), event.role === "user" || event.by ? () => null : undefined);
  }

  #step(event) {
    if (!this.#steps.has(event.path)) {
      if (this.#steps.size > MOST_STEPS) return;
      const depth = [...this.#steps.keys()].filter((path) => event.path.startsWith(`${path}/`)).length;
      const element = h("details.call", { "--depth": depth, class: this.#following && "live" });
      this.#steps.set(event.path, { element, isCut: this.#steps.size === MOST_STEPS });
      this.#put(element, this.#timeOf(event), null);
    }
    const step = Object.assign(
      this.#steps.get(event.path),
      Object.fromEntries(Object.entries(event).filter(([, part]) => part != null)),
    );
    if (step.isCut)
      return fill(
        step.element,
        h("summary", h("a", { href: href("run", { id: this.run.id }) }, t("See all steps"))),
      );
    const parts = [
      [t("Input"), step.input],
      [t("Output"), step.output],
      [t("Error"), step.status === "failed" ? step.error : null],
    ];
    const state = { finished: icon("check"), failed: icon("warning") }[step.status] ?? [
      spinner(),
      h("span.paused", icon("clock")),
    ];
    fill(
      step.element,
      h(
        "summary",
        { "data-type": step.type },
        stepIcon(step.type),
        h("span.name", step.name),
        h("span.grow.clip.muted", oneLine(step.input)),
        h("span.state", { class: step.status }, state),
      ),
      h(
        "div.stack",
        parts.map(([title, value]) => value != null && section(title, exact(value))),
        h("a", { href: href("run", { id: this.run.id, step: step.path }) }, t("Open this step")),
      ),
    );
  }

  #conclude(isFresh = false) {
    for (const draft of this.#drafts.values()) draft.element.remove();
    this.#drafts.clear();
    const { run } = this;
    const reads = this.#options.me.can.includes("read");
    const questions = run.requests.filter((request) => request.for_user);
    for (const { title, path, created_at: at } of questions) {
      if (title !== this.#lastText) this.#take({ kind: "message", role: "assistant", path, text: title, at });
    }
    this.#drawReceipts();
    if (!run.handed_over) this.#colleague = null;
    const [files, standing] = [h("div.line.problem"), h("div.problem")];
    const sentence = run.status === "waiting" && waitSentence(run, this.#colleague);
    fill(
      this.#footer,
      questions.slice(0, 1).map((question) => this.#choices(question)),
      sentence &&
        h(
          "div.notice.info",
          { role: "status" },
          icon(run.handed_over ? "person" : "clock"),
          h("div", sentence),
        ),
      ["failed", "stopped", "cancelled"].includes(run.status) && this.#ending(),
      run.requests.filter((request) => !request.for_user).map(requestLink),
      standing,
      files,
      reads &&
        h(
          "div.meta",
          run.usage?.model_calls > 0 &&
            h("span", t("Model calls: {count}", { count: run.usage.model_calls })),
          run.usage?.cost > 0 && h("span", cost(run.usage.cost)),
          h("a", { href: href("run", { id: run.id }) }, t("View run")),
        ),
    );
    const about = () => (run.status === "done" ? null : t("About: {title}", questions[0] ?? run));
    const awaited = run.status === "waiting" && (questions.length ? ASKED : AWAITED);
    this.#put(this.#footer, awaited || Math.max(this.#clock, run.updated_at), about);

    // An old turn's files are asked for only when it scrolls into view.
    const list = () => {
      artifactChips(run.id, this.#sent).then((chips) => fill(files, chips), complain);
      if (run.state) this.#caseCard().then((card) => fill(standing, card), complain);
    };
    if (isFresh) return list();
    const seen = new IntersectionObserver(
      (entries) => entries.some((entry) => entry.isIntersecting) && (seen.disconnect(), list()),
    );
    seen.observe(this.#footer);
  }

  #drawReceipts() {
    for (const old of this.#receipts) old.remove();
    const shown = this.run.effects.filter((effect) => hasReceipt(this.run, effect));
    const isTelling = (effect, index) => effect.status !== "done" || index >= shown.length - MOST_RECEIPTS;
    this.#receipts = shown.filter(isTelling).map((effect) => {
      const element = h("div.made", receipt(effect));
      this.#put(element, effect.time);
      return element;
    });
  }

  /** Each button answers this question and no other, however late it is pressed. */
  #choices({ id, kind, title, schema, can_answer: canAnswer }) {
    const choices = kind === "confirmation" ? [t("Yes"), t("No")] : (schema.enum ?? []);
    if (!choices.length || !canAnswer) return null;
    const question = h("span", { id: newId(), hidden: true }, title);
    const group = h("fieldset.line", { "aria-label": title }, question);
    async function answer(choice) {
      group.disabled = true;
      await this.#options.reply(choice, id).catch(complain);
      group.disabled = false;
    }
    for (const [index, choice] of choices.entries()) {
      const look = kind === "confirmation" && !index ? "primary" : "";
      group.appendChild(button(oneLine(choice), () => answer.call(this, choice), look));
      group.lastChild.setAttribute("aria-describedby", question.id);
    }
    return group;
  }

  #ending() {
    const { run } = this;
    const retry = ({ currentTarget }) => {
      currentTarget.disabled = true;
      post(runPath(run.id, "/retry"))
        .catch(complain)
        .finally(() => this.#options.adopt(run));
    };
    return notice(
      run.status === "cancelled" ? "warn" : "bad",
      endSentences(run).map((sentence) => h("p", sentence)),
      run.status !== "cancelled" && technical(run.reason),
      run.can_retry && button(t("Retry"), retry, "small"),
    );
  }

  async #caseCard() {
    const found = await get(`cases/${encodeURIComponent(this.run.id)}`, {}, this.#options.signal);
    const buttons = eventButtons(found, () => this.#options.adopt(this.run));
    return h(
      "div.card.section.standing",
      h("div.line", badge(found.run.state, found.run.status === "done" ? "" : "accent")),
      h("details.folded", h("summary", t("Fields")), fields(found.data)),
      buttons.length > 0 && h("div.actions", buttons),
    );
  }
}
