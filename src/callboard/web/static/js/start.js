import { encodeFile, poster } from "./net/api.js";
import { h } from "./ui/dom.js";
import { labelled } from "./ui/fields.js";
import { schemaForm } from "./ui/form.js";
import { t } from "./ui/language.js";
import { actionForm, button, dialog } from "./ui/widgets.js";

/** Asks for the input of an app that takes fields, and starts a run with it. */
export function startDialog(title, app, session, onStarted) {
  const input = schemaForm(app.input_schema ?? {}, undefined, { label: t("Input") });
  const files = h("input", { type: "file", multiple: true });
  const post = poster();
  dialog(title, (close) => {
    async function start() {
      const run = await post("runs", {
        input: input.read() ?? null,
        session,
        files: await Promise.all([...files.files].map(encodeFile)),
      });
      close();
      onStarted(run);
    }
    const content = [input.element, labelled(files, { label: t("Files"), required: false })];
    return actionForm(start, content, [h("button.button.primary", t("Start")), button(t("Cancel"), close)]);
  });
}
