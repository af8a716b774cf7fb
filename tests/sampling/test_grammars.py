"""Structured outputs, against `jsonschema` and `re`."""

import json
import random
import re

import pytest
from support import ids, run

from tokenmill import RequestError, SamplingParams, StructuredOutputsParams

pytest.importorskip("llguidance")
jsonschema, pydantic = map(pytest.importorskip, ("jsonschema", "pydantic"))

WORDS = ["name", "size", "état", "is ok", "tags", 'a"b', "when", "id", "notes", "kind"]


def bounded_schema(rng, depth=0):
    def inner():
        return bounded_schema(rng, depth + 1)

    low, names = rng.randint(-500, 500), rng.sample(WORDS, rng.randint(1, 4))
    leaves = [
        lambda: {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 20)},
        lambda: {"type": "string", "pattern": rng.choice([r"^[A-Z]{2}-\d{3}$", "^(ab|c){1,4}$"])},
        lambda: {"type": "string", "format": rng.choice(["date", "uuid", "ipv4"])},
        lambda: {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 999)},
        lambda: {"type": "integer", "exclusiveMinimum": 0, "maximum": 90, "multipleOf": 5},
        lambda: {"type": "number", "minimum": -1.5, "maximum": 20.25},
        lambda: {"type": ["boolean", "null"]},
        lambda: {"enum": [*names, low, None]},
        lambda: {"const": {"fixed": names}},
    ]
    nests = [
        lambda: {"type": "array", "items": inner(), "minItems": rng.randint(0, 2), "maxItems": 3},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
        lambda: {"anyOf": [inner(), inner()]},
        *[
            lambda: {
                "type": "object",
                "properties": {name: inner() for name in names},
                "required": names[: rng.randint(0, 4)],
                "additionalProperties": False,
            }
        ]
        * 4,
    ]
    return rng.choice([nests, leaves + nests, leaves][depth])()


SCHEMAS = [bounded_schema(random.Random(seed)) for seed in range(200)]


def share_that_finishes(llm):
    params = [
        SamplingParams(structured_outputs={"json": schema}, seed=seed, max_tokens=512)
        for seed, schema in enumerate(SCHEMAS)
    ]
    results = llm.chat([[{"role": "user", "content": "Give JSON."}]] * 200, params, use_tqdm=False)
    ends = [result.outputs[0].finish_reason for result in results]
    for schema, result, end in zip(SCHEMAS, results, ends, strict=True):
        assert end in ("stop", "length")
        if end == "stop":
            value = json.loads(result.outputs[0].text)
            jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    print(f"{ends.count('stop')} of 200 finish")
    return ends.count("stop") / 200


def test_varied_schemas_on_a_random_model(tiny_llm):
    assert share_that_finishes(tiny_llm) >= 0.9


@pytest.mark.slow
def test_varied_schemas_on_a_real_model(smol):
    assert share_that_finishes(smol) >= 0.9


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"[a-f]{3}/\d é"}, r"[a-f]{3}/\d é"),
        ({"choice": ["no", 'no "way"\n', "<|x|>", "</s>"]}, 'no|no "way"\n|<\\|x\\|>|</s>'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "a" tail\ntail ::= [0-9] | "bc"'}, r"a(\d|bc)"),
        ({"json": '{"const": [1, {"a": 2}]}', "disable_any_whitespace": True}, r'\[1,\{"a":2\}\]'),
        (
            {"json": {"anyOf": [{"not": {}}, {"const": 1}], "propertyNames": {"type": "string"}}},
            "1",
        ),
        ({"json": {"const": [1]}, "whitespace_pattern": r"\t"}, r"\[\t?1\t?\]"),
    ],
)
def test_each_kind(tiny_llm, wanted, pattern):
    result = run(
        tiny_llm, "Hi", structured_outputs=wanted, n=12, seed=0, max_tokens=99, ignore_eos=True
    )
    for output in result.outputs:
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"


class Pet(pydantic.BaseModel):
    tame: bool
    legs: int = pydantic.Field(ge=0, le=8)


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


def test_a_pydantic_class_with_a_taste_for_whitespace(smol):
    bias = dict.fromkeys(
        [*smol._service.tokenizer.encode(" "), *smol._service.tokenizer.encode("\n")], 30
    )
    wanted = StructuredOutputsParams(json=Home)
    [output] = run(
        smol, "Hi", structured_outputs=wanted, logit_bias=bias, seed=0, max_tokens=99
    ).outputs
    assert Home.model_validate_json(output.text).pets


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("wanted", "named"),
    [
        ({"regex": "(a"}, "does not compile"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "neither Lark nor GBNF"),
        ({"choice": []}, "choice"),
        ({"choice": "ab"}, "choice"),
        ({"regex": 5}, "regex"),
        ({"regex": "\ud800"}, "not JSON"),
        ({"json": "{"}, "not JSON"),
        ({"json": [1]}, "JSON schema"),
        ({"json": {"uniqueItems": True}, "strict": True}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}, "strict": True}, "other.json"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "does not compile"),
        ({"json": {"$ref": "#"}}, "does not compile"),
        ({"json": nested(5000)}, "nested"),
        ({"json": {"enum": list(range(60_000))}}, "50,000 values"),
        ({"json": {"title": "a" * 2_000_000}}, "larger than"),
        ({"regex": "a" * 9000}, "8,192"),
        ({"grammar": "a" * 70_000}, "65,536"),
        ({"json": {"properties": {str(i): {} for i in range(3000)}}}, "2,048 keys"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"regex": "a", "backend": "x"}, "backend"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused(tiny_llm, wanted, named):
    with pytest.raises(RequestError, match=named) as caught:
        run(tiny_llm, "Hi", structured_outputs=wanted)
    assert caught.value.param == "structured_outputs"


def test_a_long_chain_of_references_does_not_end_the_process(tiny_llm):
    def link(i):
        return {"type": "array", "items": {"items": {"items": {"$ref": f"#/$defs/{i + 1}"}}}}

    schema = {"$ref": "#/$defs/0", "$defs": {str(i): link(i) for i in range(1300)} | {"1300": {}}}
    assert run(tiny_llm, "Hi", structured_outputs={"json": schema}).outputs[0].text[0] == "["


def test_a_grammar_that_fails_in_mid_reply_fails_alone(tiny_llm):
    params = [SamplingParams(structured_outputs={"regex": r}) for r in ("[ab]a{99999999}", "ok")]
    results = tiny_llm.generate(["Hi"] * 2, params, use_tqdm=False)
    assert "the grammar failed" in results[0].outputs[0].finish_detail
    assert results[1].outputs[0].text == "ok"


FIXED = {"regex": r"([a-z]{2}, and then some words that are fixed; ){3}"}
REQUESTS = [
    {"structured_outputs": FIXED, "n": 3},
    {"structured_outputs": FIXED, "max_tokens": 20, "prompt_logprobs": 1},  # Ends in a forced run.
    {"structured_outputs": FIXED, "stop": "words", "frequency_penalty": 1},
    *({"structured_outputs": {"json": schema}} for schema in SCHEMAS[:3]),
    {},
]


def test_same_bits_with_and_without_jumps(engine, tiny):
    prompts = [{"prompt_token_ids": ids(20 + 9 * i, i)} for i in range(len(REQUESTS))]
    params = [SamplingParams(**{"max_tokens": 150, "logprobs": 2, "seed": 1} | r) for r in REQUESTS]
    plain = engine(tiny, jump_forward=False, enable_prefix_caching=False, speculative="off")
    alone = [plain.generate(*each, use_tqdm=False)[0] for each in zip(prompts, params, strict=True)]
    batched = engine(tiny).generate(prompts, params, use_tqdm=False)
    cramped = engine(tiny, kv_cache_tokens=256, max_num_batched_tokens=7).generate(
        prompts, params, use_tqdm=False
    )
    assert batched[0].metrics.steps < alone[0].metrics.steps / 5
    assert sum(result.metrics.preemptions for result in cramped) > 0
    for results in batched, cramped:
        assert [(r.outputs, r.prompt_logprobs) for r in results] == [
            (r.outputs, r.prompt_logprobs) for r in alone
        ]

    made = batched[0].outputs[0]
    scored = run(
        plain, batched[0].prompt_token_ids + made.token_ids, max_tokens=0, prompt_logprobs=2
    )
    assert scored.prompt_logprobs[-len(made.token_ids) :] == made.logprobs
