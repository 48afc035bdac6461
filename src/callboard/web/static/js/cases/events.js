// Sending a case an event.

import { announce, poster, runPath } from "../net/api.js";
import { formWithFiles } from "../start.js";
import { h } from "../ui/dom.js";
import { labelled } from "../ui/fields.js";
import { t } from "../ui/language.js";
import { actionForm, button, dialog } from "../ui/widgets.js";

/** For a case as the API gives it. Each sends the `move` that was on the screen, however long its dialog stays open. */
export const eventButtons = ({ run, move, events }, refresh) =>
  Object.entries(events).map(([name, schema]) =>
    button(name, () => send(run.id, name, schema, move, refresh)),
  );

function send(id, name, schema, move, refresh) {
  const listed = Object.keys(schema.properties ?? {});
  const form = listed.length > 0 && formWithFiles(schema, t("Fields"));
  const note = !listed.includes("note") && h("textarea", { rows: 2 });
  const post = poster();
  dialog(t("Send {name}", { name }), (close) => {
    async function act() {
      const { value, files } = form ? await form.read() : {};
      const fields = { ...value, ...(note && note.value.trim() && { note: note.value.trim() }) };
      try {
        await post(runPath(id, "/events"), { event: name, fields, files, move });
      } catch (error) {
        if (error.status !== 409) throw error;
        await refresh(); // the dialog stays, so that what was typed can be copied
        throw new Error(t("Not sent: the case has changed since you saw it. Close this and look again."));
      }
      announce("inbox");
      await refresh(); // first, or the next button pressed would send the move that has just passed
      close();
    }
    const content = [
      form && form.element,
      note &&
        labelled(note, { label: t("Note"), required: false, hint: t("It is kept in the audit trail.") }),
    ];
    return actionForm(act, content, [h("button.button.primary", t("Send")), button(t("Cancel"), close)]);
  });
}
