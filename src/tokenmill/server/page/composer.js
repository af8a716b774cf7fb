// The message being written, and its attachments.

import { transcribe } from "./api.js";
import { current, say } from "./chat.js";
import { byId, isSendKey, sourcesIn, thumbnail } from "./dom.js";
import { checkAttachments, transcriber } from "./models.js";
import { report } from "./problem.js";
import { tabStorage } from "./storage.js";

const [form, message, files, attachments] = ["composer", "message", "files", "attachments"].map(
  byId,
);

function write(text) {
  message.value = text;
  tabStorage.set("draft", text);
}

function saveImages() {
  byId("images-unsaved").hidden = tabStorage.set("draft images", sourcesIn(attachments));
  checkAttachments();
}

function attach(src) {
  const onRemoved = () => {
    saveImages();
    message.focus();
  };
  attachments.append(thumbnail(src, onRemoved));
  saveImages();
}

async function attachFiles(chosen) {
  for (const file of [...chosen]) {
    if (!/^(image|video|audio)\//.test(file.type))
      report({ message: `${file.name} is not an image, a video or a recording.` });
    else if (file.type.startsWith("audio/") && transcriber())
      await transcribe(transcriber(), file).then(dictate, report);
    else
      await dataUrl(file).then(attach, () => report({ message: `${file.name} cannot be read.` }));
  }
}

const dictate = (text) => write(`${message.value} ${text.trim()}`.trimStart());

/** Records from the microphone until the button is pressed again. */
async function record() {
  const button = byId("record");
  button.onclick = null; // The browser may first ask for permission.
  try {
    const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
    const recorder = new MediaRecorder(stream);
    const recorded = new Promise((resolve) => (recorder.ondataavailable = resolve));
    recorder.start();
    Object.assign(button, { textContent: "Stop recording", onclick: () => recorder.stop() });
    const { data } = await recorded;
    for (const track of stream.getTracks()) track.stop();
    attachFiles([new File([data], "recording", { type: data.type })]);
  } catch (error) {
    report({ message: `The microphone cannot be used: ${error.message}` });
  }
  Object.assign(button, { textContent: "Record", onclick: record });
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

/** A spreadsheet copies a picture of its cells beside their text, and the text is what is meant. */
function paste(event) {
  const { files } = event.clipboardData;
  const lines = event.clipboardData.getData("text/plain").split(/[\r\n]+/);
  const namesFile = (line) => [...files].some((file) => line.endsWith(file.name));
  if (lines.every((line) => !line.trim() || namesFile(line))) takeFiles(event, files);
}

function takeFiles(event, files) {
  if (!files.length) return;
  event.preventDefault();
  attachFiles(files);
}

async function submit(event) {
  event.preventDefault();
  const [text, images] = [message.value.trimEnd(), sourcesIn(attachments)];
  if (current.streaming || !(text || images.length)) return;
  write("");
  attachments.replaceChildren();
  saveImages();
  if (await say({ text, images })) return;
  write(`${text}\n${message.value}`.trimEnd());
  images.forEach(attach);
}

export function startComposer() {
  message.value ||= tabStorage.get("draft") ?? "";
  tabStorage.get("draft images")?.forEach(attach);
  message.oninput = () => tabStorage.set("draft", message.value);
  form.onsubmit = submit;
  message.onkeydown = (event) => {
    if (isSendKey(event)) submit(event);
  };
  byId("stop").onclick = () => {
    current.stop();
    message.focus();
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !event.target.closest("dialog")) current.stop();
  };

  byId("attach").onclick = () => files.click();
  byId("record").onclick = record;
  files.onchange = () => {
    attachFiles(files.files);
    files.value = "";
  };
  message.onpaste = paste;
  byId("chat").ondrop = (event) => takeFiles(event, event.dataTransfer.files);
  byId("chat").ondragover = (event) => event.preventDefault();

  for (const starter of byId("starters").children) {
    starter.onclick = () => say({ text: starter.textContent, images: [] });
  }
}
