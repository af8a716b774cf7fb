// The line above the composer that says what went wrong.

import { byId } from "./dom.js";

const READING_MS = 3000;

let expires = Infinity;

/** A `passing` problem is one of reaching the server, and ends when the server answers again. */
export function report({ message, passing }) {
  byId("problem").textContent = message;
  expires = passing ? performance.now() + READING_MS : Infinity;
}

export const clearProblem = () => report({ message: "" });

export function serverAnswered() {
  if (performance.now() > expires) clearProblem();
}
