// What someone who decides has to know: the conversation, what has been done, and what others have said.

import { blankMessage, fillMessage } from "../chat/message.js";
import { get } from "../net/api.js";
import { href } from "../routes.js";
import { effectList } from "../run/effects.js";
import { h } from "../ui/dom.js";
import { oneLine, time } from "../ui/format.js";
import { isObject, same } from "../ui/json.js";
import { t } from "../ui/language.js";
import { fields } from "../ui/value.js";
import { badge, notice, section } from "../ui/widgets.js";
import { stepOf, titleOf } from "./summary.js";

const RUNS_A_PAGE = 20;

/** A session's messages in the order of time, and its effects. `pages` counts back from the latest runs. */
export async function readSession(session, pages, signal) {
  const query = { session, steps: false, sort: "updated", limit: RUNS_A_PAGE };
  let [items, next] = [[], null];
  do {
    const page = await get("history", { ...query, cursor: next }, signal);
    [items, next] = [[...page.items.toReversed(), ...items], page.next];
  } while (--pages > 0 && next);
  const own = items.filter(({ run }) => !run.parent);
  const messages = own.flatMap(({ run, events }) => events.map((event) => ({ ...event, run: run.id })));
  const effects = own.flatMap(({ run }) => run.effects.map((effect) => ({ ...effect, run: run.id })));
  return {
    messages: messages.sort((a, b) => a.at - b.at),
    effects: effects.sort((a, b) => b.time - a.time),
    hasMore: Boolean(next),
  };
}

export const messageList = (messages, app) =>
  messages.map((event) => fillMessage(blankMessage(event, app), event, app, event.run));

export function effectsSection(effects, request) {
  const others = effects.filter((effect) => effect.run !== request.run_id || effect.path !== stepOf(request));
  return (
    others.length > 0 && section(t("Other actions in this conversation"), h("div.card", effectList(others)))
  );
}

export const forkNotice = ({ forked_from: origin }) =>
  origin &&
  notice(
    "warn",
    h("strong", t("This is a fork, and what you approve really happens.")),
    " ",
    t("The original run may have done it already."),
    " ",
    h("a", { href: href("run", { id: origin, tab: "result" }) }, t("See the original")),
  );

export const saidSince = ({ said_since: said }) =>
  said?.length > 0 &&
  notice(
    "bad",
    h("strong", t("Since this was asked, the customer has said:")),
    said.map((text) =>
      h("p.text", text.replace(/\[Attached: (.*), [^,\n]*, artifact \w+\]/g, "📎 $1").trim()),
    ),
  );

const isEdit = (value) => isObject(value) && "edit" in value;

function verdictBadge({ kind, value, expired }) {
  if (expired) return badge(t("Expired"), "warn");
  if (kind === "hand_over") return badge(t("Handed back"), "info");
  if (["approval", "correction"].includes(kind) && typeof value === "boolean")
    return value ? badge(t("Approved"), "good") : badge(t("Rejected"), "bad");
  return isEdit(value) ? badge(t("Approved as edited"), "warn") : badge(t("Answered"), "info");
}

/** Of an edit, only what it changed. */
function answerShown({ value, payload }) {
  if (value == null || value === "" || typeof value === "boolean") return null;
  if (!isEdit(value)) return fields(value);
  const before = payload?.arguments ?? payload?.proposal ?? payload?.draft;
  if (!isObject(before) || !isObject(value.edit)) return fields(value.edit);
  const changed = Object.entries(value.edit).filter(([name, part]) => !same(part, before[name]));
  const shown = ([name, part]) => [name, `${oneLine(before[name])} → ${oneLine(part, 400)}`];
  return changed.length > 0 && fields(Object.fromEntries(changed.map(shown)));
}

const decisionRow = (decision, title) =>
  h(
    "li",
    h("div.line", verdictBadge(decision), h("strong", decision.by), h("span.meta", time(decision.at))),
    title && h("div.muted.clip", title),
    answerShown(decision),
    decision.reason && h("p.text", decision.reason),
  );

export const votesSection = ({ kind, votes }) =>
  votes &&
  section(
    t("Votes: {need} of {of} must agree", votes),
    votes.cast.length
      ? h(
          "ol.trail",
          votes.cast.map((vote) =>
            decisionRow(
              { ...vote, kind, by: vote.by ?? vote.assignee, expired: !vote.by && vote.value == null },
              vote.by && vote.by !== vote.assignee && vote.assignee,
            ),
          ),
        )
      : h("p.muted", t("Nobody has voted yet.")),
  );

export function decisionsSection({ decisions, request }) {
  const isVote = ({ at }) => request.votes?.cast.some((vote) => vote.at === at);
  const rows = decisions.filter((one) => !isVote(one)).map((one) => decisionRow(one, oneLine(titleOf(one))));
  return rows.length > 0 && section(t("Other decisions in this run"), h("ol.trail", rows));
}

export function passingsNotice(passings) {
  const sentence = (one) => {
    const names = {
      by: one.by ?? t("Someone"),
      was: one.was ?? t("anyone"),
      assignee: one.assignee ?? t("anyone"),
    };
    if (one.how === "reminded") return t("It was overdue, so {assignee} was reminded.", names);
    if (one.how === "escalated")
      return t("It was overdue with {was}, so it was escalated to {assignee}.", names);
    return one.by === one.assignee ? t("{by} took it.", names) : t("{by} passed it to {assignee}.", names);
  };
  const latest = passings.filter(
    (one, index) => one.how !== "reminded" || passings[index + 1]?.how !== "reminded",
  );
  return latest.map((one) =>
    h("p.passing", { role: "status" }, sentence(one), " ", one.reason, " ", h("span.muted", time(one.at))),
  );
}

/** How a request that is no longer open came to its end, and by whom. */
export function closure({ status, answer, run }) {
  if (status === "withdrawn")
    return [
      h("strong", t("This request was withdrawn")),
      h("p", run.status === "cancelled" ? t("Its run was cancelled.") : t("Its run has ended or moved on.")),
    ];
  const names = { by: answer.by ?? t("Someone") };
  const words =
    status === "expired"
      ? answer.expired === "default"
        ? t("This request expired, and was given its default answer")
        : t("This request expired with no answer")
      : answer.kind === "hand_over"
        ? t("{by} handed the conversation back", names)
        : !["approval", "correction"].includes(answer.kind)
          ? t("{by} answered this request", names)
          : answer.value === false
            ? t("{by} rejected this request", names)
            : t("{by} approved this request", names);
  return [
    h("div.line", h("strong", words), h("span.meta", time(answer.at))),
    answerShown(answer),
    answer.reason && h("p.text", answer.reason),
  ];
}
