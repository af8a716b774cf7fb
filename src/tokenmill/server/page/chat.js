// The conversation: its history, and the one request that may be open.

import { chatChunks } from "./api.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";
import { chatRequest } from "./settings.js";

const [log, scroller] = [byId("log"), byId("scroller")];

let history = [];
let open = null; // The request's AbortController.

export const isBusy = () => open !== null;
export const stop = () => open?.abort();
export const report = (problem) => (byId("problem").textContent = problem);

export function clear() {
  stop();
  history = [];
  log.replaceChildren();
  report("");
}

/** Resolves to false if the message got no reply, and so has not joined the history. */
export function say(text, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  const pictures = images.map((src) => element("img", { src, alt: "Your image" }));
  const bubble = element("article.user", {}, [...pictures, text && element("p", {}, text)]);
  return exchange([{ role: "user", content: images.length ? parts : text }], bubble);
}

async function exchange(messages, bubble) {
  const own = history; // A new chat may begin meanwhile.
  let request, error;
  try {
    request = chatRequest([...own, ...messages]);
  } catch (unreadable) {
    report(unreadable.message);
    return false;
  }
  const [reply, controller] = [new Reply(request), new AbortController()];
  const turn = element("div.turn", {}, [bubble, reply.node]);
  report("");
  log.append(turn);
  following = true;
  setOpen(controller);
  try {
    for await (const chunk of chatChunks(request, controller.signal)) reply.add(chunk);
  } catch (failure) {
    if (!controller.signal.aborted) error = failure;
  }
  setOpen(null);
  if (error && reply.isEmpty) {
    turn.remove();
    report(error.message);
    return false;
  }
  const { message } = reply;
  own.push(...messages, message);
  reply.end({ stopped: controller.signal.aborted, error });
  turn.previousSibling?.querySelector(".results")?.remove();
  if (message.tool_calls) turn.append(resultsForm(message.tool_calls));
  return true;
}

function setOpen(controller) {
  open = controller;
  byId("send").hidden = isBusy();
  byId("stop").hidden = !isBusy();
}

/** The page runs no tool. Its reader says what each one returned. */
function resultsForm(calls) {
  const inputs = calls.map(() => element("input"));
  const label = (call, at) => element("label", {}, [`Result of ${call.function.name}`, inputs[at]]);
  const form = element("form.results", {}, [
    ...calls.map(label),
    element("button", {}, "Send results"),
  ]);
  form.onsubmit = (event) => {
    event.preventDefault();
    if (isBusy()) return;
    const results = calls.map(({ id }, at) => ({
      role: "tool",
      tool_call_id: id,
      content: inputs[at].value,
    }));
    const shown = results.map(({ content }) => element("p", {}, element("code", {}, content)));
    byId("message").focus();
    exchange(results, element("article.user", {}, shown));
  };
  return form;
}

// The view follows the end of the log, unless the reader has scrolled up from it.
let following = true;
let lastTop = 0;
scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
};
new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight)).observe(log);
