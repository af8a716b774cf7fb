// The two kinds of turn, as plain records. A prompt has the user's text and images, or tools'
// results. A reply has its request's settings, and all that the stream has brought.

import { kindOf } from "./dom.js";

export const newReply = (settings) => ({
  settings,
  content: "",
  reasoning: "",
  calls: [],
  scores: [],
  times: { sent: performance.now() },
  unfinished: true,
});

export const isReply = (turn) => "settings" in turn;
export const isEmpty = (reply) => !(reply.content.trim() || reply.reasoning || reply.calls.length);

/** Calls that were cut off may not be JSON. */
export const wholeCalls = (reply) => (reply.finish === "tool_calls" ? reply.calls : undefined);

export function addChunk(reply, { choices: [choice], usage }) {
  reply.usage = usage ?? reply.usage;
  if (!choice) return;
  const { content, reasoning, reasoning_content, tool_calls } = choice.delta;
  reply.times.last = performance.now();
  reply.times.first ??= reply.times.last;
  reply.content += content ?? "";
  reply.reasoning += reasoning ?? reasoning_content ?? "";
  reply.finish ??= choice.finish_reason;
  for (const { index, id, function: part } of tool_calls ?? []) {
    reply.calls[index] ??= { id, type: "function", function: { name: part.name, arguments: "" } };
    reply.calls[index].function.arguments += part.arguments ?? "";
  }
  reply.scores.push(...(choice.logprobs?.content ?? []));
}

/** What a turn adds to a request's history. An empty reply adds nothing. */
export function asMessages(turn) {
  if (isReply(turn)) {
    const [reasoning, tool_calls] = [turn.reasoning || undefined, wholeCalls(turn)];
    if (!(turn.content.trim() || reasoning || tool_calls)) return [];
    return [{ role: "assistant", content: turn.content, reasoning, tool_calls }];
  }
  const { text, images, results } = turn;
  if (results)
    return results.map(({ id, content }) => ({ role: "tool", tool_call_id: id, content }));
  const parts = images.map((url) => {
    const type = `${kindOf(url)}_url`; // Videos and recordings are kept among the images.
    return { type, [type]: { url } };
  });
  if (text) parts.push({ type: "text", text });
  return [{ role: "user", content: images.length ? parts : text }];
}
