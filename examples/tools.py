"""Lets the model call a function, and streams its answer, through OpenAI's SDK.

tokenmill serve HuggingFaceTB/SmolLM2-1.7B-Instruct
python examples/tools.py "How warm is it in Oslo?"
"""

import os
import sys
from typing import Literal

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

DEGREES = {"Lima": 19, "Oslo": 4, "Perth": 31}


class Temperature(BaseModel):
    """Gives a city's temperature now."""

    city: Literal["Lima", "Oslo", "Perth"]


client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
messages = [{"role": "user", "content": sys.argv[1]}]
settings = {
    "model": client.models.list().data[0].id,
    "tools": [pydantic_function_tool(Temperature)],
    "temperature": 0,
    "max_tokens": 60,
}

reply = client.chat.completions.create(
    messages=messages, tool_choice="required", parallel_tool_calls=False, **settings
)
[call] = reply.choices[0].message.tool_calls
city = Temperature.model_validate_json(call.function.arguments).city
print(result := f"It is {DEGREES[city]} degrees in {city}.")

messages += [reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": result}]
for chunk in client.chat.completions.create(
    messages=messages, tool_choice="none", stream=True, **settings
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
