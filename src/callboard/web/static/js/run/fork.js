import { get, poster, runPath } from "../net/api.js";
import { go } from "../routes.js";
import { fill, h } from "../ui/dom.js";
import { schemaForm } from "../ui/form.js";
import { t } from "../ui/language.js";
import { guess } from "../ui/schema.js";
import { actionForm, button, dialog, notice, show } from "../ui/widgets.js";
import { effectList } from "./effects.js";

export function forkDialog(runId, step) {
  const labels = {
    "": t("Do this step again"),
    input: t("Edit its input"),
    output: t("Replace its output"),
    answer: t("Give another answer"),
  };
  const post = poster();
  const fork = (body) => post(runPath(runId, "/fork"), { path: step.path, ...body });
  const [editor, warning] = [h("div.problem"), h("div")];
  const submit = h("button.button.primary", t("Fork as a new run"));
  let [edited, form, forms] = [null, null, null];

  function choose(name) {
    [edited, form] = [name, null];
    fill(editor);
    submit.disabled = true; // until the warning has been shown
    show(warning, async () => {
      const recorded = name && (forms ??= await get(runPath(runId, "/fork"), { path: step.path }))[name];
      if (edited !== name) return null;
      const value = recorded?.value ?? undefined;
      if (recorded) {
        const label = { input: t("Input"), output: t("Output"), answer: t("Answer") }[name];
        form = schemaForm(Object.keys(recorded.schema).length ? recorded.schema : guess(value), value, {
          label,
        });
        fill(editor, form.element);
      }
      // Only a new output keeps the step itself from running again. The recorded one stands in for it.
      const asIs = () => fork({ dry_run: true });
      const isReplaced = name === "output" && value !== undefined;
      const { repeats } = await (isReplaced ? fork({ dry_run: true, output: value }).catch(asIs) : asIs());
      if (edited === name) submit.disabled = false;
      return repeatsNotice(repeats);
    });
  }

  async function create() {
    const { run } = await fork(form ? { [edited]: form.read() ?? null } : {});
    go("run", { id: run.id });
  }

  const option = (name) =>
    h(
      "label.choice",
      h("input", { type: "radio", name: "edit", checked: !name, onchange: () => choose(name) }),
      labels[name],
    );
  const choices = h(
    "div.choices",
    { role: "radiogroup", "aria-label": t("What to change") },
    ["", ...step.editable].map(option),
  );
  const about = h(
    "p.muted",
    t("The new run keeps everything before this step, and goes on from here. This run stays as it is."),
  );
  choose("");
  dialog(t("Fork from {name}", step), (close) =>
    actionForm(create, [about, choices, editor, warning], [submit, button(t("Cancel"), close)]),
  );
}

function repeatsNotice(repeats) {
  if (!repeats.length) return h("p.muted", t("No function with effects ran from this step on."));
  return notice(
    "warn",
    h("strong", t("These effects may happen again:")),
    effectList(repeats.map(({ name, input, status }) => ({ tool: name, arguments: input, status }))),
  );
}
