import { h } from "../ui/dom.js";
import { cost, number, tokens } from "../ui/format.js";
import { t } from "../ui/language.js";
import { empty, section, table } from "../ui/widgets.js";

const SUMMED = ["model_calls", "input_tokens", "output_tokens", "cost"];

export function costTables(costs) {
  if (!costs.length)
    return empty(
      "model",
      t("No model calls"),
      t("Tokens and cost appear here once a model has been called."),
    );
  const unknown = costs.some(({ usage }) => usage.cost === null);
  return h(
    "div.stack",
    h(
      "div.columns",
      section(t("By agent"), costTable(costs, "agent", t("Agent"))),
      section(t("By model"), costTable(costs, "model", t("Model"))),
    ),
    unknown && h("p.hint", t("A dash means that a price or a count is unknown.")),
  );
}

function costTable(costs, key, heading) {
  const sums = new Map();
  for (const { [key]: name, usage } of costs) {
    const sum = sums.get(name) ?? { name };
    for (const part of SUMMED)
      sum[part] = sum[part] === null || usage[part] === null ? null : (sum[part] ?? 0) + usage[part];
    sums.set(name, sum);
  }
  const priced = [...sums.values()].every((sum) => sum.cost > 0);
  const weight = (sum) => (priced ? sum.cost : sum.input_tokens + sum.output_tokens);
  const rows = [...sums.values()].sort((a, b) => weight(b) - weight(a));
  const total = rows.reduce((all, sum) => all + weight(sum), 0) || 1;
  const columns = [
    [
      heading,
      (sum) => [h("div.clip", sum.name), h("div.share", { "--share": `${(100 * weight(sum)) / total}%` })],
      "main",
    ],
    [t("Calls"), (sum) => number(sum.model_calls), "right"],
    [t("Tokens in → out"), tokens, "right"],
    [t("Cost"), (sum) => cost(sum.cost), "right"],
  ];
  return table(columns, rows);
}
