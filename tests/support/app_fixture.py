"""A scripted model behind the real app, on a thread, with both official SDKs."""

import asyncio
import contextlib
import json
import socket
import threading
from dataclasses import replace
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pydantic
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from support import wait_for as wait_for
from support.scripted_model import ScriptedModel
from tokenmill.options import Options
from tokenmill.server.app import create_worker
from tokenmill.server.model_registry import LocalModel, ModelRegistry, list_models
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store

THOUGHT = "<think>\nHm.\n</think>\n\n"
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def check(kind, reply):
    """The SDKs build replies without validating them."""
    pydantic.TypeAdapter(kind).validate_python(reply.to_dict(warnings=False))
    return reply


def one_model(service, name):
    context = service.engine.limits.context
    return ModelRegistry([LocalModel(name, "generate", context, load=lambda: service)])


def metric(url, name, headers=None, **labels):
    """The sum of its samples with these labels."""
    # The URL is plain HTTP, and loading the system's certificates would take 25 ms.
    text = httpx2.get(f"{url}/metrics", headers=headers, verify=False).text
    samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
    return sum(
        one.value for one in samples if one.name == name and labels.items() <= one.labels.items()
    )


@contextlib.contextmanager
def serve_scripted(folder, linked=False, **fields):
    """A router passes requests for "m" on as they are, and sends those for "linked" as tokens."""
    scripted, settings = ScriptedModel(folder, loop_guard="off"), Settings(**fields)
    scripted.llm._service.defaults["temperature"] = 0
    registry = one_model(scripted.llm._service, "m")
    if linked:
        [real] = list_models(Options("", load_format="dummy"), {"linked": str(folder)}, {}).models
        registry.models.append(
            replace(registry.models[0], name="linked", model_info=real.model_info)
        )
    with serve_registry(registry, settings) as served:
        served.model = scripted
        try:
            yield served
        finally:
            scripted.go.set()


def serve_registry(registry, settings):
    return serve_app(create_worker(registry, settings, Store(settings.state_dir, 30)))


@contextlib.contextmanager
def serve_app(app, start=None):
    """`start` is awaited first, on the server's loop."""

    async def serve():
        if start:
            await start()
        await runner.serve([listener])

    listener = socket.create_server(("127.0.0.1", 0))
    # As uvloop does in a real server. Without it, each reply waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    runner = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        yield SimpleNamespace(
            app=app,
            address=listener.getsockname(),
            http=httpx2.Client(base_url=url, timeout=60),
            openai=openai.OpenAI(base_url=f"{url}/v1", api_key="a", max_retries=0),
            anthropic=anthropic.Anthropic(base_url=url, api_key="a", max_retries=0, timeout=60),
        )
    finally:
        runner.should_exit = True
        thread.join()
