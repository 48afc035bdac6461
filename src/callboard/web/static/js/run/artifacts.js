// A run's files. Only raster images are drawn; HTML and SVG show as their source, and anything can be saved.

import { get, request, runPath } from "../net/api.js";
import { fill, h } from "../ui/dom.js";
import { size } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { markdown } from "../ui/markdown.js";
import { exact } from "../ui/value.js";
import { button, complain, empty, show } from "../ui/widgets.js";

const isImage = ({ media_type }) => /^image\/(png|jpeg|gif|webp)$/.test(media_type);
const MOST_SHOWN = 6; // unasked

const listOf = async (runId) => (await get(runPath(runId, "/artifacts"))).items;
const read = (runId, artifact) => request(runPath(runId, `/artifacts/${encodeURIComponent(artifact.id)}`));

async function addressOf(runId, artifact, type) {
  const address = URL.createObjectURL(
    new Blob([await (await read(runId, artifact)).arrayBuffer()], { type }),
  );
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
  return address;
}

const picture = async (runId, artifact) =>
  h("img.figure", { src: await addressOf(runId, artifact, artifact.media_type), alt: artifact.name });

/** Without a `runId`, it is a file of the run that the nearest `data-run` around it names. */
function saver(runId, artifact, label) {
  const save = async (place) =>
    h("a", {
      href: await addressOf(
        runId ?? place.closest("[data-run]").dataset.run,
        artifact,
        "application/octet-stream",
      ),
      download: artifact.name,
    }).click();
  return button(
    [icon("download"), h("span.clip", label)],
    ({ target }) => save(target).catch(complain),
    "small",
  );
}

/** One that came inside its message has no id. */
export const fileChip = (runId, file) =>
  file.id ? saver(runId, file, file.name) : h("span.badge", icon("file"), file.name);

export const artifactChips = async (runId, but) =>
  (await listOf(runId)).filter(({ id }) => !but.has(id)).map((artifact) => fileChip(runId, artifact));

/** Draws each Markdown image in `element` that names one of the run's own files. */
export async function placePictures(element, runId) {
  const places = element.querySelectorAll("[data-picture]");
  const artifacts = places.length ? await listOf(runId) : [];
  for (const place of places) {
    const artifact = artifacts.findLast((one) => one.name === place.dataset.picture && isImage(one));
    if (artifact) fill(place, await picture(runId, artifact));
  }
}

async function preview(runId, artifact) {
  if (isImage(artifact)) return picture(runId, artifact);
  const { text, complete } = await get(
    runPath(runId, `/artifacts/${encodeURIComponent(artifact.id)}/preview`),
  );
  if (text === null) return h("p.muted", t("This file is not text. Download it to open it."));
  const page = artifact.media_type.startsWith("text/markdown") ? markdown(text) : exact(text);
  await placePictures(page, runId);
  return [page, !complete && h("p.hint", t("This is only the start. Download the file for all of it."))];
}

export async function artifactsView(runId) {
  const artifacts = await listOf(runId);
  if (!artifacts.length)
    return empty("file", t("No files"), t("Files that a run receives or makes appear here."));
  return h(
    "div.page",
    h(
      "div.narrow.stack",
      artifacts.map((artifact, index) => card(runId, artifact, index < MOST_SHOWN)),
    ),
  );
}

function card(runId, artifact, isOpen) {
  const body = h("div.problem.preview");
  const open = () => show(body, () => preview(runId, artifact));
  if (isOpen) open();
  else fill(body, button(t("Preview"), open, "small"));
  const facts = h(
    "div.grow",
    h("h3", artifact.name),
    h("div.meta", h("span", artifact.media_type), h("span", size(artifact.size))),
  );
  return h("div.card.stack", h("div.line", icon("file"), facts, saver(runId, artifact, t("Download"))), body);
}
