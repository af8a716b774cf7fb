"""Lets the model call a function until it has an answer, through OpenAI's SDK.

tokenmill serve HuggingFaceTB/SmolLM3-3B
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
model, tools = client.models.list().data[0].id, [pydantic_function_tool(Temperature)]
messages = [{"role": "user", "content": sys.argv[1]}]

for _ in range(5):
    reply = client.chat.completions.create(
        model=model, messages=messages, tools=tools, reasoning_effort="none", temperature=0
    )
    messages.append(message := reply.choices[0].message)
    if not message.tool_calls:
        print(message.content)
        break
    for call in message.tool_calls:
        city = Temperature.model_validate_json(call.function.arguments).city
        print(result := f"{city}: {DEGREES[city]} degrees Celsius")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
