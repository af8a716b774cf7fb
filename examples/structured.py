"""Extracts a typed record from a sentence. The schema holds the reply to valid JSON.

python examples/structured.py HuggingFaceTB/SmolLM2-360M-Instruct
"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from tokenmill import LLM, SamplingParams, StructuredOutputsParams


class Pet(BaseModel):
    name: str = Field(max_length=20)
    kind: Literal["cat", "dog", "bird"]
    age: int = Field(ge=0, le=99)


question = "Rex is a dog, and he is 7 years old. Give his name, kind and age as JSON."
schema = StructuredOutputsParams(json=Pet, disable_any_whitespace=True)
params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=schema)
[result] = LLM(sys.argv[1]).chat([{"role": "user", "content": question}], params)
print(Pet.model_validate_json(result.outputs[0].text))
