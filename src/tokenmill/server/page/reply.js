// The view of one reply, as it grows and once it has ended.

import { copyButton } from "./copy.js";
import { curl } from "./curl.js";
import { element, patch, quietButton } from "./dom.js";
import { count, duration } from "./format.js";
import { codeBlock, markdown } from "./markdown.js";
import { modelNamed } from "./models.js";
import { Tokens } from "./tokens.js";

const ENDINGS = {
  length: "reached the token limit",
  abort: "cut short by the server",
  stopped: "stopped",
};

export class Reply {
  #turn;
  #request;
  #retry;
  #footer = null;

  #tokens = new Tokens();
  #summary = element("summary");
  #thoughts = element("div.prose");
  #fold = element("details.reasoning", { hidden: true }, [this.#summary, this.#thoughts]);
  #prose = element("div.prose");
  #cards = element("div.calls");
  #note = element("p.note");
  #text = element("div", {}, [this.#fold, this.#prose]);
  versions = element("span.versions");
  node = element("article.reply", {}, [this.#text, this.#tokens.node, this.#cards, this.#note]);

  /** `request` gives the request that it answers, and `retry` asks for another reply. */
  constructor(turn, request, retry) {
    [this.#turn, this.#request, this.#retry] = [turn, request, retry];
    this.#prose.classList.toggle("json", Boolean(turn.settings.response_format));
    this.#showTokens(Boolean(turn.settings.logprobs));
  }

  draw(isStreaming) {
    if (this.#footer) return;
    const { content, reasoning, calls, scores, settings } = this.#turn;
    this.node.ariaBusy = isStreaming;
    this.#summary.textContent =
      isStreaming && !content && !calls.length ? "Thinking…" : "Reasoning";
    this.#fold.hidden = !reasoning;
    patch(this.#thoughts, markdown(reasoning));
    const isJson = settings.response_format && content;
    patch(this.#prose, isJson ? [codeBlock(content, "json")] : markdown(content));
    const card = ({ function: call }) => codeBlock(call.arguments, `Tool call: ${call.name}`);
    patch(this.#cards, calls.map(card));
    this.#tokens.draw(scores);
    this.#note.textContent = isStreaming ? whyWaiting(this.#turn) : whyNoAnswer(this.#turn);
    if (!isStreaming) this.#end();
  }

  #end() {
    const { content, error, finish, unfinished, scores, settings } = this.#turn;
    if (error) this.node.append(element("p.problem", { role: "alert" }, error));
    const ending = unfinished ? "unfinished" : ENDINGS[finish];
    const model = settings.model?.split("/").at(-1);
    const facts = [...figures(this.#turn), ending, model].filter(Boolean);
    const retry = quietButton("Retry", () => this.#retry());
    retry.classList.add("sends");
    const actions = element("div.actions", {}, [
      this.versions,
      retry,
      scores.length > 0 && this.#tokensButton(),
      content && copyButton("Copy", () => content),
      copyButton("Copy as curl", () => curl(this.#request())),
    ]);
    if (!scores.length) this.#showTokens(false);
    this.#footer = element("footer", {}, [element("span", {}, facts.join(" · ")), actions]);
    this.node.append(this.#footer);
  }

  #tokensButton() {
    const toggle = () => this.#showTokens((button.ariaPressed = !this.#text.hidden));
    const button = quietButton("Tokens", toggle, { ariaPressed: true });
    return button;
  }

  #showTokens(show) {
    this.#text.hidden = show;
    this.#tokens.node.hidden = !show;
  }
}

function figures({ usage, times: { sent, first, last } }) {
  if (!usage) return [];
  const tokens = usage.completion_tokens;
  return [
    `${count(tokens)} ${tokens === 1 ? "token" : "tokens"}`,
    tokens > 1 && last > first && `${count((1000 * (tokens - 1)) / (last - first))} tokens/s`,
    `first in ${duration((first - sent) / 1000)}`,
  ];
}

function whyWaiting({ times, settings: { model } }) {
  return !times.first && modelNamed(model)?.loaded === false ? `Loading ${model}…` : "";
}

function whyNoAnswer({ content, calls, error, finish, unfinished, settings }) {
  if (content.trim() || calls.length || error) return "";
  if (unfinished)
    return "No answer had come when the page was left, or another tab still waits for it.";
  if (finish === "length")
    return "The token limit came before any answer. Raise Max tokens, or start a new chat.";
  if (finish !== "stop") return "The reply was stopped before any answer.";
  const orStop = settings.stop ? ", or wrote the “Stop at” text," : "";
  return `The model ended its reply${orStop} before any answer.`;
}
