// From the settings form to a request. A field that is left empty is not sent.

import { byId } from "./dom.js";
import { chosenModel } from "./models.js";
import { loadSetting, saveSetting } from "./storage.js";

const RIVALS = 5;
const STRING = { type: "string" };
const record = (properties) => ({ type: "object", properties, required: Object.keys(properties) });
const EXAMPLES = {
  schema: record({ answer: STRING, confident: { type: "boolean" } }),
  tools: [
    { type: "function", function: { name: "get_weather", parameters: record({ city: STRING }) } },
  ],
};
// A schema with none of these allows any reply.
const KEYWORDS = "type properties required items enum const anyOf oneOf allOf $ref".split(" ");

const form = byId("fields");
const fields = form.elements;

const property = (field) => (field.type === "checkbox" ? "checked" : "value");
const save = (field) => saveSetting(field.name, field[property(field)]);

for (const field of form.querySelectorAll("[name]")) {
  field[property(field)] = loadSetting(field.name, field[property(field)]);
}
form.oninput = (event) => save(event.target);

// Each shows only while its field is empty, so an example replaces nothing.
for (const button of form.querySelectorAll("button")) {
  button.onclick = () => {
    const field = fields[button.value];
    field.value = JSON.stringify(EXAMPLES[button.value], null, 2);
    save(field);
    field.focus();
  };
}

/** A request with no history. Throws if a field cannot be read; ranges are for the server to check. */
export function chatSettings() {
  const [system, schema] = [fields.system.value.trim(), json(fields.schema)];
  return {
    model: chosenModel() || undefined,
    messages: system ? [{ role: "system", content: system }] : [],
    ...Object.fromEntries([...form.querySelectorAll("[type=number]")].map(number)),
    stop: fields.stop.value || undefined,
    reasoning_effort: fields.reasoning_effort.value || undefined,
    tools: json(fields.tools),
    response_format: schema === undefined ? undefined : responseFormat(schema),
    ...(fields.logprobs.checked && { logprobs: true, top_logprobs: RIVALS }),
    stream: true,
    stream_options: { include_usage: true },
  };
}

/** Takes a schema, bare or in any of the wrappers that the APIs put around one. */
function responseFormat(given, { name = "reply", strict } = {}) {
  if (given?.type === "json_object" && !given.schema) return given;
  const inner = given?.response_format ?? given?.format ?? given?.json_schema ?? given?.schema;
  const isBare =
    !/^json_/.test(given?.type) && KEYWORDS.some((word) => given?.[word] !== undefined);
  if (isBare) return { type: "json_schema", json_schema: { name, strict, schema: given } };
  if (inner) return responseFormat(inner, given);
  throw new Error('JSON schema: it has no keyword such as "type", so it would allow any reply.');
}

function number(field) {
  if (!field.validity.valid) throw new Error(`${field.name}: ${field.validationMessage}`);
  return [field.name, field.value ? field.valueAsNumber : undefined];
}

function json(field) {
  try {
    return field.value.trim() ? JSON.parse(field.value) : undefined;
  } catch (error) {
    throw new Error(`${field.ariaLabel}: ${error.message}`);
  }
}
