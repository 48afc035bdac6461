// How a run stands, in sentences for its user: what has happened, what was done, and what comes next.

import { h } from "../ui/dom.js";
import { dateTime, oneLine, time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { t } from "../ui/language.js";

export const causeOf = ({ cause }) =>
  ({
    model: t("The assistant could not answer, so this was not finished."),
    blocked: t("This is not something that can be done here."),
    rejected: t("This was declined, so it went no further."),
    expired: t("Nobody answered in time, so this went no further."),
    budget: t("This reached its limit before it was finished."),
    limit: t("This reached its limit before it was finished."),
  })[cause] ?? t("Something went wrong, so this was not finished.");

export function waitSentence(run, colleague) {
  return {
    staff: t("A colleague has to look at this first. The outcome will appear here, and you need not stay."),
    colleague: colleague
      ? t("You are talking with {name}.", { name: colleague })
      : t("A colleague is being fetched. They will see what you write here."),
    event: t("This is being dealt with. Any news will appear here."),
    timer: t("This will go on by itself on {time}.", { time: dateTime(run.due_at ?? 0) }),
    other: t("This is waiting for something else to finish, and will then go on by itself."),
  }[run.waits_for];
}

export function endSentences(run) {
  const has = (...statuses) => run.effects.some((effect) => statuses.includes(effect.status));
  const isUnsure = has("in_doubt", "failed", "running");
  const done = isUnsure
    ? t("An action above may or may not have gone through. Please ask us before you try again.")
    : has("done")
      ? t("What is marked as done above stays done.")
      : has("undone")
        ? t("What had been done was taken back.")
        : t("No action was taken.");
  const next = run.can_retry
    ? t("You can try again: nothing will be done twice.")
    : !isUnsure && !run.state && t("You can send another message.");
  return [run.status === "cancelled" ? t("This was cancelled.") : causeOf(run), done, next].filter(Boolean);
}

const RECEIPTS = { done: ["check", "good"], undone: ["back", ""], in_doubt: ["warning", "warn"] };

/** A model that was told of a failure has answered for it, if the run got as far as an answer. */
export const hasReceipt = (run, { status }) =>
  status in RECEIPTS || (status === "failed" && !["done", "waiting"].includes(run.status));

/** From the record of the effect, and never from what a model says of it. */
export function receipt({ tool, status, time: at, confirmed, arguments: given }) {
  const [picture, tone] = RECEIPTS[status] ?? RECEIPTS.in_doubt;
  const action = tool.replaceAll("_", " ");
  const words =
    { done: t("Done: {action}", { action }), undone: t("Taken back: {action}", { action }) }[status] ??
    t("May or may not have gone through: {action}", { action });
  return h(
    "div.receipt",
    { class: tone },
    icon(picture),
    h(
      "div.grow",
      h("strong", words),
      confirmed
        ? h("div.muted", t("Confirmed: {question}", { question: oneLine(confirmed, 300) }))
        : given != null && h("div.muted.clip", oneLine(given)),
    ),
    h("span.meta", time(at)),
  );
}
