import { isPhone } from "../routes.js";
import { fill, h, isComposing } from "../ui/dom.js";
import { size } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { kept } from "../ui/kept.js";
import { t } from "../ui/language.js";
import { load, save } from "../ui/settings.js";
import { button, errorNotice, iconButton, notice } from "../ui/widgets.js";

/** `draft()` names what is being written, which is then kept. Without `mostBytes`, no file can be attached. */
export function composer({ send, stop, start, starts, draft, mostBytes = 0 }) {
  const saved = () => `draft:${draft()}`;
  const keep = () => save(saved(), input.value, "sessionStorage");
  const input = h("textarea", {
    rows: 1,
    "aria-label": t("Message"),
    placeholder: t("Write a message…"),
    value: load(saved(), "sessionStorage") ?? "",
    onkeydown,
    oninput: keep,
  });
  const picker = h("input", {
    type: "file",
    multiple: true,
    hidden: true,
    onchange: () => attach([...files, ...picker.files]),
  });
  const sender = h("button.button.primary.round", { "aria-label": t("Send"), title: t("Send") }, icon("up"));
  const stopper = button([icon("stop"), t("Stop")], stop);
  const starter = button([icon("plus"), starts], start, "primary");
  const attacher = iconButton("clip", t("Attach files"), () => picker.click());
  const [chips, problem] = [h("div.line.problem"), h("div.problem")];
  const box = h("div.box", attacher, input, picker, starter, stopper, sender);
  const element = h("form.composer", { onsubmit }, h("div.narrow.stack", problem, chips, box));
  let [files, sending, running] = [[], false, false];
  attach(kept(saved(), () => ({ files })).files);

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    event.preventDefault();
    element.requestSubmit();
  }

  function attach(chosen) {
    files = kept(saved(), () => ({})).files = chosen;
    picker.value = "";
    const chip = (file) =>
      h(
        "button.button.small",
        { type: "button", title: t("Remove"), onclick: () => attach(files.filter((one) => one !== file)) },
        h("span.clip", file.name),
        icon("close"),
      );
    fill(chips, files.map(chip));
  }

  async function onsubmit(event) {
    event.preventDefault();
    const text = input.value.trim();
    if (!(text || files.length) || sending || running) return;
    const room = Math.floor(mostBytes * 0.75); // files travel as base64
    if (files.reduce((sum, file) => sum + file.size, 0) > room) {
      fill(problem, notice("bad", t("Files may take up to {size} in all.", { size: size(room) })));
      return;
    }
    fill(problem);
    sending = true;
    const [name, attached] = [saved(), files]; // a first message gives the conversation its name
    input.value = "";
    attach([]);
    try {
      await send(text, attached);
      save(name, "", "sessionStorage");
    } catch (error) {
      input.value = text + input.value;
      attach([...attached, ...files]);
      fill(problem, errorNotice(error));
    }
    keep();
    sending = false;
  }

  function update({ busy, takesText }) {
    const hadFocus = [sender, stopper].includes(document.activeElement);
    running = busy;
    [input.hidden, attacher.hidden] = [!takesText, !takesText || !mostBytes];
    box.classList.toggle("bare", !takesText);
    [stopper.hidden, sender.hidden, starter.hidden] = [!busy, busy || !takesText, busy || takesText];
    if (hadFocus) focus();
  }

  const focus = () => isPhone() || input.focus(); // a phone's keyboard would cover the conversation
  return { element, update, focus };
}
