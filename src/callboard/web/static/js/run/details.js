// All that the journal holds about one step.

import { h } from "../ui/dom.js";
import { cost, dateTime, duration, number, tokens } from "../ui/format.js";
import { icon, stepIcon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { exact, fields } from "../ui/value.js";
import { button, notice, section, stats, statusBadge } from "../ui/widgets.js";
import { forkDialog } from "./fork.js";

export function stepDetails(me, runId, step) {
  const { usage, prompt } = step;
  const part = (title, value) => value != null && section(title, exact(value));
  const forks = me.can.includes("manage") && step.editable.length > 0;
  return [
    h(
      "div.section",
      h(
        "div.line",
        stepIcon(step.type),
        h("h2.grow.clip", step.name),
        statusBadge(step.status),
        forks && button([icon("fork"), t("Fork")], () => forkDialog(runId, step), "small"),
      ),
      h("div.meta", h("span.mono", step.path), h("span", dateTime(step.began))),
    ),
    stats([
      step.model ? [t("Model"), step.model] : [t("Type"), step.type],
      step.seconds != null && [t("Time"), duration(step.seconds)],
      usage && [t("Tokens in → out"), tokens(usage)],
      usage?.cached_tokens > 0 && [t("Cached"), number(usage.cached_tokens)],
      usage && [t("Cost"), cost(usage.cost)],
    ]),
    step.rule && notice("warn", h("strong", t("Refused by a rule:")), " ", step.rule),
    step.error && notice("bad", step.error),
    part(t("Input"), step.input),
    step.requests.map(requestDetails),
    part(t("Thought"), step.thought || null),
    step.reply ? section(t("Reply"), message(step.reply)) : part(t("Output"), step.output),
    prompt && section(t("Prompt"), promptDetails(prompt)),
  ];
}

function requestDetails({ title, answer }) {
  const given = answer && {
    [t("Answer")]: answer.value,
    ...(answer.by && { [t("By")]: answer.by }),
    ...(answer.reason && { [t("Reason")]: answer.reason }),
    [t("When")]: dateTime(answer.at),
  };
  return section(
    t("Request"),
    h("div.card.section", exact(title, "div.text"), given ? fields(given) : h("p.muted", t("Not answered"))),
  );
}

function message({ role, text, calls = [], files = [] }) {
  const written = calls.map((call) => `${call.name}(${JSON.stringify(call.arguments, null, 2)})`);
  return h(
    "div.prompt-part",
    h("div.role", role),
    exact([text, ...files.map((name) => `[${name}]`), ...written].filter(Boolean).join("\n")),
  );
}

function promptDetails({ system, messages, tools, output_schema: schema }) {
  const folded = (title, ...content) => h("details.folded", h("summary", title), h("div.section", content));
  return [
    system && message({ role: "system", text: system }),
    messages.map(message),
    tools.map((tool) =>
      folded(
        [icon("tool"), h("span.mono", tool.name)],
        h("p.text", tool.description),
        exact(tool.parameters),
      ),
    ),
    schema && folded(t("Output schema"), exact(schema)),
  ];
}
