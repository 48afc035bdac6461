import { encodeFile, poster } from "./net/api.js";
import { h } from "./ui/dom.js";
import { labelled } from "./ui/fields.js";
import { schemaForm } from "./ui/form.js";
import { t } from "./ui/language.js";
import { actionForm, button, dialog } from "./ui/widgets.js";

/** "one" for a field of a case that takes a file, and "many" for one that takes a list of them. */
function holdsFiles(name, given) {
  const schema = given.anyOf?.[1]?.type === "null" ? given.anyOf[0] : given;
  if (schema.title === "file") return "one";
  return schema.items?.title === "file" || (name === "files" && !Object.keys(schema).length) ? "many" : null;
}

/** A form with a picker for each field that takes files. `read()` resolves to {value, files}. */
export function formWithFiles(schema, label) {
  const all = Object.entries(schema.properties ?? {});
  const pickers = all
    .filter((field) => holdsFiles(...field))
    .map(([name, part]) => {
      const [multiple, required] = [
        holdsFiles(name, part) === "many",
        schema.required?.includes(name) ?? false,
      ];
      return { name, required, input: h("input", { type: "file", multiple, required }) };
    });
  const properties = Object.fromEntries(all.filter((field) => !holdsFiles(...field)));
  const isBare = pickers.length > 0 && pickers.length === all.length;
  const form =
    !isBare && schemaForm(pickers.length ? { ...schema, properties } : schema, undefined, { label });

  async function read() {
    // The server fills those fields in order, and a list takes all the rest.
    const chosen = pickers.filter(({ input }) => input.files.length);
    const before = pickers.slice(0, Math.max(0, pickers.indexOf(chosen.at(-1))));
    const gap = before.find(({ input }) => !input.files.length || input.multiple);
    if (gap)
      throw new Error(
        t("Files go into their fields in order, so a later field needs {name} to have just one.", gap),
      );
    const files = await Promise.all(chosen.flatMap(({ input }) => [...input.files]).map(encodeFile));
    return { value: form ? form.read() : {}, files };
  }

  const element = [
    form && form.element,
    pickers.map((one) => labelled(one.input, { ...one, label: one.name })),
  ];
  return { element, read, hasPickers: pickers.length > 0 };
}

/** Asks for the input of an app that takes fields, and starts a run with it. */
export function startDialog(title, app, session, onStarted) {
  const form = formWithFiles(app.input_schema ?? {}, t("Input"));
  const loose = h("input", { type: "file", multiple: true });
  const post = poster();
  dialog(title, (close) => {
    async function start() {
      const { value, files } = await form.read();
      files.push(...(await Promise.all([...loose.files].map(encodeFile))));
      const run = await post("runs", { input: value ?? null, session, files });
      close();
      onStarted(run);
    }
    const content = [
      form.element,
      !form.hasPickers && labelled(loose, { label: t("Files"), required: false }),
    ];
    return actionForm(start, content, [h("button.button.primary", t("Start")), button(t("Cancel"), close)]);
  });
}
