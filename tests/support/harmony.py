"""A scripted model that writes Harmony."""

import json

from support.scripted_model import save_model
from tokenmill.text.harmony import TOKENS

# It has the published template's limits: one system message, one call, one thought beside it.
TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>"
    "{% if messages[0].role in ['system', 'developer'] %}{{ messages[0].content }}{% endif %}"
    "{% for t in tools or [] %}{{ t.function.name }}"
    "{% for p in t.function.parameters.properties.values() if p.enum and 'default' in p %}"
    "{{ '=' + p.default }}{% endfor %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}<|start|>tool<|message|>{{ m.content }}<|end|>"
    "{% elif m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('not both') }}"
    "{% elif m.thinking or m.content %}<|start|>assistant<|channel|>analysis<|message|>"
    "{{ m.thinking or m.content }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% elif m.role == 'assistant' %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def save_harmony(folder):
    """As in a GGUF file, the end tokens have `<|end|>` among them, and lack `<|call|>`."""
    folder = save_model(folder, TOKENS)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    [end] = (token["id"] for token in added if token["content"] == "<|end|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, end]}))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|return|>"}))
    return folder
