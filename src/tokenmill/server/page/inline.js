// Markdown within a block: code, emphasis and links. All else, HTML included, stays text.

import { element } from "./dom.js";

const SCHEMES = ["http:", "https:", "mailto:"];

// Spans have a longest length, so that marks which never close cannot take quadratic time.
const stars = (marks) => String.raw`${marks}(?=[^\s*])(.{1,999}?)(?<![\s\\])${marks}(?!\*)`;
const RULES = [
  [/\\([!-/:-@[-`{-~])/, (mark) => mark],
  [/(?<!`)``(?!`) ?(.{1,999}?) ?``/, (code) => element("code", {}, code)],
  [/`([^`\n]{1,999})`/, (code) => element("code", {}, code)],
  [
    /(!?)\[([^[\]\n]{0,999})\]\(((?:[^\s()]|\([^\s()]{0,99}\)){1,2000})(?: "[^"\n]{0,999}")?\)/,
    labelled,
  ],
  [/<(https?:\/\/[^\s<>]{1,2000})>/, (url) => link(url, url)],
  [/\b(https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?'")\]*])/, (url) => link(url, url)],
  [stars("\\*{3}"), (text) => element("strong", {}, element("em", {}, inline(text)))],
  [stars("\\*{2}"), (text) => element("strong", {}, inline(text))],
  [
    /(?<![\w*])\*(?=[^\s*])(.{1,999}?)(?<![\s\\*])\*(?!\*)/,
    (text) => element("em", {}, inline(text)),
  ],
  [/\b__(?=\S)([^_\n]{1,999})__\b/, (text) => element("strong", {}, inline(text))],
  [/\b_(?=\S)([^_\n]{1,999})_\b/, (text) => element("em", {}, inline(text))],
  [/~~([^~\n]{1,999})~~/, (text) => element("del", {}, inline(text))],
].map(([pattern, make]) => [new RegExp(pattern, "y"), make]);

export function inline(text) {
  const nodes = [];
  const starts = /[\\`![<*_~]|http/g;
  let done = 0;
  for (let start; (start = starts.exec(text));) {
    for (const [pattern, make] of RULES) {
      pattern.lastIndex = start.index;
      const found = pattern.exec(text);
      if (!found) continue;
      nodes.push(text.slice(done, start.index), make(...found.slice(1)));
      done = starts.lastIndex = start.index + found[0].length;
      break;
    }
  }
  return [...nodes, text.slice(done)];
}

/** An image is only linked to. Fetching it would tell its host whatever the model put in its URL. */
function labelled(isImage, label, url) {
  return link(url, isImage ? `Image: ${label || url}` : inline(label || url));
}

function link(href, label) {
  if (!URL.canParse(href) || !SCHEMES.includes(new URL(href).protocol)) {
    return element("span", {}, label);
  }
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
