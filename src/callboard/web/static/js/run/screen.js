import { requestLink } from "../inbox/summary.js";
import { announce, get, post, runPath } from "../net/api.js";
import { every } from "../net/live.js";
import { go, href } from "../routes.js";
import { costTables } from "../runs/costs.js";
import { h, redraw } from "../ui/dom.js";
import { cost, duration, number, oneLine, time, tokens } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { listHref } from "../ui/kept.js";
import { t } from "../ui/language.js";
import { fields, prose } from "../ui/value.js";
import {
  actionForm,
  backLink,
  button,
  complain,
  dialog,
  notice,
  section,
  show,
  stats,
  statusBadge,
  tabs,
} from "../ui/widgets.js";
import { artifactsView, placePictures } from "./artifacts.js";
import { effectList, effectsNotice } from "./effects.js";
import { drawGraph } from "./graph.js";
import { resumeDialog } from "./resume.js";
import { stepsView } from "./steps.js";

const FIRST_ENTRIES = 1000;

export function runScreen(me) {
  const element = h("div.screen");

  async function page({ id, tab = "steps", step }, signal) {
    element.dataset.run = id;
    const load = (query = {}) => get(runPath(id, "/steps"), query, signal);
    // A long run shows its first rows at once, and the rest when they arrive.
    let trace = await load(tab === "steps" && !step ? { entries: FIRST_ENTRIES } : {});
    const [head, body] = [h("div.run-head"), h("div.screen")];
    const views = {
      steps: t("Steps"),
      graph: t("Graph"),
      result: t("Result"),
      files: t("Files"),
      cost: t("Cost"),
    };
    const steps = !Object.hasOwn(views, tab) || tab === "steps" ? stepsView(me, id, step, signal) : null;
    const other = {
      graph: () => graphView(id, signal),
      result: () => resultView(trace),
      files: () => artifactsView(id),
      cost: () => h("div.page", costTables(trace.costs)),
    }[tab];

    function draw(quietly) {
      redraw(head, header(me, trace, refresh));
      if (steps) steps.update(trace);
      else show(body, other, { quietly });
    }

    async function refresh() {
      trace = await load();
      draw(true);
    }

    every(2, signal, async () => {
      if (trace.run.status === "done") return; // any other may yet be resumed or undone, from anywhere
      const run = await get(runPath(id), {}, signal);
      if (run.seq !== trace.run.seq || run.status !== trace.run.status) await refresh();
    });
    draw(false);
    if (!trace.complete) refresh().catch((error) => signal.aborted || complain(error));
    const links = Object.entries(views).map(([name, label]) => [
      href("run", { id, tab: name === "steps" ? null : name }),
      label,
      name === tab,
    ]);
    return [head, tabs(t("Views"), links), steps?.element ?? body];
  }

  return { element, open: (params, signal) => show(element, () => page(params, signal)) };
}

function header(me, { run, forked_from: origin, forks }, refresh) {
  const { usage } = run;
  const manages = me.can.includes("manage");
  const act = async (verb, body) => {
    await post(runPath(run.id, `/${verb}`), body);
    announce("inbox");
    await refresh();
  };
  const runLink = (id, label, step) => h("a", { href: href("run", { id, step }) }, label);
  return [
    h(
      "div.line",
      backLink(listHref("runs")),
      h("h1.clip", run.title || run.id),
      statusBadge(run.status),
      h(
        "div.line.tools",
        run.state &&
          me.app.has_cases &&
          h("a.button.small", { href: href("cases", { id: run.id }) }, t("Open case")),
        me.can.includes("chat") &&
          !run.state &&
          h("a.button.small", { href: href("chat", { session: run.session }) }, t("Open chat")),
        manages &&
          ["failed", "stopped"].includes(run.status) &&
          button(t("Resume"), () => resumeDialog(run, (body) => act("resume", body)), "small"),
        manages &&
          ["running", "waiting"].includes(run.status) &&
          button(t("Cancel run"), () => confirmCancel(() => act("cancel")), "small danger"),
      ),
    ),
    h(
      "div.meta",
      h("span.mono", run.id),
      time(run.created_at),
      run.user && h("span", icon("person"), run.user),
      origin && runLink(origin.run_id, t("Forked from another run"), origin.path),
      forks.map((fork, index) => runLink(fork.run_id, t("Fork {number}", { number: index + 1 }), fork.path)),
      run.parent && runLink(run.parent, t("Part of another run")),
    ),
    stats([
      [t("Time"), duration(run.updated_at - run.created_at)],
      [t("Model calls"), number(usage.model_calls)],
      [t("Tool calls"), number(usage.tool_calls)],
      [t("Tokens in → out"), tokens(usage)],
      [t("Cost"), cost(usage.cost)],
    ]),
    run.reason && run.status !== "cancelled" && notice("bad", oneLine(run.reason, 400)),
    effectsNotice(run),
    run.requests
      .filter((request) => !request.for_user)
      .slice(0, 1)
      .map(requestLink),
  ];
}

function confirmCancel(cancel) {
  dialog(t("Cancel this run?"), (close) =>
    actionForm(
      () => cancel().then(close),
      h("p", t("Its open requests are withdrawn. What it has already done is not undone.")),
      [h("button.button.danger", t("Cancel run")), button(t("Keep it"), close)],
    ),
  );
}

async function graphView(id, signal) {
  const graph = await get("graph", { run: id }, signal);
  const picture = drawGraph(
    graph,
    (node) => node.steps.length > 0 && (() => go("run", { id, step: node.steps.at(-1) })),
  );
  const keys = [
    ["accent", t("Path taken")],
    ["warn", t("Waiting")],
    ["bad", t("Failed")],
    ["", t("Not visited")],
  ];
  const canvas = h(
    "div.page.canvas",
    h(
      "div.meta",
      keys.map(([tone, label]) => h("span", h("span.key", { class: tone }), label)),
    ),
    picture,
  );
  // A graph that is wider than the screen opens where the run stands, or else at its first box.
  const shown = new ResizeObserver(() => {
    shown.disconnect();
    const box = picture.querySelector(".node.warn, .node.bad") ?? picture.querySelector(".node");
    const [own, view] = [box ?? picture, canvas].map((one) => one.getBoundingClientRect());
    canvas.scrollLeft += own.x + own.width / 2 - view.x - view.width / 2;
  });
  shown.observe(canvas);
  return canvas;
}

function resultView({ run, input, children }) {
  const output = run.output == null ? h("p.muted", t("No output")) : prose(run.output);
  placePictures(output, run.id).catch(complain);
  const parts = children.map((id) => h("a.mono", { href: href("run", { id }) }, id));
  return h(
    "div.page",
    h(
      "div.narrow.stack",
      section(t("Input"), h("div.card", fields(input))),
      section(t("Output"), h("div.card", output)),
      run.reason && section(t("Reason"), h("div.card", fields(run.reason))),
      run.effects.length > 0 && section(t("Effects"), h("div.card", effectList(run.effects))),
      parts.length > 0 && section(t("Runs that it started"), h("div.line", parts)),
    ),
  );
}
