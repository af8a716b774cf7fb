// One reply: it folds the stream's chunks into a message, and shows that as it grows.

import { copyButton } from "./copy.js";
import { curl } from "./curl.js";
import { element, patch } from "./dom.js";
import { count, duration } from "./format.js";
import { codeBlock, markdown } from "./markdown.js";
import { Tokens } from "./tokens.js";

const ENDINGS = { length: "reached the token limit", abort: "cut short by the server" };

export class Reply {
  #request;
  #content = "";
  #reasoning = "";
  #calls = [];
  #finish;
  #usage;
  #times = { sent: performance.now() };
  #frame = 0;

  #tokens = new Tokens();
  #summary = element("summary");
  #thoughts = element("div.prose");
  #fold = element("details.reasoning", { hidden: true }, [this.#summary, this.#thoughts]);
  #prose = element("div.prose");
  #cards = element("div.calls");
  #text = element("div", {}, [this.#fold, this.#prose]);
  node = element("article.reply", { ariaBusy: true }, [this.#text, this.#tokens.node, this.#cards]);

  constructor(request) {
    this.#request = request;
    this.#prose.classList.toggle("json", Boolean(request.response_format));
    this.#showTokens(Boolean(request.logprobs));
  }

  get isEmpty() {
    return !(this.#content || this.#reasoning || this.#calls.length);
  }

  /** For the history. Calls that were cut off may not be JSON, so they are left out. */
  get message() {
    return {
      role: "assistant",
      content: this.#content,
      reasoning: this.#reasoning || undefined,
      tool_calls: this.#finish === "tool_calls" ? this.#calls : undefined,
    };
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    if (!choice) return;
    const { content, reasoning, reasoning_content, tool_calls } = choice.delta;
    this.#times.last = performance.now();
    this.#times.first ??= this.#times.last;
    this.#content += content ?? "";
    this.#reasoning += reasoning ?? reasoning_content ?? "";
    this.#finish ??= choice.finish_reason;
    for (const { index, id, function: part } of tool_calls ?? []) {
      this.#calls[index] ??= { id, type: "function", function: { name: part.name, arguments: "" } };
      this.#calls[index].function.arguments += part.arguments ?? "";
    }
    for (const score of choice.logprobs?.content ?? []) this.#tokens.add(score);
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  end({ stopped, error }) {
    this.node.ariaBusy = false;
    this.#draw();
    if (error) this.node.append(element("p.problem", { role: "alert" }, error.message));
    const facts = [...this.#figures(), stopped ? "stopped" : ENDINGS[this.#finish]];
    const note = element("span", {}, facts.filter(Boolean).join(" · "));
    const actions = element("div", {}, [
      this.#request.logprobs && this.#tokensButton(),
      this.#content && copyButton("Copy", () => this.#content),
      copyButton("Copy as curl", () => curl(this.#request)),
    ]);
    this.node.append(element("footer", {}, [note, actions]));
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const thinking = this.node.ariaBusy === "true" && !this.#content && !this.#calls.length;
    this.#summary.textContent = thinking ? "Thinking…" : "Reasoning";
    this.#fold.hidden = !this.#reasoning;
    patch(this.#thoughts, markdown(this.#reasoning));
    const isJson = this.#request.response_format && this.#content;
    patch(this.#prose, isJson ? [codeBlock(this.#content, "json")] : markdown(this.#content));
    const card = ({ function: call }) => codeBlock(call.arguments, `Tool call: ${call.name}`);
    patch(this.#cards, this.#calls.map(card));
  }

  #figures() {
    if (!this.#usage) return [];
    const { sent, first, last } = this.#times;
    const tokens = this.#usage.completion_tokens;
    return [
      `${count(tokens)} ${tokens === 1 ? "token" : "tokens"}`,
      tokens > 1 && last > first && `${count((1000 * (tokens - 1)) / (last - first))} tokens/s`,
      `first in ${duration((first - sent) / 1000)}`,
    ];
  }

  #tokensButton() {
    const button = element("button.quiet", { type: "button", ariaPressed: true }, "Tokens");
    button.onclick = () => this.#showTokens((button.ariaPressed = !this.#text.hidden));
    return button;
  }

  #showTokens(show) {
    this.#text.hidden = show;
    this.#tokens.node.hidden = !show;
  }
}
