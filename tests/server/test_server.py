"""A real model behind the official SDK."""

import contextlib
import json

import httpx2
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from support import SMOL, serving

from tokenmill import BeamSearchParams

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def url():
    with serving(SMOL, "--served-model-name=smol") as (url, _):
        yield url


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def complete(client):
    def complete(prompt, **fields):
        body = {"temperature": 0, "max_tokens": 8} | fields
        stream = body.pop("stream", False)
        return client.completions.create(
            model="smol", prompt=prompt, stream=stream, extra_body=body
        )

    return complete


def texts(chunks):
    joined = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        joined[choice.index] = joined.get(choice.index, "") + choice.text
    return [joined[index] for index in sorted(joined)]


def test_chat_streamed_and_not(client):
    request = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 12}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    ChatCompletion.model_validate(whole.to_dict())
    [choice] = whole.choices
    assert "Paris" in choice.message.content
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}

    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        [folded] = stream.current_completion_snapshot.choices
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (folded.message.role, folded.message.content) == ("assistant", choice.message.content)
    assert (folded.logprobs, folded.finish_reason) == (choice.logprobs, choice.finish_reason)
    assert chunks[-1].choices == []
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_chat_fields_reach_the_template(client, url):
    messages = [*QUESTION, {"role": "assistant", "content": [{"type": "text", "text": "It is"}]}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    reply = client.chat.completions.create(
        model="smol",
        messages=messages,
        max_tokens=1,
        extra_body=fields | {"return_token_ids": True},
    )
    counted = httpx2.post(f"{url}/tokenize", json={"messages": messages} | fields).json()
    assert reply.prompt_token_ids == counted["tokens"]
    assert reply.usage.prompt_tokens == counted["count"]
    text = httpx2.post(f"{url}/detokenize", json={"tokens": counted["tokens"]}).json()["prompt"]
    assert text.endswith("<|im_start|>assistant\nIt is")


def test_models_and_health(client, url):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("smol", 8192)
    assert client.models.retrieve("smol") == model
    assert httpx2.get(f"{url}/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="this server has"):
        client.completions.create(model="other", prompt="Hi")


def test_every_form_of_prompt(complete):
    reply = complete(["One two", "Red green"], return_token_ids=True, n=2)
    Completion.model_validate(reply.to_dict())
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 32)
    first, second = (choice.prompt_token_ids for choice in reply.choices[::2])
    assert texts([complete([first, second], n=2)]) == texts([reply])
    assert complete(second, echo=True).choices[0].text == "Red green" + reply.choices[2].text


def test_no_part_of_a_stop_string_is_sent(complete):
    [choice] = complete("1, 2, 3, 4,", stop="7, 8", max_tokens=30).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 5, 6, ", "stop", "7, 8")
    assert texts(complete("1, 2, 3, 4,", stop="7, 8", max_tokens=30, stream=True)) == [choice.text]


def test_emoji_stream_as_whole_characters(complete):
    pieces = [chunk.choices[0].text for chunk in complete("😀" * 10, max_tokens=9, stream=True)]
    assert pieces == ["", "", "😀"] * 3


@pytest.mark.parametrize("more", [0, 3])
def test_echo_scores_the_prompt_the_same_each_time(complete, more):
    prompt = "The quick brown fox jumps over the lazy dog. " * 4
    first, second = (complete(prompt, echo=True, logprobs=1, max_tokens=more) for _ in range(2))
    assert first.choices == second.choices
    [choice] = first.choices
    scores = choice.logprobs
    assert len(scores.tokens) == first.usage.prompt_tokens + more
    assert scores.token_logprobs[0] is None
    assert all(score <= 0 for score in scores.token_logprobs[1:])
    assert "".join(scores.tokens) == choice.text
    assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))


def test_n_with_a_seed(complete):
    request = {"n": 3, "seed": 7, "temperature": 1, "max_tokens": 30, "stop": [",", "."]}
    reply = complete("Once upon a time there", **request, return_token_ids=True)
    assert len(set(texts([reply]))) == 3
    assert len({len(choice.token_ids) for choice in reply.choices}) > 1
    assert texts(complete("Once upon a time there", **request, stream=True)) == texts([reply])


def test_alone_and_among_eight_others(complete):
    alone = complete("The sea is", logprobs=2)
    with contextlib.ExitStack() as stack:
        for n in range(1, 9):
            other = complete(
                f"{n} green bottles " * n, stream=True, max_tokens=8000, ignore_eos=True
            )
            next(stack.enter_context(other))
        assert complete("The sea is", logprobs=2).choices == alone.choices


def test_salts_keep_caches_apart(complete):
    replies = [complete(list(range(100, 170)), cache_salt=salt, max_tokens=1) for salt in "AAB"]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 64, 0]


def test_vllms_corner_values(complete):
    sampled = [texts([complete("Hi", temperature=1, seed=1, top_k=k)]) for k in (0, -1, None)]
    assert sampled[0] == sampled[1] == sampled[2] != texts([complete("Hi")])
    [choice] = complete(
        "Hi", logprobs=0, return_tokens_as_token_ids=True, return_token_ids=True
    ).choices
    assert choice.logprobs.tokens == [f"token_id:{id}" for id in choice.token_ids]
    assert [list(top) for top in choice.logprobs.top_logprobs] == [
        [t] for t in choice.logprobs.tokens
    ]


def test_null_is_absent_and_harmless_fields_pass(complete):
    nulls = dict.fromkeys(["n", "stop", "seed", "echo", "tools", "stream_options", "logit_bias"])
    harmless = {
        "response_format": {"type": "text"},
        "best_of": 1,
        "user": "u",
        "logprobs": False,
        "x": 1,
    }
    assert complete("Hi", **nulls, **harmless).choices == complete("Hi").choices


def test_an_overlong_prompt(complete):
    with pytest.raises(openai.BadRequestError, match=r"8192.*9001") as caught:
        complete([5] * 9001, max_tokens=None)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="at least"):
        complete("word " * 2_000_000)


BAD_FIELDS = [
    ("n", 10**8),
    ("n", 0),
    ("top_p", 7),
    ("top_k", -2),
    ("temperature", float("nan")),
    ("temperature", "warm"),
    ("repetition_penalty", 0),
    ("max_tokens", -3),
    ("seed", 2**80),
    ("priority", 2**80),
    ("stop", ["a" * 2000]),
    ("stop", 5),
    ("cache_salt", ""),
    ("prompt_logprobs", 21),
    ("logit_bias", {"5": float("inf")}),
    ("logit_bias", {"five": 1}),
    *(("logit_bias", {str(id): 1}) for id in (-1, 49152)),
    *((name, [id]) for name in ("stop_token_ids", "allowed_token_ids") for id in (-1, 2**70)),
    ("allowed_token_ids", []),
    ("guided_json", {"type": "object"}),
    ("response_format", {"type": "yaml"}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "tea"}}}),
    ("structured_outputs", {"regex": "(a"}),
    ("structured_outputs", {"structural_tag": "{}"}),
    ("tools", [{"type": "function", "function": {"name": "two words"}}]),
    ("reasoning_effort", "some"),
    ("thinking_token_budget", -2),
    ("loop_guard", "on"),
    ("chat_template", "{{ messages }}"),
    ("prediction", {"type": "content", "content": 5}),
    ("length_penalty", 99),
    ("truncate_prompt_tokens", 4),
]
BAD_PROMPTS = ["", [], [[]], [-1], [49152], [1.5], [1, "a"], ["a", 1], [True], 5]
BAD_MESSAGES = [
    [],
    "Hi",
    [{"content": "Hi"}],
    [{"role": "user", "content": 5}],
    [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    [{"role": "assistant", "tool_calls": [{"id": "1"}]}],
]


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        *(
            (route, *bad)
            for route in ("v1/completions", "v1/chat/completions")
            for bad in BAD_FIELDS
        ),
        *(("v1/completions", "prompt", prompt) for prompt in BAD_PROMPTS),
        *(("v1/chat/completions", "messages", messages) for messages in BAD_MESSAGES),
        ("v1/completions", "logprobs", 21),
        ("v1/chat/completions", "top_logprobs", 21),
        ("v1/chat/completions", "tool_choice", "required"),
        ("v1/chat/completions", "chat_template_kwargs", {"chat_template": "x"}),
        ("detokenize", "tokens", [49152]),
        ("tokenize", "prompt", "both a prompt and messages"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_field_is_named_and_the_next_request_works(url, client, route, field, value):
    body = json.dumps({"prompt": "Hi", "messages": QUESTION, field: value})
    response = httpx2.post(
        f"{url}/{route}", content=body, headers={"content-type": "application/json"}
    )
    assert response.status_code == 400
    error = response.json()["error"]
    assert (error["param"], error["type"]) == (field, "invalid_request_error")
    assert field in error["message"]
    assert (
        client.completions.create(model="smol", prompt="Hi", max_tokens=1).usage.total_tokens == 2
    )


@pytest.mark.parametrize("body", [b"", b"{", b"[1]", b'{"prompt": "\xff"}', b"[" * 100_000])
def test_a_body_that_is_no_json_object(url, body):
    headers = {"content-type": "application/json"}
    response = httpx2.post(f"{url}/v1/completions", content=body, headers=headers)
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]


def test_an_unknown_route(url):
    response = httpx2.get(f"{url}/v1/nothing")
    assert (response.status_code, response.json()["error"]["message"]) == (
        404,
        "Not Found: GET /v1/nothing",
    )


def read_metrics(url):
    families = text_string_to_metric_families(httpx2.get(f"{url}/metrics").text)
    return {
        (sample.name.removeprefix("vllm:"), sample.labels.get("finished_reason")): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("model_name") == "smol"
    }


def test_a_prediction_is_counted_in_usage_and_metrics(url, client):
    request = {"model": "smol", "messages": QUESTION, "seed": 4, "max_tokens": 60, "temperature": 2}
    plain = client.chat.completions.create(**request, extra_body={"cache_salt": "plain"})
    parts, before = [{"type": "text", "text": plain.choices[0].message.content}], read_metrics(url)
    predicted = client.chat.completions.create(
        **request, prediction={"type": "content", "content": parts}
    )
    assert predicted.choices == plain.choices
    counts, after = predicted.usage.completion_tokens_details, read_metrics(url)
    drafted, accepted = (
        after[name, None] - before[name, None]
        for name in ("spec_decode_num_draft_tokens_total", "spec_decode_num_accepted_tokens_total")
    )
    assert counts.accepted_prediction_tokens == accepted > 0
    assert counts.rejected_prediction_tokens == drafted - accepted


def test_beams(client, complete, smol):
    search = {"use_beam_search": True, "n": 3, "length_penalty": 0.5}
    [local] = smol.beam_search("Tea is", BeamSearchParams(3, 8, length_penalty=0.5))
    whole = complete("Tea is", **search)
    assert [("Tea is" + choice.text, choice.cumulative_logprob) for choice in whole.choices] == [
        (beam.text, beam.cum_logprob) for beam in local.sequences
    ]
    assert texts(complete("Tea is", stream=True, **search)) == texts([whole])
    chat = client.chat.completions.create(
        model="smol", messages=QUESTION, max_tokens=12, extra_body=search
    )
    assert len({choice.message.content for choice in chat.choices}) == 3
    with pytest.raises(openai.BadRequestError, match="at most 64"):
        complete("Tea is", **search | {"n": 65})


def test_metrics_count_a_request(url, complete):
    before = read_metrics(url)
    complete([7, 8, 9], max_tokens=5, ignore_eos=True)
    after = read_metrics(url)
    for name, growth in {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 5,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 4,
        "e2e_request_latency_seconds_count": 1,
    }.items():
        assert after[name, None] - before[name, None] == growth
    assert after["request_success_total", "length"] == before["request_success_total", "length"] + 1
    assert after["num_requests_running", None] == after["kv_cache_usage_perc", None] == 0
