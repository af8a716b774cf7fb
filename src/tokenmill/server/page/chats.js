// The list of conversations. The address names the one that is shown, so each tab has its own.

import { current, show } from "./chat.js";
import { Conversation } from "./conversation.js";
import { loadSummaries, onChangeElsewhere } from "./database.js";
import { byId, element, quietButton } from "./dom.js";
import { clearProblem } from "./problem.js";

const list = byId("chat-list");
const opened = new Map(); // By id. One that is not shown may still stream, or be saved nowhere.
let awaited; // The last one asked for. It is shown once it has loaded.

function conversation(id) {
  if (opened.has(id)) return opened.get(id);
  const made = new Conversation(id);
  made.addEventListener("change", drawList);
  made.addEventListener("change", () => made === current && writeAddress());
  opened.set(made.id, made);
  return made;
}

function writeAddress() {
  const { id, leaf } = current;
  history.replaceState(leaf?.id, "", leaf ? `#${id}` : location.pathname);
}

async function readAddress() {
  const { hash } = location;
  const named = conversation(hash.slice(1) || undefined);
  awaited = named;
  if (hash) await named.load(history.state ?? undefined);
  if (awaited !== named) return;
  show(named);
  writeAddress();
  drawList();
}

export function newChat() {
  if (current.leaf) history.pushState(null, "", location.pathname);
  clearProblem();
  readAddress();
}

async function remove({ id, title }) {
  if (!confirm(`Delete “${title}”?`)) return;
  const deleting = conversation(id).delete();
  if (id === current.id) {
    writeAddress();
    newChat();
  }
  await deleting;
  await drawList();
  (list.querySelector("a") ?? byId("new-chat")).focus();
}

function row(summary) {
  const { id, title, time } = summary;
  const link = element("a", { href: `#${id}`, title: new Date(time).toLocaleString() }, title);
  link.ariaCurrent = id === current.id;
  const button = quietButton("×", () => remove(summary), { ariaLabel: `Delete ${title}` });
  return element("li", {}, [link, button]);
}

async function drawList() {
  const saved = await loadSummaries().catch(() => []);
  const unsaved = [...opened.values()].filter((one) => one.saveFailed).map((one) => one.summary);
  const summaries = new Map([...saved, ...unsaved].map((one) => [one.id, one]));
  const rows = [...summaries.values()].sort((one, other) => other.time - one.time).map(row);
  const focused = list.querySelector("li:focus-within a")?.href;
  list.replaceChildren(...rows);
  rows.find((one) => one.firstChild.href === focused)?.firstChild.focus({ preventScroll: true });
}

export function startChats() {
  onhashchange = () => {
    clearProblem();
    readAddress();
  };
  onChangeElsewhere(() => {
    current.load();
    drawList();
  });
  onpagehide = () => opened.forEach((one) => one.stashReply());
  return readAddress();
}
