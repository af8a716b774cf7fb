// Markdown within a block: code, emphasis and links. All else, HTML included, stays text.

import { element } from "./dom.js";

const SCHEMES = ["http:", "https:", "mailto:"];

// Marks are stricter than CommonMark's, since models write arithmetic, globs and code in plain text.
// A mark that is shown by mistake does less harm than one that vanishes.
const WORD = String.raw`\w\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}`; // Unlike CJK, they have spaces.

// What may come just before an opening mark, and just after a closing one, is never an operand.
const OUTSIDE_OPENER = String.raw`(?<![${WORD})\]}.*]|\w[([])(?!(?<=["'])\*+["'])`; // 2*x, f(*a), "*"
const OUTSIDE_CLOSER = String.raw`(?![${WORD}*]|\.\w)`; // *5, *.js

/** Spans have a longest length, so that marks which never close cannot take quadratic time. */
function stars(count) {
  const run = String.raw`\*{${count}}`;
  const text = String.raw`((?:(?!(?<!\*)${run}(?!\*)).){1,999}?)`; // It has no other such run.
  const span =
    count === 1
      ? String.raw`(?<!/)\*(?![\s*.,;/)=])${text}(?<![\s\\(/*])\*(?!\()` // Not /*a*/, *.py or a*(b).
      : String.raw`${run}(?![\s*,)])${text}(?<![\s\\(/])${run}`;
  return new RegExp(OUTSIDE_OPENER + span + OUTSIDE_CLOSER, "u");
}

const RULES = [
  [/\\([*_`|~#$])(?!\.\w)/, (mark) => mark], // Other backslashes are paths, patterns or maths.
  [/(?<!`)``(?!`) ?(.{1,999}?) ?``/, (code) => element("code", {}, code)],
  [/`([^`\n]{1,999})`/, (code) => element("code", {}, code)],
  [
    /(!?)\[([^[\]\n]{0,999})\]\(((?:[^\s()]|\([^\s()]{0,99}\)){1,2000})(?: "[^"\n]{0,999}")?\)/,
    labelled,
  ],
  [/<(https?:\/\/[^\s<>]{1,2000})>/, (url) => link(url, url)],
  [/\b(https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?'")\]*])/, (url) => link(url, url)],
  [stars(3), (text) => element("strong", {}, element("em", {}, inline(text)))],
  [stars(2), (text) => element("strong", {}, inline(text))],
  [stars(1), (text) => element("em", {}, inline(text))],
  // One word between double underscores is a name, such as __init__.
  [/\b__([^\s_]{1,99} [^_\n]{1,999})(?<!\s)__\b/, (text) => element("strong", {}, inline(text))],
  [/\b_(?![\s,.()])([^_\n]{1,999})(?<![\s(])_\b/, (text) => element("em", {}, inline(text))],
  [/~~([^~\n]{1,999})~~/, (text) => element("del", {}, inline(text))],
].map(([pattern, make]) => [new RegExp(pattern, `${pattern.flags}y`), make]);

export function inline(text) {
  const nodes = [];
  const starts = /[\\`![<*_~]|http/g;
  let done = 0;
  for (let start; (start = starts.exec(text));) {
    for (const [pattern, make] of RULES) {
      pattern.lastIndex = start.index;
      const found = pattern.exec(text);
      if (!found) continue;
      nodes.push(text.slice(done, start.index), make(...found.slice(1)) ?? found[0]);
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

/** Gives null for what may not be a link, such as `handlers[name](event)`, which stays as written. */
function link(href, label) {
  if (!URL.canParse(href) || !SCHEMES.includes(new URL(href).protocol)) return null;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
