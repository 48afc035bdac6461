// Going on with a run that failed or stopped, once it is clear what that will do.

import { h } from "../ui/dom.js";
import { labelled } from "../ui/fields.js";
import { number } from "../ui/format.js";
import { t } from "../ui/language.js";
import { actionForm, button, dialog, notice } from "../ui/widgets.js";
import { effectList } from "./effects.js";

/** `resume(body)` sends it. */
export function resumeDialog(run, resume) {
  const raised = run.effects.filter((effect) => effect.status === "failed");
  const cutOff = run.effects.filter((effect) => effect.status === "in_doubt");
  const limits = run.status === "stopped" && budgetForm(run);
  const content = [
    h("p", t("It goes on from where it ended. Steps that have finished are not taken again.")),
    run.cause === "limit" &&
      notice(
        "warn",
        t(
          "This limit is set in the code, and not in the run's budget. Change it there first, or the run will stop again.",
        ),
      ),
    ["blocked", "rejected", "expired"].includes(run.cause) &&
      notice(
        "warn",
        t("A refusal stands, so the run is likely to end in the same way. A fork can ask again."),
      ),
    raised.length > 0 &&
      notice(
        "warn",
        h("strong", t("These raised an error, and may have taken effect:")),
        effectList(raised),
        h(
          "p",
          t("Resume does not call the one that ended the run again. It asks in the inbox what became of it."),
        ),
      ),
    cutOff.length > 0 &&
      notice(
        "warn",
        h("strong", t("These were cut off, and may have taken effect:")),
        effectList(cutOff),
        h("p", t("They are never simply called again. The inbox will ask what became of them.")),
      ),
    limits && limits.element,
  ];
  const again = raised.length > 0 && h("button.button.danger", t("Resume, and call it again"));
  dialog(t("Resume this run?"), (close) =>
    actionForm(
      (pressed) => resume({ retry: pressed === again, ...(limits && { budget: limits.read() }) }).then(close),
      content,
      [h("button.button.primary", t("Resume")), again, button(t("Cancel"), close)],
    ),
  );
}

/** A limit that has been reached is offered doubled. */
function budgetForm({ budget, usage, seconds, cause }) {
  const tokens =
    usage.input_tokens === null || usage.output_tokens === null
      ? null
      : usage.input_tokens + usage.output_tokens;
  const kinds = {
    model_calls: [t("Model calls"), usage.model_calls, 1],
    tool_calls: [t("Tool calls"), usage.tool_calls, 1],
    tokens: [t("Tokens"), tokens, 1],
    cost: [t("Cost, in US dollars"), usage.cost, "any"],
    seconds: [t("Seconds of work"), seconds, "any"],
  };
  const isUnset = cause === "budget" && Object.values(budget).every((limit) => limit === null); // an agent's turns ran out
  const inputs = Object.entries(kinds).map(([name, [label, used, step]]) => {
    const limit = isUnset && name === "model_calls" ? used : budget[name];
    const isReached = limit !== null && used !== null && used + (name === "model_calls") >= limit; // one may be kept back
    const value = isReached ? Number((2 * Math.max(limit, used) || 10).toPrecision(3)) : (limit ?? "");
    const input = h("input", { type: "number", min: 0, step, value, placeholder: t("No limit") });
    return [name, input, labelled(input, { label, hint: t("Used: {used}", { used: number(used) }) })];
  });
  return {
    element: h(
      "fieldset.fields.limits",
      h("legend", t("Budget for the whole run")),
      inputs.map(([, , field]) => field),
    ),
    read: () =>
      Object.fromEntries(inputs.map(([name, input]) => [name, input.value ? Number(input.value) : null])),
  };
}
