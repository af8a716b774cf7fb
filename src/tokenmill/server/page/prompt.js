// The view of a user's turn: a bubble, or the editor that takes its place.

import { element, preview, quietButton } from "./dom.js";
import { hasDraft, messageEditor, resultsEditor } from "./editor.js";

export class Prompt {
  #turn;
  #resend;
  #edit = quietButton("Edit", () => this.#open().querySelector("textarea").focus());
  versions = element("span.versions");
  node = element("div.prompt");

  /** `resend` sends another prompt in this one's place. */
  constructor(turn, resend) {
    [this.#turn, this.#resend] = [turn, resend];
    this.#edit.classList.add("edit");
    if (hasDraft(turn.id)) this.#open();
    else this.#close();
  }

  #open() {
    const editor = this.#turn.results ? resultsEditor : messageEditor;
    const close = () => this.#close();
    this.node.replaceChildren(
      editor({ ...this.#turn, name: this.#turn.id, send: this.#resend, close }),
    );
    return this.node;
  }

  #close() {
    const { text, images = [], results = [] } = this.#turn;
    const hadFocus = this.node.contains(document.activeElement);
    const bubble = element("article.user", {}, [
      ...images.map((src) => preview(src, { alt: "Your image", controls: true })),
      ...results.map(({ content }) => element("p", {}, element("code", {}, content || "(empty)"))),
      text && element("p", {}, text),
    ]);
    this.node.replaceChildren(bubble, element("div.actions", {}, [this.versions, this.#edit]));
    if (hadFocus) this.#edit.focus();
  }
}
