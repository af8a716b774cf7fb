// Starts the page, and runs its header.

import { address } from "./api.js";
import { newChat, startChats } from "./chats.js";
import { startComposer } from "./composer.js";
import { byId } from "./dom.js";
import { askForKey } from "./key.js";
import { startLive } from "./live.js";
import { listModels } from "./models.js";
import { clearProblem } from "./problem.js";

const views = document.querySelectorAll("nav button"); // Only a narrow screen shows them.

function show(view) {
  document.body.dataset.view = view;
  for (const button of views) button.ariaPressed = button.value === view;
}

// The second click of a double click must not press what the first put there, as Stop after Send.
let firstPressed;
function ignoreStrayClick(event) {
  const control = event.target.closest("button, a, summary");
  const name = control?.ariaLabel ?? control?.textContent;
  if (event.detail < 2) firstPressed = name;
  else if (name !== firstPressed) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", ignoreStrayClick, { capture: true });
for (const button of views) button.onclick = () => show(button.value);
byId("new-chat").onclick = () => {
  newChat();
  show("chat");
  byId("message").focus();
};
byId("chat-list").onclick = ({ target }) => {
  if (target.closest("a")) show("chat");
};
byId("enter-key").onclick = async () => {
  if (!(await askForKey())) return;
  clearProblem();
  byId("message").focus();
  listModels();
};
byId("address").textContent = address("v1");
startChats();
startComposer();
await listModels(); // It asks for the key, which the live view never does.
startLive(listModels);
