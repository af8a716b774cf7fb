// The conversation that is shown, and what its reader can do with it.

import { Conversation } from "./conversation.js";
import { byId, element, isTouch, patch, quietButton } from "./dom.js";
import { resultsEditor } from "./editor.js";
import { clearProblem, report } from "./problem.js";
import { Prompt } from "./prompt.js";
import { Reply } from "./reply.js";
import { follow } from "./scroll.js";
import { chatSettings } from "./settings.js";
import { isReply, wholeCalls } from "./turns.js";

const log = byId("log");
const views = new WeakMap(); // By turn. A view that is kept keeps its focus, folds and selection.

export let current = new Conversation();

export const say = (prompt) => send(current.leaf, prompt);

export function show(conversation) {
  current.removeEventListener("change", draw);
  current.removeEventListener("chunk", drawChunk);
  current = conversation;
  current.addEventListener("change", draw);
  current.addEventListener("chunk", drawChunk);
  follow();
  draw();
}

/** Resolves to false if there was no reply, and so nothing has joined the conversation. */
async function send(parent, prompt) {
  const conversation = current;
  if (conversation.streaming) return false;
  clearProblem();
  follow();
  if (!isTouch()) byId("message").focus();
  try {
    const mayUndo = () => conversation === current;
    await conversation.send({ parent, prompt, settings: chatSettings(), mayUndo });
    return true;
  } catch (error) {
    report(error);
    return false;
  }
}

function viewOf(turn) {
  if (!views.has(turn)) {
    const resend = (prompt) => send(current.parent(turn), prompt);
    const request = () => current.request(turn);
    views.set(turn, isReply(turn) ? new Reply(turn, request, resend) : new Prompt(turn, resend));
  }
  return views.get(turn);
}

function draw() {
  const { leaf, streaming, saveFailed } = current;
  const nodes = current.path().map((turn) => {
    const view = viewOf(turn);
    if (isReply(turn)) view.draw(turn === streaming);
    patch(view.versions, versions(turn));
    return view.node;
  });
  const calls = leaf && !streaming && wholeCalls(leaf);
  if (calls) nodes.push((viewOf(leaf).results ??= resultsForm(leaf, calls)));

  for (const node of [...log.children]) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, at) => node.parentNode || log.insertBefore(node, log.children[at]));
  for (const button of log.querySelectorAll(".sends")) button.disabled = Boolean(streaming);
  byId("send").hidden = Boolean(streaming);
  byId("stop").hidden = !streaming;
  byId("unsaved").hidden = !saveFailed;
}

let frame = 0;
function drawChunk() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    if (current.streaming) viewOf(current.streaming).draw(true);
  });
}

function resultsForm(reply, calls) {
  const results = calls.map(({ id, function: call }) => ({ id, call, content: "" }));
  return resultsEditor({ name: reply.id, results, send: (prompt) => send(reply, prompt) });
}

/** The arrows that step through a turn's edits or retries. */
function versions(turn) {
  const siblings = () => current.children(turn.parent);
  if (siblings().length < 2) return [];
  const arrow = (mark, ariaLabel, step) => {
    const choose = () => {
      const other = siblings().at((siblings().indexOf(turn) + step) % siblings().length);
      current.select(other);
      viewOf(other).versions.querySelector(`[aria-label="${ariaLabel}"]`).focus();
    };
    return quietButton(mark, choose, { ariaLabel });
  };
  return [
    arrow("‹", "Previous version", -1),
    element("span", {}, `${siblings().indexOf(turn) + 1}/${siblings().length}`),
    arrow("›", "Next version", 1),
  ];
}
