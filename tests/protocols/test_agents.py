"""Tools, grammars and reasoning over HTTP, with the `openai` SDK and real models."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import SMOL, serving


def function(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    own = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": own}


TOOLS = [
    function("get_my_city", "Tells which city the user is in."),
    function("get_weather", "Tells the weather in a city.", city={"type": "string"}),
]


def connect(*arguments):
    with serving(*arguments) as (url, _):
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=1800)


@pytest.fixture(scope="module")
def small():
    yield from connect(SMOL, "--reasoning-parser=think")


@pytest.fixture(scope="module")
def large():
    yield from connect("HuggingFaceTB/SmolLM3-3B")


def ask(client, messages, stream, **fields):
    """The choice, as the SDK folds it, and the usage."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    request = {"model": "", "messages": messages, "extra_body": {"temperature": 0} | fields}
    if not stream:
        reply = client.chat.completions.create(**request)
        ChatCompletion.model_validate(reply.to_dict())
        return reply.choices[0], reply.usage
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as events:
        for event in events:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        return events.current_completion_snapshot.choices[
            0
        ], events.current_completion_snapshot.usage


def summary(choice):
    message = choice.message
    calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
    return choice.finish_reason, getattr(message, "reasoning", None), message.content or "", calls


@pytest.mark.parametrize("name", ["get_my_city", "get_weather"])
def test_a_named_tool_on_a_greeting(small, name):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": name}}}
    whole, streamed = (summary(ask(small, "Hello!", stream, **fields)[0]) for stream in (0, 1))
    assert whole == streamed
    reason, _, content, [(_, called, arguments)] = whole
    assert (reason, content, called) == ("tool_calls", "", name)
    assert list(json.loads(arguments)) == ["city"] * (name == "get_weather")


def test_reasoning_then_a_schema(small):
    class Answer(pydantic.BaseModel):
        sure: bool

    begun = [
        {"role": "user", "content": "Is 7 prime?"},
        {"role": "assistant", "content": "<think>\nLet"},
    ]
    format = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": Answer.model_json_schema()},
    }
    fields = {"continue_final_message": True, "thinking_token_budget": 8, "response_format": format}
    (whole, usage), (streamed, _) = (ask(small, begun, stream, **fields) for stream in (0, 1))
    assert summary(whole) == summary(streamed)
    assert whole.message.reasoning == whole.message.reasoning_content != ""
    Answer.model_validate_json(whole.message.content)
    assert 8 <= usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens
    assert summary(ask(small, begun, 0, include_reasoning=False, **fields)[0])[1] is None
    parsed = small.chat.completions.parse(
        model="", messages=begun[:1], response_format=Answer, temperature=0
    )
    assert isinstance(parsed.choices[0].message.parsed, Answer)


def test_retry_gives_one_text_streamed_or_not(small):
    def text(guard, stream=False):
        reply = small.completions.create(
            model="",
            prompt="I am sorry. I am sorry.",
            temperature=0,
            max_tokens=130,
            stream=stream,
            extra_body={"loop_guard": guard},
        )
        return "".join(chunk.choices[0].text for chunk in (reply if stream else [reply]))

    assert text("retry") == text("retry", stream=True)
    assert text("retry").count("so hurt") < text("stop").count("so hurt")


@pytest.mark.slow
@pytest.mark.parametrize("thinking", [False, True])
def test_a_tool_loop(large, thinking):
    results = {"get_my_city": "Tromsø", "get_weather": "Sleet, 3 degrees"}
    fields = {
        "tools": TOOLS,
        "chat_template_kwargs": {"enable_thinking": thinking},
        "max_tokens": 600,
    }
    runs = []
    for stream in False, True:
        question = "Find out which city I am in. Once you know it, look up the weather there."
        messages, turns = [{"role": "user", "content": question}], []
        while len(turns) < 5 and (not turns or turns[-1][0] == "tool_calls"):
            choice, _ = ask(large, messages, stream, **fields)
            turns.append(summary(choice))
            print(turns[-1])
            messages.append(choice.message.to_dict())
            messages += [
                {"role": "tool", "tool_call_id": call.id, "content": results[call.function.name]}
                for call in choice.message.tool_calls or ()
            ]
        runs.append(turns)
    assert runs[0] == runs[1]
    calls = [(name, json.loads(arguments)) for *_, made in turns for _, name, arguments in made]
    assert (calls[0], calls[-1]) == (("get_my_city", {}), ("get_weather", {"city": "Tromsø"}))
    assert (turns[-1][0], "sleet" in turns[-1][2].lower()) == ("stop", True)
    assert thinking or not any(reasoning for _, reasoning, *_ in turns)


@pytest.mark.slow
def test_an_answer_after_a_budget(large):
    choice, usage = ask(
        large, "What is 17 times 23?", True, thinking_token_budget=64, max_tokens=600
    )
    print(summary(choice), usage)
    assert 64 <= usage.completion_tokens_details.reasoning_tokens <= 128
    assert (choice.finish_reason, "391" in choice.message.content) == ("stop", True)


@pytest.mark.slow
def test_the_agents_sdk_completes_a_tool_loop(large):
    import agents

    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Tells the weather in a city."""
        asked.append(city)
        return "Sleet, 3 degrees"

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=large.base_url, api_key="none", timeout=1800)
    agent = agents.Agent(
        "helper",
        instructions="Answer briefly.",
        tools=[get_weather],
        model=agents.OpenAIResponsesModel("HuggingFaceTB/SmolLM3-3B", client),
        model_settings=agents.ModelSettings(temperature=0, reasoning={"effort": "none"}),
    )
    answer = agents.Runner.run_sync(agent, "What is the weather in Oslo?").final_output
    assert (asked, "sleet" in answer.lower()) == (["Oslo"], True)
