// The tree of steps beside the details of the chosen one.

import { get, runPath } from "../net/api.js";
import { isPhone, mark } from "../routes.js";
import { h } from "../ui/dom.js";
import { icon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { button, show } from "../ui/widgets.js";
import { stepDetails } from "./details.js";
import { stepTree } from "./tree.js";

export function stepsView(me, id, chosen, signal) {
  const details = h("div.stack");
  const tree = stepTree(choose);
  const back = button([icon("back"), t("All steps")], close, "small phone-only");
  const element = h(
    "div.steps",
    { class: chosen && "opened" },
    tree.element,
    h("aside.page.stack", { "aria-label": t("Step details") }, back, details),
  );
  let [status, timer] = [null, null];
  let early = null; // the last key pressed before the end of the run had arrived
  tree.element.addEventListener("keydown", (event) => (early = element.ariaBusy === "true" ? event : null));

  function load(quietly) {
    show(
      details,
      async () => stepDetails(me, id, await get(runPath(id, "/step"), { path: chosen }, signal)),
      { quietly },
    );
  }

  function choose(step, isOpened) {
    [chosen, status] = [step.path, step.status];
    mark("run", { id, step: chosen });
    if (isOpened) element.classList.add("opened");
    clearTimeout(timer);
    timer = setTimeout(load, isOpened ? 0 : 120); // not for each step that a held arrow key passes
  }

  function close() {
    element.classList.remove("opened");
    tree.element.focus();
  }

  function update(trace) {
    element.setAttribute("aria-busy", !trace.complete);
    if (!trace.complete) return tree.update(trace.steps, chosen);
    updateWhole(trace);
    if (early?.key === "End") tree.element.dispatchEvent(new KeyboardEvent("keydown", { key: "End" }));
    early = null;
  }

  function updateWhole({ run, steps }) {
    const fault = run.status === "failed" ? steps.findLast((step) => step.status === "failed") : null;
    const first = fault ?? steps.find((step) => step.type === "model") ?? steps[0];
    const step = steps.find(({ path }) => path === chosen) ?? first;
    tree.update(steps, chosen || !isPhone() ? step?.path : null);
    if (!step || (step.path === chosen && step.status === status)) return;
    const isNew = status === null;
    [chosen, status] = [step.path, step.status];
    load(!isNew);
  }
  return { element, update };
}
