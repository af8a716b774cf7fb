"""Answers a question from some notes: embed, rerank, then chat, all on one server.

tokenmill serve HuggingFaceTB/SmolLM2-360M-Instruct \
    sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
python examples/retrieval.py "Where is the spare key?"
"""

import os
import sys

import numpy as np
from openai import OpenAI

NOTES = [
    "The bins go out on Tuesday evening.",
    "The spare key is under the blue flowerpot.",
    "The boiler was last serviced in March.",
    "The piano's lowest key sticks in damp weather.",
    "The cat eats half a tin, morning and night.",
    "The spare room's bedding is in the hall cupboard.",
]

question = sys.argv[1]
client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
models = {model.task: model.id for model in client.models.list()}

embedded = client.embeddings.create(model=models["embed"], input=[question, *NOTES])
asked, *vectors = (np.array(one.embedding) for one in embedded.data)
nearest = [NOTES[index] for index in np.argsort(-(vectors @ asked))[:3]]

body = {"model": models["classify"], "query": question, "documents": nearest, "top_n": 1}
[best] = client.post("/rerank", body=body, cast_to=object)["results"]
note = best["document"]["text"]
print(f"From the note: {note}")

messages = [{"role": "user", "content": f"{note}\n\nIn one sentence: {question}"}]
reply = client.chat.completions.create(
    model=models["generate"], messages=messages, temperature=0, max_tokens=40
)
print(reply.choices[0].message.content)
