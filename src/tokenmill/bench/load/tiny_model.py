"""A model's tokenizer and template on a network so small that all else shows."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tokenmill.bench.runner import read_graph
from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.protocols.fields import Json
from tokenmill.weights.source import open_source

CONTEXT = 65_536
_SHAPE = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": CONTEXT,
}
_SENTENCE = "The mill turns all day, and by night we have counted {} sacks of rye. "


@contextlib.contextmanager
def tiny_model(options: Options) -> Iterator[Options]:
    source = open_source(options.model)
    if not (source.has_tokenizer() and (template := source.chat_template())):
        raise SetupError("--workload load needs a MODEL with a tokenizer and a chat template")
    own = {
        "vocab_size": read_graph(options.model).vocab_size,
        "eos_token_id": source.config().get("eos_token_id"),
    }
    with tempfile.TemporaryDirectory() as folder:
        source.tokenizer().save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(source.tokenizer_config()))
        Path(folder, "chat_template.jinja").write_text(template)
        Path(folder, "config.json").write_text(json.dumps(_SHAPE | own))
        yield replace(options, model=folder, load_format="dummy")


def text(characters: int) -> str:
    return "".join(map(_SENTENCE.format, range(characters // len(_SENTENCE) + 1)))[:characters]


def chat(turns: int, characters: int) -> Json:
    roles = ["user", "assistant"] * turns
    content = text(characters)
    return {"messages": [{"role": role, "content": content} for role in roles[:-1]]}


def tool(number: int) -> Json:
    fields = {
        f"place_{number}": {"type": "string", "description": "Where to look."},
        "sacks": {"type": "integer", "minimum": 0, "maximum": number + 1},
        "grain": {"enum": ["rye", "wheat"]},
    }
    parameters = {"type": "object", "properties": fields, "required": ["sacks"]}
    return {"type": "function", "function": {"name": f"grind_{number}", "parameters": parameters}}
