// A reply's tokens, coloured by probability. A pointer or the arrow keys show one's rivals.

import { element } from "./dom.js";
import { percent } from "./format.js";

const STEPS = { ArrowLeft: "previousSibling", ArrowRight: "nextSibling" };

export class Tokens {
  #decoder = new TextDecoder(); // A token may end inside a character.
  #scores = new Map();
  #chosen = null;
  #text = element("div.tokens", { tabIndex: 0, role: "group", ariaLabel: "Tokens" });
  #rivals = element(
    "p.rivals",
    { role: "status" },
    "Redder is less likely. Pick a token to see its rivals.",
  );
  node = element("div", {}, [this.#text, this.#rivals]);

  constructor() {
    this.#text.onpointerover = (event) => this.#choose(event.target);
    this.#text.onkeydown = (event) => {
      if (!(event.key in STEPS)) return;
      event.preventDefault();
      this.#choose(this.#chosen ? this.#chosen[STEPS[event.key]] : this.#text.firstChild);
    };
  }

  add(score) {
    const bytes = score.bytes && Uint8Array.from(score.bytes);
    const span = element(
      "span",
      {},
      bytes ? this.#decoder.decode(bytes, { stream: true }) : score.token,
    );
    span.style.setProperty("--chance", Math.exp(score.logprob).toFixed(3));
    this.#scores.set(span, score);
    this.#text.append(span);
  }

  #choose(span) {
    const score = this.#scores.get(span);
    if (!score) return;
    this.#chosen?.classList.remove("chosen");
    (this.#chosen = span).classList.add("chosen");
    const rivals = (score.top_logprobs ?? []).filter((other) => other.token !== score.token);
    const chip = ({ token, logprob }) =>
      element("span", {}, [
        element("code", {}, JSON.stringify(token)),
        ` ${percent(Math.exp(logprob))}`,
      ]);
    this.#rivals.replaceChildren(...[score, ...rivals].map(chip));
  }
}
