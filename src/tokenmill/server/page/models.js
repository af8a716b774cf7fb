// The choice of a model.

import { servedModels } from "./api.js";
import { byId, element, kindOf, patch, sourcesIn } from "./dom.js";
import { report } from "./problem.js";
import { loadSetting, saveSetting, tabStorage } from "./storage.js";

const select = byId("model");

let models = [];
let speechModel;
let wanted = loadSetting("model", ""); // It is chosen whenever the server lists it.

export const modelNamed = (name) => models.find((model) => model.id === name);

/** Listing dozens of models takes a server a while, and a message may be sent before that. */
export const chosenModel = () => (select.length ? select.value : wanted);

const hears = () => modelNamed(select.value)?.input_modalities?.includes("audio");

/** The model that writes a recording down, if the chosen one cannot hear it. */
export const transcriber = () => (hears() ? undefined : speechModel);

/** Warns of an attachment that the chosen model is known not to read. */
export function checkAttachments() {
  const inputs = modelNamed(select.value)?.input_modalities;
  const kinds = sourcesIn(byId("attachments")).map(kindOf);
  const unread = inputs && kinds.find((kind) => !inputs.includes(kind));
  const name = { image: "images", video: "videos", audio: "recordings" }[unread];
  const textContent = `This model cannot read ${name}. Remove them, or choose another model.`;
  Object.assign(byId("text-only"), { hidden: !unread, textContent });
}

export async function listModels() {
  try {
    const served = await servedModels();
    models = served.filter((model) => model.task === "generate");
    speechModel = served.find((model) => model.task === "transcribe")?.id;
  } catch (error) {
    return report(error);
  }
  const chosen =
    modelNamed(wanted) ?? modelNamed(select.value) ?? models.find(isLoaded) ?? models[0];
  patch(select, options());
  select.value = chosen?.id ?? "";
  tabStorage.set("model", (wanted ||= select.value)); // A reload keeps the default too.
  byId("no-model").hidden = models.length > 0;
  byId("starters").hidden = !models.length;
  showChoice();
}

const isLoaded = (model) => model.loaded !== false;

function options() {
  const option = ({ id }) => new Option(id, id);
  if (!models.length) return [new Option("No chat model", "")];
  const sorted = models.toSorted((one, other) => one.id.localeCompare(other.id));
  if (models.every(isLoaded)) return sorted.map(option);
  const unloaded = sorted.filter((model) => !isLoaded(model));
  return [
    element("optgroup", { label: "Loaded" }, sorted.filter(isLoaded).map(option)),
    element("optgroup", { label: "Loads on first use" }, unloaded.map(option)),
  ].filter((group) => group.children.length);
}

function showChoice() {
  const parts = select.selectedOptions[0].text.split(/(?<=[/:])/);
  byId("model-name").replaceChildren(...parts.flatMap((part) => [part, element("wbr")]));
  byId("record").hidden = !(navigator.mediaDevices && (hears() || speechModel));
  checkAttachments();
}

select.onchange = () => {
  saveSetting("model", (wanted = select.value));
  showChoice();
};
