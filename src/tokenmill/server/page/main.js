// Starts the page, and runs its header.

import { address, chatModels } from "./api.js";
import { clear, report } from "./chat.js";
import { startComposer } from "./composer.js";
import { byId } from "./dom.js";
import { startLive } from "./live.js";

const views = document.querySelectorAll("nav button"); // Only a narrow screen shows them.

function show(view) {
  document.body.dataset.view = view;
  for (const button of views) button.ariaPressed = button.value === view;
}

async function listModels() {
  const select = byId("model");
  try {
    const names = await chatModels();
    const option = (name) => new Option(name, name, false, name === select.value);
    select.replaceChildren(
      ...(names.length ? names.map(option) : [new Option("No chat model", "")]),
    );
  } catch (error) {
    report(error.message);
  }
}

for (const button of views) button.onclick = () => show(button.value);
byId("new-chat").onclick = () => {
  clear();
  show("chat");
  byId("message").focus();
};
byId("address").textContent = address("v1");
startComposer();
await listModels(); // It asks for the key, which the live view never does.
startLive(listModels);
