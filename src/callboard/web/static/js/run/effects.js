// What a run has done to the world.

import { h } from "../ui/dom.js";
import { oneLine, time } from "../ui/format.js";
import { t } from "../ui/language.js";
import { badge, notice } from "../ui/widgets.js";

const MOST_LISTED = 12;

function effectBadge(status) {
  const [label, tone] = {
    waiting: [t("Waiting"), "warn"],
    running: [t("Running"), "info"],
    in_doubt: [t("May have happened"), "bad"],
    done: [t("Done"), "good"],
    failed: [t("Failed"), "bad"],
    declined: [t("Not made")],
    undone: [t("Undone")],
    possible: [t("May still happen"), "warn"],
  }[status];
  return badge(label, tone);
}

/** Each has a `tool`, and may have the rest of what the API gives of an effect. */
export function effectList(effects) {
  const listed = effects
    .slice(0, MOST_LISTED)
    .map(({ tool, arguments: given, status, result, error, time: at }) =>
      h(
        "li",
        h("span.mono", given == null ? tool : `${tool}(${oneLine(given, 100)})`),
        status && [" ", effectBadge(status)],
        at && [" ", h("span.muted.small-print", time(at))],
        (error ?? result) != null && h("div.muted.small-print", oneLine(error ?? result, 300)),
      ),
    );
  const rest = effects.length - listed.length;
  return h("ul.effects", listed, rest > 0 && h("li", t("and {count} more", { count: rest })));
}

/** A run that did not finish has no answer to tell of them. */
export function effectsNotice({ status, effects }) {
  const made = effects.filter((effect) => !["waiting", "declined"].includes(effect.status));
  return (
    ["failed", "stopped", "cancelled"].includes(status) &&
    made.length > 0 &&
    notice("warn", h("strong", t("Before it ended:")), effectList(made.toReversed()))
  );
}
