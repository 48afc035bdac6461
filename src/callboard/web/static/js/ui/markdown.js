// markdown-it's tokens, as DOM nodes. HTML in the source has no meaning here, so it shows as text.

import MarkdownIt from "../../vendor/markdown-it.js";
import { h } from "./dom.js";

const DEEPEST = 24;
const CJK = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\u3000-\u303f\uff00-\uffef]/u;

// A reference such as "[1]: https://…" would vanish, and models list their sources that way.
const parser = new MarkdownIt({ html: false, linkify: true }).disable("reference");
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // notes.md is no address
parser.normalizeLink = parser.normalizeLinkText = (address) => address;
parser.validateLink = (address) => isOpenable(address) || !address.includes(":"); // or an artifact's name

// markdown-it drops whatever lies too deep, so that becomes a paragraph first.
const paragraph = parser.block.ruler.getRules("").at(-1);
parser.block.ruler.before("table", "deep", (state, ...rest) => state.level > DEEPEST && paragraph(state, ...rest));

// CommonMark's rules for * would leave **注意：**七天 plain, and take the stars out of 2*3*4.
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const [before, after] = [this.src[start - 1] ?? " ", this.src[start + run.length] ?? " "];
    if (run.length === 1 && /\w/.test(before) && /\w/.test(after)) {
      return { ...run, can_open: false, can_close: false };
    }
    if (!canSplitWord || !CJK.test(before + after)) return run;
    return { ...run, can_open: /\S/.test(after), can_close: /\S/.test(before) };
  }
};

export const markdown = (text) => h("div.markdown", nodes(parser.parse(text, {})));

function nodes(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) {
      open.push({ token, children: [] });
    } else if (token.nesting < 0) {
      const { token: first, children } = open.pop();
      // Emphasis has no limit of its own, and a browser's page has.
      open.at(-1).children.push(open.length > 2 * DEEPEST ? h("span", textOf(children)) : branch(first, children));
    } else {
      open.at(-1).children.push(leaf(token));
    }
  }
  return open[0].children;
}

const textOf = (children) => h("span", children).textContent;

function branch(token, children) {
  const { tag } = token;
  if (tag === "a") {
    const address = token.attrGet("href");
    if (isOpenable(address)) return link(address, textOf(children) ? children : address);
    return token.markup ? children : ["[", children, `](${address})`];
  }
  if (tag === "ol") return h("ol", { start: token.attrGet("start") ?? 1 }, children);
  if (tag === "table") return h("div.scroll", h("table", children));
  if (tag === "th" || tag === "td") {
    return h(tag, { class: token.attrGet("style")?.match(/center|right/)?.[0] }, children);
  }
  if (/^h\d$/.test(tag)) return h(`h${Math.min(Number(tag[1]) + 2, 6)}`, children); // below the page's own
  return h(tag === "s" ? "del" : tag, children);
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return nodes(token.children);
    case "softbreak":
    case "hardbreak":
      return "\n";
    case "code_inline":
      return h("code", token.content);
    case "fence":
    case "code_block":
      return h("pre", { tabindex: 0 }, h("code", token.content.replace(/\n$/, "")));
    case "hr":
      return h("hr");
    case "image":
      return image(token.attrGet("src"), token.content);
    default:
      return token.content;
  }
}

/** No image is loaded: that would tell its host whatever a model put in the address. */
function image(address, label) {
  const source = `![${label}](${address})`;
  if (isOpenable(address)) return link(address, source);
  return h("span", { "data-picture": address }, source); // perhaps an artifact
}

const isOpenable = (address) => /^(https?:\/\/|mailto:)/i.test(address) && URL.canParse(address);

function link(address, content) {
  const href = new URL(address).href;
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}
