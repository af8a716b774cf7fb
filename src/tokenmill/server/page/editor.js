// Forms in the log, for editing a message and for giving tools' results. A reload keeps their text.

import { element, isSendKey, quietButton, sourcesIn, thumbnail } from "./dom.js";
import { tabStorage } from "./storage.js";

const draftName = (name) => `draft of ${name}`;

export const hasDraft = (name) => tabStorage.get(draftName(name)) !== null;

export function messageEditor({ text, images, ...options }) {
  const field = element("textarea", { value: text, ariaLabel: "Edited message" });
  const pictures = element("div.attachments");
  pictures.append(...images.map((src) => thumbnail(src, () => field.focus())));
  const read = () => {
    const kept = sourcesIn(pictures);
    return (field.value.trim() || kept.length) && { text: field.value.trimEnd(), images: kept };
  };
  return editor({ ...options, label: "Send edit", children: [pictures, field], read });
}

/** The page runs no tool. Its reader says what each one returned. */
export function resultsEditor({ results, ...options }) {
  const fields = results.map(({ content }) => element("textarea", { value: content }));
  const children = results.map(({ call }, at) => {
    const number = results.length > 1 ? `${at + 1}. ` : "";
    const caption = [`${number}Result of ${call.name} `, element("code", {}, call.arguments)];
    return element("label", {}, [element("span", {}, caption), fields[at]]);
  });
  const read = () => ({
    results: results.map((one, at) => ({ ...one, content: fields[at].value })),
  });
  return editor({ ...options, label: "Send results", children, read });
}

/** `read` gives the prompt to `send`. With a `close`, the form can be cancelled. */
function editor({ name, label, children, read, send, close }) {
  const submit = element("button.sends", {}, label);
  const form = element("form.editor", {}, children);
  const fields = [...form.querySelectorAll("textarea")];
  const keep = (values) => tabStorage.set(draftName(name), values);
  const save = () => keep(fields.map((field) => field.value));
  const cancel = () => {
    keep(null);
    close();
  };
  form.append(element("div", {}, [close && quietButton("Cancel", cancel), submit]));
  tabStorage.get(draftName(name))?.forEach((value, at) => (fields[at].value = value));

  form.oninput = save;
  form.onkeydown = (event) => {
    if (event.key === "Escape" && close && !event.isComposing) {
      event.stopPropagation();
      cancel();
    } else if (isSendKey(event) && fields.includes(event.target)) {
      event.preventDefault();
      const empty = fields.length > 1 && fields.find((field) => !field.value);
      if (empty) empty.focus();
      else submit.click();
    }
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const prompt = read();
    if (!prompt) return;
    keep(null);
    if (await send(prompt)) close?.();
    else save();
  };
  return form;
}
