// The API key: asked for when the server wants one, and kept until the tab closes.

import { byId } from "./dom.js";
import { tabStorage } from "./storage.js";

let key = tabStorage.get("API key") ?? "";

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
  tabStorage.set("API key", key);
  return true;
}
