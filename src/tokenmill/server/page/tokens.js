// A reply's tokens, coloured by probability. A pointer or the arrow keys show one's rivals.

import { byId, element } from "./dom.js";
import { percent } from "./format.js";

const GAP = 4; // Pixels between a token and its rivals.

export class Tokens {
  #decoder = new TextDecoder(); // A token may end inside a character.
  #scores = new Map();
  #chosen = null;
  #text = element("div.tokens", { tabIndex: 0, role: "group", ariaLabel: "Tokens" });
  #rivals = element("p.rivals", { role: "status" });
  #hint = element("p.note", {}, "Redder is less likely. Pick a token to see its rivals.");
  node = element("div.scored", {}, [this.#text, this.#rivals, this.#hint]);

  constructor() {
    // Not pointerover, which also fires when the keys scroll another token under a still pointer.
    this.#text.onpointermove = this.#text.onclick = (event) => this.#choose(event.target);
    this.#text.onkeydown = (event) => {
      const { firstChild, lastChild } = this.#text;
      const span = {
        ArrowLeft: this.#chosen?.previousSibling ?? firstChild,
        ArrowRight: this.#chosen ? this.#chosen.nextSibling : firstChild,
        Home: firstChild,
        End: lastChild,
      }[event.key];
      if (!span) return;
      event.preventDefault();
      span.scrollIntoView({ block: "nearest" });
      this.#choose(span);
    };
  }

  /** Adds those of a reply's scores that are new. */
  draw(scores) {
    for (const score of scores.slice(this.#scores.size)) this.#add(score);
  }

  #add(score) {
    const bytes = score.bytes && Uint8Array.from(score.bytes);
    const text = bytes ? this.#decoder.decode(bytes, { stream: true }) : score.token;
    const span = element("span", {}, text);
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
    this.#place(span);
  }

  /** Puts the rivals under the token, or over it where the window ends. */
  #place(span) {
    const [token, frame, view] = [span, this.node, byId("scroller")].map((node) =>
      node.getBoundingClientRect(),
    );
    const { offsetWidth: width, offsetHeight: height, style } = this.#rivals;
    const fitsUnder = token.bottom + GAP + height <= view.bottom;
    style.top = `${(fitsUnder ? token.bottom + GAP : token.top - GAP - height) - frame.top}px`;
    style.left = `${Math.min(token.left - frame.left, frame.width - width)}px`;
  }
}
