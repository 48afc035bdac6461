// One message, in a chat or beside a request.

import { fileChip, placePictures } from "../run/artifacts.js";
import { fill, h } from "../ui/dom.js";
import { dateTime } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { structured } from "../ui/json.js";
import { t } from "../ui/language.js";
import { fields, prose } from "../ui/value.js";
import { complain } from "../ui/widgets.js";

/** Without its content, which may still be on its way. */
export function blankMessage({ role, agent, by }, app) {
  const speaker = by
    ? h("div.speaker", h("span.avatar.human", icon("person")), t("{by} (staff)", { by }))
    : role !== "user" && h("div.speaker", h("span.avatar", icon("agent")), agent ?? app.name);
  return h("div.message", { class: by ? "assistant" : (role ?? "assistant") }, speaker, h("div.content"));
}

export function fillMessage(element, event, app, runId) {
  const [content, value] = [element.querySelector(".content"), event.value ?? event.text];
  const isTyped = event.role === "user" || event.by;
  [element.title, element.dataset.run] = [dateTime(event.at), runId];
  fill(
    content,
    value !== "" && (isTyped ? fields(app.input_schema ? structured(value) : value) : prose(value)),
    event.files &&
      h(
        "div.line.files",
        event.files.map((file) => fileChip(runId, file)),
      ),
  );
  placePictures(content, runId).catch(complain);
  return element;
}
