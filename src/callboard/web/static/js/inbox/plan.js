// A planner's tasks: to read, and to edit.

import { drawGraph } from "../run/graph.js";
import { fill, h } from "../ui/dom.js";
import { labelled } from "../ui/fields.js";
import { icon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { choicesOf, resolve } from "../ui/schema.js";
import { badge, button, iconButton } from "../ui/widgets.js";

export const isPlan = (schema, proposal) =>
  Boolean(schema.$defs?.Task?.properties?.worker) && Array.isArray(proposal?.tasks);

const SOURCE = /^(not +)?([^.]+)/; // of "ID", "ID.field" or "not ID.field"
const sourceOf = (reference) => SOURCE.exec(reference?.trim() ?? "")?.[2];
const sourcesOf = (task) =>
  [...new Set([...(task.needs ?? []), sourceOf(task.each), sourceOf(task.when)])].filter(Boolean);

function picture(tasks) {
  const nodes = tasks.map((task) => ({ id: task.id, name: task.id, kind: "agent", note: task.worker }));
  const label = (task, source) =>
    source === sourceOf(task.each) ? t("for each") : source === sourceOf(task.when) ? t("if") : "";
  const edges = tasks.flatMap((task) =>
    sourcesOf(task).map((source) => ({ source, target: task.id, label: label(task, source) })),
  );
  return drawGraph({ nodes: [...new Map(nodes.map((node) => [node.id, node])).values()], edges });
}

export function planView({ tasks }) {
  const fact = (label, value) => value && h("span", `${label}: ${value}`);
  const card = (task) =>
    h(
      "div.card.section",
      h(
        "div.line",
        h("strong", task.id),
        badge([icon("agent"), task.worker]),
        task.confirm && badge([icon("person"), t("A person confirms")], "warn"),
      ),
      h("p.text", task.brief),
      h(
        "div.meta.problem",
        fact(t("Expected result"), task.expects),
        fact(t("After"), task.needs?.join(", ")),
        fact(t("For each item of"), task.each),
        fact(t("Only if"), task.when),
      ),
    );
  return h("div.plan", h("div.section", tasks.map(card)), h("div.canvas.map", picture(tasks)));
}

/** Like a schema's form, it is {element, read}. */
export function planEditor(schema, plan) {
  const workers = choicesOf(resolve(schema.$defs.Task.properties.worker, schema)) ?? [
    ...new Set(plan.tasks.map((task) => task.worker)),
  ];
  const [cards, map] = [h("div.section"), h("div.canvas.map")];
  const adder = button([icon("plus"), t("Add a task")], add);
  const element = h("div.plan", { oninput: check }, h("div.section", cards, adder), map);
  const tasks = structuredClone(plan.tasks);
  let views = [];

  function draw() {
    views = tasks.map(taskCard);
    fill(
      cards,
      views.map((view) => view.element),
    );
    check();
  }

  function add() {
    let number = tasks.length + 1;
    while (tasks.some((task) => task.id === `task${number}`)) number += 1;
    tasks.push({ id: `task${number}`, worker: workers[0], brief: "" });
    draw();
    cards.lastChild.querySelector("textarea").focus();
  }

  /** Those that came after it now come after what it came after, so that the order of the rest holds. */
  function remove(task) {
    tasks.splice(tasks.indexOf(task), 1);
    for (const other of tasks.filter((one) => sourcesOf(one).includes(task.id))) {
      const needs = new Set([...(other.needs ?? []), ...sourcesOf(task)]);
      other.needs = [...needs].filter((id) => id !== task.id && id !== other.id);
    }
    draw();
    adder.focus();
  }

  /** References follow a task to its new name, once that is a name that no other has. */
  function rename(task, name) {
    if (!name || tasks.some((other) => other.id === name)) return;
    for (const other of tasks) {
      other.needs &&= other.needs.map((id) => (id === task.id ? name : id));
      for (const key of ["each", "when"])
        if (sourceOf(other[key]) === task.id)
          other[key] = other[key].trim().replace(SOURCE, (_, not) => (not ?? "") + name);
    }
    task.id = name;
  }

  function dependsOn(task, id, seen = new Set()) {
    if (!task || seen.has(task)) return false;
    seen.add(task);
    return sourcesOf(task).some(
      (source) =>
        source === id ||
        dependsOn(
          tasks.find((other) => other.id === source),
          id,
          seen,
        ),
    );
  }

  function check() {
    for (const view of views) view.update();
    fill(map, picture(tasks));
  }

  function taskCard(task) {
    const bound = (tag, key, attributes, blank = "") =>
      h(tag, {
        value: task[key] ?? "",
        oninput: ({ target }) => (task[key] = target.value || blank),
        ...attributes,
      });
    const id = h("input", { value: task.id, required: true, oninput: () => rename(task, id.value.trim()) });
    const worker = h(
      "select",
      { oninput: () => (task.worker = worker.value) },
      workers.map((name) => h("option", { value: name, selected: name === task.worker }, name)),
    );
    const references = {
      each: bound("input", "each", { placeholder: "task.field" }, null),
      when: bound("input", "when", { placeholder: "task.field" }, null),
    };
    const confirm = h("input", {
      type: "checkbox",
      checked: task.confirm,
      oninput: () => (task.confirm = confirm.checked),
    });
    const others = tasks
      .filter((other) => other !== task)
      .map((other) => {
        const oninput = ({ target }) =>
          (task.needs = [
            ...(task.needs ?? []).filter((one) => one !== other.id),
            ...(target.checked ? [other.id] : []),
          ]);
        return [
          other,
          h("input", { type: "checkbox", checked: task.needs?.includes(other.id), oninput }),
          h("span"),
        ];
      });
    const problem = h("p.problem.fault", { role: "alert" });
    const element = h(
      "div.card.fields.task",
      { role: "group" },
      h(
        "div.pair",
        labelled(id, { label: t("Name") }),
        labelled(worker, { label: t("Worker") }),
        iconButton("close", t("Remove this task"), () => remove(task)),
      ),
      labelled(bound("textarea", "brief", { rows: 2, required: true }), { label: t("Brief") }),
      others.length > 0 &&
        h(
          "div.line",
          { role: "group", "aria-label": t("After") },
          h("span.label", t("After")),
          others.map(([, box, name]) => h("label.tick", box, name)),
        ),
      h(
        "details.folded",
        { open: Boolean(task.expects || task.each || task.when || task.confirm) },
        h("summary", t("More settings")),
        h(
          "div.fields",
          labelled(bound("textarea", "expects", { rows: 1 }), { label: t("Expected result") }),
          h(
            "div.pair",
            labelled(references.each, { label: t("For each item of") }),
            labelled(references.when, { label: t("Only if") }),
          ),
          h("label.tick", confirm, t("A person confirms")),
        ),
      ),
      problem,
    );

    function fault() {
      const unknown = sourcesOf(task).find((source) => !tasks.some((other) => other.id === source));
      if (id.value.trim() && id.value.trim() !== task.id) return t("Another task has this name.");
      if (unknown) return t("There is no task named {name}.", { name: unknown });
      return dependsOn(task, task.id)
        ? t("This task waits for itself, through the tasks that it comes after.")
        : "";
    }

    function update() {
      element.ariaLabel = task.id;
      for (const [other, , name] of others) name.textContent = other.id;
      for (const [key, input] of Object.entries(references))
        if (input !== document.activeElement) input.value = task[key] ?? "";
      id.setCustomValidity(fault());
      problem.textContent = fault();
    }
    // A need that names no task has no box to untick.
    task.needs &&= task.needs.filter((need) => tasks.some((other) => other !== task && other.id === need));
    return { element, update };
  }

  draw();
  return { element, read: () => ({ ...plan, tasks }) };
}
