// The server's routes. Paths are relative, so a proxy may serve the page under a prefix.

import { askForKey, currentKey } from "./key.js";

export const CHAT = "v1/chat/completions";

export const address = (path) => new URL(path, location.origin + location.pathname).href;

async function request(path, options = {}, mayAsk = true) {
  const headers = options.body instanceof FormData ? {} : { "content-type": "application/json" };
  if (currentKey()) headers.authorization = `Bearer ${currentKey()}`;
  const response = await fetch(address(path), { ...options, headers }).catch((cause) => {
    throw Object.assign(new Error("The server cannot be reached.", { cause }), { passing: true });
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 401 && mayAsk && (await askForKey())) return request(path, options);
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with ${status}.`;
  // An answer that is not in the API's form is a proxy's, given while the server is away.
  const passing = status === 401 || (status >= 502 && !body?.error);
  throw Object.assign(new Error(message), { status, passing });
}

export async function servedModels() {
  return (await (await request("v1/models")).json()).data;
}

export async function transcribe(model, file) {
  const body = new FormData();
  body.set("model", model);
  body.set("file", file);
  return (await (await request("v1/audio/transcriptions", { method: "POST", body })).json()).text;
}

export async function metricsText() {
  return (await request("metrics", { signal: AbortSignal.timeout(5000) }, false)).text();
}

/** Yields a reply's chunks, and throws unless the stream reaches its end. */
export async function* chatChunks(body, signal) {
  const response = await request(CHAT, { method: "POST", body: JSON.stringify(body), signal });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection closed before the reply ended.");
}

/** A broken connection only ends them. */
async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
