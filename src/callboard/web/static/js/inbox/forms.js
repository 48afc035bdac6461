// The form for each kind of request. Each calls `answer(value, reason, all)`.

import { diff } from "../ui/diff.js";
import { fill, h } from "../ui/dom.js";
import { labelled } from "../ui/fields.js";
import { schemaForm } from "../ui/form.js";
import { time } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { asText, isObject, same } from "../ui/json.js";
import { t } from "../ui/language.js";
import { partOf } from "../ui/schema.js";
import { fields, prose } from "../ui/value.js";
import { actionForm, button, dialog, notice, section } from "../ui/widgets.js";
import { isPlan, planEditor, planView } from "./plan.js";
import { earlierCallOf, isCall } from "./summary.js";

export function answerForm(request, answer) {
  const forms = { approval, correction, tie_break: tieBreak, unknown_outcome: unknownOutcome, diverged };
  return (forms[request.kind] ?? question)(request, answer);
}

/** A button that answers with `value()`. Unless it is `checked`, it works however the fields are filled. */
function verdict(label, value, { look = "", checked = false } = {}) {
  return Object.assign(h("button.button", { class: look, formnovalidate: !checked }, label), {
    answer: value,
  });
}

function decision(answer, content, buttons, { rejects = false } = {}) {
  const reason = h("textarea", { rows: 1 });
  const reject = button([icon("close"), t("Reject")], () => rejectDialog(answer, reason.value), "danger");
  // A disabled first button keeps Enter in a field from deciding anything.
  const guard = h("button", { disabled: true, hidden: true });
  const parts = [guard, content, labelled(reason, { label: t("Reason"), required: false })];
  return actionForm((pressed) => answer(pressed.answer(), reason.value.trim()), parts, [
    buttons,
    rejects && reject,
  ]);
}

function rejectDialog(answer, written) {
  const reason = h("textarea", { rows: 2, value: written });
  const field = labelled(reason, {
    label: t("Reason"),
    required: false,
    hint: t("The run is told why, so it can try another way."),
  });
  dialog(t("Reject this request?"), (close) =>
    actionForm(() => answer(false, reason.value.trim()).then(close), field, [
      h("button.button.danger", t("Reject")),
      button(t("Cancel"), close),
    ]),
  );
}

const card = (value) => h("div.card", fields(value));

function changes(before, editor) {
  const place = h("div.card");
  const update = () =>
    fill(
      place,
      same(before, editor.read())
        ? h("p.muted", t("No changes yet"))
        : diff(asText(before), asText(editor.read())),
    );
  editor.element.addEventListener("input", update);
  update();
  return section(t("Changes"), place);
}

const edited = (before, editor) =>
  !editor || same(before, editor.read()) ? true : { edit: editor.read() ?? null };

/** [what is proposed, the rest of the payload]. Whatever its keys are called, nothing goes unshown. */
function parts(payload) {
  if (isObject(payload?.case) && Object.keys(payload).sort().join() === "case,state")
    return [payload.case, { [t("State")]: payload.state }];
  if (!isObject(payload) || !(isCall(payload) || "proposal" in payload)) return [payload, {}];
  const { proposal, ...others } = payload;
  if (!isCall(payload)) return [proposal, others];
  const isOurs = (key) =>
    ["tool", "arguments"].includes(key) ||
    earlierCallOf(payload, key) ||
    (key === "edits" && editsOf(payload).length);
  return [payload.arguments, Object.fromEntries(Object.entries(payload).filter(([key]) => !isOurs(key)))];
}

const editsOf = ({ edits }) =>
  Array.isArray(edits) && edits.every((one) => one?.changes && one.at) ? edits : [];

function approval({ payload, schema, can_edit: canEdit }, answer) {
  const [proposal, rest] = parts(payload);
  const editable = canEdit !== false && partOf(schema, "edit");
  const plan = isPlan(schema, proposal);
  const body = h("div.stack");
  const approve = verdict(null, () => edited(proposal, editor), { look: "primary", checked: true });
  const toggle = editable && button(null, () => draw(!editor));
  let editor = null;

  function draw(isEditing) {
    editor = !isEditing
      ? null
      : plan
        ? planEditor(schema, proposal)
        : schemaForm(editable, proposal, { root: schema, label: t("Proposal") });
    const title = plan ? t("Plan") : isCall(payload) ? t("Arguments of {tool}", payload) : t("Proposal");
    const shown = editor?.element ?? (plan ? planView(proposal) : card(proposal));
    fill(
      body,
      (editor || proposal != null) && section(title, shown),
      editor && !plan && changes(proposal, editor),
    );
    fill(approve, icon("check"), editor ? t("Approve as edited") : t("Approve"));
    if (toggle) fill(toggle, editor ? t("Discard edits") : [icon("edit"), t("Edit")]);
    body.querySelector("input, textarea, select")?.focus();
  }

  draw(false);
  const content = [
    isCall(payload) && [earlierCall(payload), editsOf(payload).map(earlierEdit)],
    body,
    Object.keys(rest).length > 0 && card(rest),
  ];
  return decision(answer, content, [approve, toggle], { rejects: true });
}

const earlierEdit = ({ by, at, reason, changes }) =>
  notice(
    "warn",
    h("strong", by ? t("Edited by {by}", { by }) : t("Edited by an approver")),
    " ",
    time(at),
    reason && h("p.text", reason),
    fields(changes),
  );

function earlierCall(payload) {
  const [repeat, rejected] = ["repeat", "rejected"].map((key) => earlierCallOf(payload, key));
  const earlier = repeat ?? rejected;
  if (!earlier) return null;
  const title = rejected
    ? t("An equal call was rejected")
    : repeat.status === "done"
      ? t("An equal call has been made")
      : t("An equal call may have taken effect");
  return notice("warn", h("strong", title), " ", time(earlier.time), fields(earlier.error ?? earlier.result));
}

function correction({ payload: { draft }, schema }, answer) {
  const editor = schemaForm(partOf(schema, "edit") ?? {}, draft, { root: schema, label: t("Draft") });
  const accept = verdict([icon("check"), t("Accept")], () => edited(draft, editor), {
    look: "primary",
    checked: true,
  });
  return decision(answer, [editor.element, changes(draft, editor)], accept, { rejects: true });
}

function question({ payload, schema }, answer) {
  const form = schemaForm(schema, undefined, { label: t("Your answer") });
  const send = verdict(t("Send answer"), () => form.read() ?? null, { look: "primary", checked: true });
  return decision(answer, [payload != null && card(payload), form.element], send);
}

function tieBreak({ payload: { candidates } }, answer) {
  const inputs = candidates.map(() => h("input", { type: "radio", name: "candidate", required: true }));
  const options = candidates.map((candidate, index) =>
    h(
      "label.choice.candidate",
      h("div.line", inputs[index], h("strong", t("Candidate {number}", { number: index + 1 }))),
      prose(candidate),
    ),
  );
  const choose = verdict(t("Use the chosen one"), () => inputs.findIndex((input) => input.checked), {
    look: "primary",
    checked: true,
  });
  return decision(
    answer,
    h("div.candidates", { role: "radiogroup", "aria-label": t("Candidates") }, options),
    choose,
  );
}

function unknownOutcome({ payload, schema }, answer) {
  const result = schemaForm(partOf(schema, "result"), undefined, {
    root: schema,
    label: t("Its result, if it did finish"),
  });
  const content = [
    h(
      "p",
      t("Look in the system that it acts on before you choose. Running it again may repeat its effect."),
    ),
    section(t("Arguments of {tool}", payload), card(payload.arguments)),
    payload.error && section(t("Error"), card(payload.error)),
    section(t("Idempotency key"), h("p.mono.text", payload.idempotency_key)),
    result.element,
  ];
  return decision(answer, content, [
    verdict(t("It finished: use this result"), () => ({ result: result.read() ?? null }), { checked: true }),
    choicesOf(schema).includes("retry") && verdict(t("Run it again"), () => "retry"),
    verdict(t("Mark as failed"), () => "fail", { look: "danger" }),
  ]);
}

const choicesOf = (schema) => schema.enum ?? schema.anyOf[0].enum;

function diverged({ payload, schema }, answer) {
  const labels = {
    keep: t("Keep the recorded result"),
    retry: payload ? t("Run with the new arguments") : t("Run it again"),
    skip: t("Go on without them"),
    same: t("It is the old step, renamed or moved"),
    new: t("It is a new step"),
    fail: t("Mark as failed"),
  };
  const steps = payload?.steps ?? payload?.effects;
  const result = schema.anyOf && schemaForm({}, undefined, { label: t("Its result, if it did finish") });
  const toAll = h("input", { type: "checkbox" });
  const content = [
    h(
      "p",
      t(
        "The code no longer matches what this run recorded. Put the old code back and resume, or choose below.",
      ),
    ),
    steps && section(t("Steps"), card(steps)),
    payload &&
      "now" in payload &&
      section(t("Changes"), h("div.card", diff(asText(payload.recorded), asText(payload.now)))),
    result?.element,
    h("label.choice", toAll, t("Answer for every run that diverged in the same way")),
  ];
  return decision((value, reason) => answer(value, reason, toAll.checked), content, [
    result &&
      verdict(t("It finished: use this result"), () => ({ result: result.read() ?? null }), {
        checked: true,
      }),
    choicesOf(schema).map((choice) =>
      verdict(labels[choice], () => choice, { look: choice === "fail" ? "danger" : "" }),
    ),
  ]);
}
