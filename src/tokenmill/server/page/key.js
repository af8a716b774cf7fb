// The API key: asked for when the server wants one, and kept until the tab closes.

import { byId } from "./dom.js";

const NAME = `key for ${location.pathname}`;

let key = "";
try {
  key = sessionStorage.getItem(NAME) ?? "";
} catch {
  // With storage blocked, the key lasts until a reload.
}

export const currentKey = () => key;

/** Resolves to false if the prompt is dismissed. */
export async function askForKey() {
  const dialog = byId("key-dialog");
  byId("key-refused").hidden = !key;
  byId("key").value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((closed) => dialog.addEventListener("close", closed, { once: true }));
  if (!dialog.returnValue) return false;
  key = byId("key").value.trim();
  try {
    sessionStorage.setItem(NAME, key);
  } catch {
    // As above.
  }
  return true;
}
