// A button that copies text.

import { byId, element } from "./dom.js";

/** `text` is called with the button, when that is pressed. */
export function copyButton(label, text) {
  const button = element("button.quiet", { type: "button" }, label);
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text(button));
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = label), 1500);
    } catch {
      // There is no clipboard on plain HTTP from another machine.
      byId("copy-text").value = text(button);
      byId("copy-dialog").showModal();
      byId("copy-text").select();
    }
  };
  return button;
}
