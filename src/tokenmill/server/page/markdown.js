// Markdown's blocks, as elements. Any prefix of a text renders, so a reply can stream.

import { copyButton } from "./copy.js";
import { element } from "./dom.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 12; // Of lists and quotes. What lies deeper is plain text.

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}>(?!>> ) ?/; // Three are Python's prompt.
const INDENTED = /^(?: {4}|\t)/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^(?=.*\|)(?=.*-)[ :|-]+$/;

export const markdown = (text) => blocks(text.split(/\r?\n/).reverse(), 0);

/** `lines` is a stack, with the next line on top. Each reader pops the lines of its block. */
function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.reverse().join("\n"))];
  const nodes = [];
  while (lines.length) {
    const plain = INDENTED.test(lines.at(-1)) ? indented : paragraph;
    if (lines.at(-1).trim()) nodes.push((reader(lines) ?? plain)(lines, depth));
    else lines.pop();
  }
  return nodes;
}

function reader(lines) {
  const line = lines.at(-1);
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && DIVIDER.test(lines.at(-2) ?? "")) return table;
}

function popWhile(lines, test) {
  const popped = [];
  while (lines.length && test(lines.at(-1))) popped.push(lines.pop());
  return popped;
}

const indent = (line) => line.match(/^ */)[0].length;
const outdent = (line, most) => line.slice(Math.min(most, indent(line)));

/** Its indented lines are taken for code, as under a `def` that has no fence. */
function paragraph(lines) {
  const own = popWhile(lines, (line) => line.trim() && !reader(lines));
  const text = own.join("\n").trim();
  const pieces = text.split(/^((?: {4}|\t).*)/m); // Every second one is an indented line.
  const children = pieces.flatMap((piece, at) => (at % 2 ? piece : inline(piece)));
  return element("p", {}, children);
}

export function codeBlock(code, language) {
  // The block may have grown since its button was made.
  const shown = (button) => button.closest("figure").querySelector("code").textContent;
  const caption = element("figcaption", {}, [language, copyButton("Copy", shown)]);
  return element("figure", {}, [caption, element("pre", {}, element("code", {}, code))]);
}

function indented(lines) {
  const own = popWhile(lines, (line) => !line.trim() || INDENTED.test(line));
  const code = own.map((line) => line.replace(INDENTED, "")).join("\n");
  return codeBlock(code.trimEnd(), "");
}

function fenced(lines) {
  const [, spaces, fence, language] = lines.pop().match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const own = popWhile(lines, (line) => !closes(line));
  lines.pop();
  return codeBlock(own.map((line) => outdent(line, spaces.length)).join("\n"), language.trim());
}

function heading(lines) {
  const [, marks, text] = lines.pop().match(HEADING);
  return element(`h${Math.min(marks.length + 2, 6)}`, {}, inline(text)); // The page has h1 and h2.
}

function rule(lines) {
  lines.pop();
  return element("hr");
}

function quote(lines, depth) {
  const own = popWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(own.reverse(), depth + 1));
}

function list(lines, depth) {
  const start = lines.at(-1).match(ITEM)[2];
  const items = [];
  while (lines.length && reader(lines) === list) {
    const [marker, spaces, number] = lines.at(-1).match(ITEM);
    if (!number !== !start) break;
    const first = lines.pop().slice(marker.length);
    const rest = popWhile(lines, (line) => !line.trim() || indent(line) >= spaces.length + 2);
    const own = [first, ...rest.map((line) => outdent(line, marker.length))];
    items.push(element("li", {}, blocks(own.reverse(), depth + 1)));
  }
  return start ? element("ol", { start }, items) : element("ul", {}, items);
}

function table(lines) {
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||(?<!\\)\|$/g, "")
      .split(/(?<!\\)\|/);
  const [head, divider] = [lines.pop(), lines.pop()];
  const sides = cells(divider).map((cell) => {
    if (!cell.includes("-:")) return "";
    return cell.includes(":-") ? ".centre" : ".right";
  });
  const row = (tag, line) => {
    const cell = (text, at) => element(tag + (sides[at] ?? ""), {}, inline(text.trim()));
    return element("tr", {}, cells(line).map(cell));
  };
  const body = popWhile(lines, (line) => line.includes("|")).map((line) => row("td", line));
  const parts = [element("thead", {}, row("th", head)), element("tbody", {}, body)];
  return element("div.table", {}, element("table", {}, parts));
}
