import { h } from "./dom.js";

// Every repeat is bounded, so that text full of unclosed marks costs time in line with its length.
const SPANS = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`][^]{0,1000}?)\k<ticks>/,
    /(?<image>!?)\[(?<label>[^[\]]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<bare>https?:\/\/[\w\-.~:/?#@!$&+,;=%]{0,2000}[\w/=#])/,
    /\*\*\*(?<both>[^\s*][^]{0,1000}?)\*\*\*/,
    /\*\*(?<strong>[^\s*][^]{0,1000}?)\*\*(?!\*)/,
    /~~(?<del>[^\s~][^]{0,1000}?)~~/,
    /(?<!\w)\*(?<em>[^\s*][^*]{0,1000}?)(?<!\s)\*/,
    /(?<!\w)_(?<underlined>[^\s_][^_]{0,1000}?)(?<!\s)_(?!\w)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function inline(text) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(SPANS)) {
    nodes.push(text.slice(at, match.index), span(match.groups, match[0]));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(
  { escaped, code, image, label, target, bracketed, bare, both, strong, del, em, underlined },
  source,
) {
  if (escaped) return escaped;
  if (code) return h("code", code);
  if (image && !target.includes(":")) return h("span", { "data-picture": target }, source); // perhaps an artifact
  // Any other image stays a link: loading it would tell its host whatever a model put in the address.
  if (target) return link(target, image ? source : label ? inline(label) : target) ?? source;
  if (bracketed ?? bare) return link(bracketed ?? bare, bracketed ?? bare) ?? source;
  if (both) return h("strong", h("em", inline(both)));
  if (strong) return h("strong", inline(strong));
  return del ? h("del", inline(del)) : h("em", inline(em ?? underlined));
}

function link(target, content) {
  if (!/^(https?:\/\/|mailto:)/i.test(target) || !URL.canParse(target)) return null;
  const href = new URL(target).href;
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}
