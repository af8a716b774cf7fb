// From the settings form to a request. A field that is left empty is not sent.

import { byId } from "./dom.js";

const RIVALS = 5;
const STRING = { type: "string" };
const record = (properties) => ({ type: "object", properties, required: Object.keys(properties) });
const EXAMPLES = {
  schema: record({ answer: STRING, confident: { type: "boolean" } }),
  tools: [
    { type: "function", function: { name: "get_weather", parameters: record({ city: STRING }) } },
  ],
};

const form = byId("fields");
const fields = form.elements;

for (const button of form.querySelectorAll("button")) {
  button.onclick = () =>
    (fields[button.value].value = JSON.stringify(EXAMPLES[button.value], null, 2));
}

/** Throws if a field cannot be read. Ranges are for the server to check. */
export function chatRequest(messages) {
  const [system, schema] = [fields.system.value.trim(), json(fields.schema)];
  return {
    model: fields.model.value || undefined,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries([...form.querySelectorAll("[type=number]")].map(number)),
    stop: fields.stop.value || undefined,
    reasoning_effort: fields.reasoning_effort.value || undefined,
    tools: json(fields.tools),
    ...(schema !== undefined && {
      response_format: { type: "json_schema", json_schema: { name: "reply", schema } },
    }),
    ...(fields.logprobs.checked && { logprobs: true, top_logprobs: RIVALS }),
    stream: true,
    stream_options: { include_usage: true },
  };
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
