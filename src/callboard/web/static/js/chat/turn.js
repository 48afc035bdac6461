// One run in a conversation: what was said, and the steps taken in between.

import { requestLink } from "../inbox/summary.js";
import { follow } from "../net/live.js";
import { href } from "../routes.js";
import { artifactChips, placePictures } from "../run/artifacts.js";
import { effectsNotice } from "../run/effects.js";
import { fill, h, oncePerFrame } from "../ui/dom.js";
import { cost, oneLine } from "../ui/format.js";
import { icon, stepIcon } from "../ui/icons.js";
import { structured } from "../ui/json.js";
import { t } from "../ui/language.js";
import { exact, fields, prose } from "../ui/value.js";
import { button, complain, notice, section, spinner, statusBadge } from "../ui/widgets.js";

const MOST_STEPS = 60;

export class Turn {
  #messages = new Map();
  #steps = new Map();
  #body = h("div.said");
  #footer = h("div.said.outcome");
  #following = false;
  #lastText = null;
  #after;
  #options;
  element = h("div.said", this.#body, this.#footer);

  /** `events` is the run's past; without it, all is still to be streamed. */
  constructor(run, events, options) {
    this.run = run;
    this.#options = options;
    this.#after = events ? run.seq : 0;
    events?.forEach((event) => this.#take(event));
    if (events && run.status === "running") this.catchUp();
    else if (events) this.#conclude();
  }

  async catchUp() {
    if (this.#following) return;
    this.#following = true;
    this.run = { ...this.run, status: "running", requests: [] };
    this.element.ariaBusy = "true";
    fill(this.#footer, h("div.meta", spinner(), t("Working…")));
    try {
      this.run = await follow(this.run.id, this.#after, this.#options.signal, (event) => this.#take(event));
      this.#after = this.run.seq;
    } catch (error) {
      if (this.#options.signal.aborted) return;
      this.run = { ...this.run, status: "failed", reason: error.message };
    }
    this.#following = false;
    this.element.ariaBusy = "false";
    this.#conclude(true);
    this.#options.onRest();
  }

  #take(event) {
    if (event.kind === "step") return this.#step(event);
    const message = this.#messages.get(event.path) ?? this.#newMessage(event);
    message.isDraft = event.kind === "text";
    if (message.isDraft) {
      message.text = (event.reset ? "" : message.text) + event.text;
      return message.redraw();
    }
    this.#messages.delete(event.path);
    this.#lastText = event.text;
    const value = event.value ?? event.text;
    fill(
      message.content,
      event.role !== "user"
        ? prose(value)
        : fields(this.#options.me.app.input_schema ? structured(value) : value),
    );
    placePictures(message.content, this.run.id).catch(complain);
  }

  #newMessage({ path, role, agent, by }) {
    const content = h("div.content");
    const speaker = by
      ? h("div.speaker", h("span.avatar", icon("person")), t("{by} (staff)", { by }))
      : role !== "user" &&
        h("div.speaker", h("span.avatar", icon("agent")), agent ?? this.#options.me.app.name);
    const message = {
      content,
      text: "",
      element: h("div.message", { class: by ? "assistant" : (role ?? "assistant") }, speaker, content),
    };
    message.redraw = oncePerFrame(() => message.isDraft && fill(content, prose(message.text)));
    this.#body.append(message.element);
    this.#messages.set(path, message);
    return message;
  }

  #step(event) {
    if (!this.#steps.has(event.path)) {
      if (this.#steps.size > MOST_STEPS) return;
      if (!this.#body.lastChild?.matches(".activity")) this.#body.append(h("div.activity"));
      const depth = [...this.#steps.keys()].filter((path) => event.path.startsWith(`${path}/`)).length;
      const element = this.#body.lastChild.appendChild(h("details.call", { "--depth": depth }));
      this.#steps.set(event.path, { element, isCut: this.#steps.size === MOST_STEPS });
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
    for (const draft of this.#messages.values()) draft.element.remove();
    this.#messages.clear();
    const { run } = this;
    const reads = this.#options.me.can.includes("read");
    const questions = run.requests.filter((request) => request.for_user);
    for (const { title, path } of questions) {
      if (title !== this.#lastText) this.#take({ kind: "message", role: "assistant", path, text: title });
    }
    const choices = questions.flatMap(({ schema }) => schema.enum ?? []);
    const files = h("div.line.problem");
    fill(
      this.#footer,
      choices.length > 0 &&
        h(
          "div.line",
          choices.map((choice) => button(oneLine(choice), () => this.#options.reply(choice))),
        ),
      run.requests.filter((request) => !request.for_user).map(requestLink),
      run.reason && run.status !== "cancelled" && notice("bad", run.reason),
      effectsNotice(run),
      files,
      h(
        "div.meta",
        run.status !== "done" && !questions.length && statusBadge(run.status),
        run.state && h("span.mono", run.state),
        run.usage?.model_calls > 0 && h("span", t("Model calls: {count}", { count: run.usage.model_calls })),
        run.usage?.cost > 0 && h("span", cost(run.usage.cost)),
        reads && h("a", { href: href("run", { id: run.id }) }, t("View run")),
      ),
    );
    // An old turn's files are asked for only when it scrolls into view.
    const list = () => artifactChips(run.id).then((chips) => fill(files, chips), complain);
    if (isFresh) return list();
    const seen = new IntersectionObserver(
      (entries) => entries.some((entry) => entry.isIntersecting) && (seen.disconnect(), list()),
    );
    seen.observe(this.#footer);
  }
}
