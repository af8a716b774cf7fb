// The message being written, and its images.

import { isBusy, report, say, stop } from "./chat.js";
import { byId, element } from "./dom.js";

const [form, message, files, attachments] = ["composer", "message", "files", "attachments"].map(
  byId,
);

function attach(src) {
  const button = element(
    "button",
    { type: "button", ariaLabel: "Remove image" },
    element("img", { src, alt: "" }),
  );
  button.onclick = () => {
    button.remove();
    message.focus();
  };
  attachments.append(button);
}

async function attachFiles(chosen) {
  for (const file of [...chosen]) {
    if (!file.type.startsWith("image/")) report(`${file.name} is not an image.`);
    else await dataUrl(file).then(attach, () => report(`${file.name} cannot be read.`));
  }
}

function dataUrl(file) {
  return new Promise((resolve, onerror) => {
    const reader = Object.assign(new FileReader(), {
      onerror,
      onload: () => resolve(reader.result),
    });
    reader.readAsDataURL(file);
  });
}

function takeFiles(event) {
  const { files } = event.clipboardData ?? event.dataTransfer;
  if (!files.length) return;
  event.preventDefault();
  attachFiles(files);
}

async function submit(event) {
  event.preventDefault();
  const text = message.value.trim();
  const images = [...attachments.querySelectorAll("img")].map((image) => image.src);
  if (isBusy() || !(text || images.length)) return;
  message.value = "";
  attachments.replaceChildren();
  message.focus();
  if (await say(text, images)) return;
  message.value = `${text}\n${message.value}`.trim();
  images.forEach(attach);
}

export function startComposer() {
  form.onsubmit = submit;
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (!matchMedia("(pointer: coarse)").matches) submit(event); // A phone has no Shift+Enter.
  };
  byId("stop").onclick = () => {
    stop();
    message.focus();
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !event.target.closest("dialog")) stop();
  };

  byId("attach").onclick = () => files.click();
  files.onchange = () => {
    attachFiles(files.files);
    files.value = "";
  };
  message.onpaste = byId("chat").ondrop = takeFiles;
  byId("chat").ondragover = (event) => event.preventDefault();

  for (const starter of byId("starters").children) {
    starter.onclick = () => {
      message.value = starter.textContent;
      form.requestSubmit();
    };
  }
}
