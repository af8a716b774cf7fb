"""What a JSON schema's grammar takes and refuses, against `jsonschema`."""

import json

import jsonschema
import pytest
from support.app_fixture import serve_scripted
from support.pydantic_schemas import TYPES, model
from support.scripted_model import ScriptedModel, save_model

from tokenmill import RequestError, SamplingParams
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Toolbox

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
COLOUR = {"enum": ["red", "green", "blue"]}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9]+\.)+[A-Za-z]{2,}$"


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def array_of(items, **more):
    return {"type": "array", "items": items, **more}


SPAN, SPAN_VALUE = object_of(end=INTEGER, start=INTEGER), {"start": 1, "end": 2}
MANY = {f"p{i}": INTEGER for i in range(70)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("m"))


@pytest.fixture(scope="module")
def takes(folder):
    """Whether the grammar of a schema lets a model write a text, with every mask on the way."""
    service = ScriptedModel(folder).llm._service

    def takes(schema, text, **more):
        params = SamplingParams(structured_outputs={"json": schema, **more})
        [grammar] = service.prepare(Prompt("Hi"), params).request.constraint_spec.answers
        matcher = grammar.parser.matcher.deep_copy()
        for token in service.tokenizer.encode(text):
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                assert not matcher.is_error()
                return False
            matcher.consume_token(token)
        return matcher.is_accepting()

    return takes


def nested(depth, inner, wrap):
    return nested(depth - 1, wrap(inner), wrap) if depth else inner


CASES = {  # A schema, and values of which some fit it and some do not.
    "optional keys": (SPAN, [SPAN_VALUE, {}, {"start": "a"}]),
    "deep keys": (
        nested(9, SPAN, lambda inner: object_of(a=inner)),
        [nested(9, value, lambda inner: {"a": inner}) for value in (SPAN_VALUE, 1)],
    ),
    "keys in arrays": (
        array_of(SPAN, minItems=1, maxItems=2),
        [[SPAN_VALUE] * n for n in range(4)],
    ),
    "keys in maps": (
        {"type": "object", "additionalProperties": SPAN, "maxProperties": 1},
        [{"a": SPAN_VALUE}, {"a": 1}, {"a": {}, "b": {}}],
    ),
    "keys in a recursion": (
        object_of(end=INTEGER, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        [{"next": {"next": None, "end": 1}, "end": 2}, {"next": {"next": 1}}],
    ),
    "keys in a union": (
        {"oneOf": [object_of("ak", a=INTEGER, k={"const": 1}), object_of("k", k={"const": 2})]},
        [{"k": 1, "a": 5}, {"k": 2}, {"k": 1}],
    ),
    "merged keys": (
        {"allOf": [SPAN, object_of(["start"], start={"minimum": 1}, a=STRING)]},
        [{"a": ""} | SPAN_VALUE, {"end": 1}, {"start": 0}],
    ),
    "one key or another": (
        SPAN | {"anyOf": [{"required": ["end"]}, {"required": ["start"]}]},
        [SPAN_VALUE, {"start": 1}, {}],
    ),
    "a count of keys": (
        object_of("a", a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 2, "maxProperties": 2},
        [dict.fromkeys(keys, 1) for keys in ("ca", "ab", "a", "bc", "abc")],
    ),
    "many required keys": (
        object_of(MANY, **MANY, last=INTEGER),
        [{"last": 1} | dict.fromkeys(list(MANY)[:count], 1) for count in (69, 70)],
    ),
    "a free object": (object_of(a=object_of()), [{"a": {"b": [1], "c": {}}}, {"a": 1}]),
    "keys of an enum": (
        {"type": "object", "propertyNames": {"$ref": "#/$defs/C"}, "$defs": {"C": COLOUR}},
        [{"blue": 1, "red": 2}, {"pink": 1}],
    ),
    "keys of a pattern": (
        object_of(xa={})
        | {"patternProperties": {"^x": INTEGER}, "additionalProperties": {"type": "null"}},
        [{"y": None, "xb": 1, "xa": 1}, {"xa": None}, {"xb": None}, {"y": 1}],
    ),
    "a set of an enum": (
        array_of(COLOUR, uniqueItems=True, minItems=1, maxItems=2),
        [["blue", "red"], ["red", "red"], [], COLOUR["enum"]],
    ),
    "a tuple": (
        array_of({"type": "null"}, prefixItems=[INTEGER, STRING], minItems=1, maxItems=3),
        [[1, "a", None, None][:count] for count in range(5)] + [[1, None]],
    ),
    "an e-mail": (
        STRING | {"pattern": EMAIL, "format": "email", "maxLength": 254},
        ["jo.doe@mail.example.com", "a..b@c.de", ".a@b.cd", "a@b"],
    ),
    "a password": (
        STRING | {"pattern": r"^(?=.*[a-z])(?=.*\d)(?!.*\s).{4,20}$"},
        ['a"1\\', "abcd", "a1", "a1 b"],
    ),
    "an inner look-ahead": (
        STRING | {"pattern": r"^P(?:\d+W|(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$"},
        ["P1W", "P1DT2H", "PT2H", "P", "P1DT"],
    ),
    "a search": (STRING | {"pattern": "a(?!b)|c$"}, ["xay", "xab", "abc", "cx"]),
    "escapes": (object_of(é={"enum": ["東"]}, b=STRING), [{"b": "😀", "é": "東"}, {"é": "a"}]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_grammar_takes_just_the_values_that_fit(takes, name):
    schema, values = CASES[name]
    fit = list(map(jsonschema.Draft202012Validator(schema).is_valid, values))
    assert set(fit) == {True, False}
    assert [takes(schema, json.dumps(value)) for value in values] == fit
    assert [takes(schema, json.dumps(value), strict=True) for value in values] == fit


def test_a_format_does_not_bind_where_strict_is_false(takes):
    link = STRING | {"format": "uri"}
    assert [takes(link, '"/wiki/東京"', strict=s) for s in (False, None)] == [True, False]


def test_no_key_comes_twice(takes):
    assert not takes(SPAN, '{"end": 1, "start": 1, "end": 1}')


@pytest.mark.parametrize(
    ("schema", "value", "named"),
    [
        (array_of(INTEGER, uniqueItems=True), [1], "uniqueItems"),
        (STRING | {"pattern": "(?<=a)b"}, "ab", "pattern"),
        (STRING | {"not": {"const": "a"}}, "b", "not"),
        (STRING | {"$ref": "other.json"}, "a", "other.json"),
        ({"type": "number", "maximum": 1e300}, 1, "maximum"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "oneOf"),
        (SPAN | {"if": {"required": ["end"]}, "then": {"required": ["a"]}}, {"a": 1}, "if"),
    ],
)
def test_what_cannot_be_enforced_refuses_only_a_strict_schema(takes, schema, value, named):
    whole = object_of(a=schema, b=COLOUR)
    assert takes(whole, json.dumps({"a": value}))
    assert not takes(whole, '{"a": true}')
    assert not takes(whole, '{"b": "pink"}')
    with pytest.raises(RequestError, match=f"cannot enforce .*{named}"):
        takes(whole, "", strict=True)


def test_unions_that_multiply_without_end_are_served(takes):
    unions = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]
    assert not takes({"type": "object", "allOf": unions}, "1")


def test_response_format(folder):
    def answer(script, schema, **strict):
        scripted_app.model.script = json.dumps(script)
        format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **strict}}
        reply = scripted_app.openai.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": "Hi"}],
            response_format=format,
            max_tokens=40,
        )
        return list(json.loads(reply.choices[0].message.content).items())

    both = object_of(["end", "start"], end={"enum": [1, 2]}, start={"enum": [1, 2]})
    day = object_of(a=STRING | {"format": "date"})
    with serve_scripted(folder) as scripted_app:
        for schema, strict in (SPAN, {}), (SPAN, {"strict": True}), (both, {}):
            assert answer(SPAN_VALUE, schema, **strict) == list(SPAN_VALUE.items())
        assert [key for key, _ in answer(SPAN_VALUE, both, strict=True)] == ["end", "start"]
        assert answer({"a": "2026-13-01"}, day, strict=False) == [("a", "2026-13-01")]
        assert answer({"a": "2026-13-01"}, day) == [("a", "2026-11-11")]


def enforceable(part):
    return part | {"uniqueItems": False} if part.get("items") == INTEGER else part


def test_schemas_from_pydantic(tiny_llm):
    """A random model writes each, with a taste for the characters that end a value."""
    each = [model(seed).model_json_schema() for seed in range(len(TYPES))]
    bias = {tiny_llm._service.tokenizer.encode(char)[-1]: 5 for char in '"]},'}
    params = [
        SamplingParams(structured_outputs={"json": schema}, seed=0, max_tokens=120, logit_bias=bias)
        for schema in each
    ]
    results = tiny_llm.generate(["Hi"] * len(each), params, use_tqdm=False)
    ends = [result.outputs[0].finish_reason for result in results]
    assert ends.count("stop") + ends.count("length") == len(each) < ends.count("stop") / 0.7
    for schema, result, end in zip(each, results, ends, strict=True):
        if end == "stop":
            schema = json.loads(json.dumps(schema), object_hook=enforceable)
            jsonschema.validate(json.loads(result.outputs[0].text), schema)

    tools = [{"function": {"name": f"f{i}", "parameters": one}} for i, one in enumerate(each)]
    chat = Chat([{"role": "user", "content": "Hi"}], toolbox=Toolbox.read(tools, None, True))
    assert tiny_llm._service._constraint_builder.plan(Prompt(chat), [5], SamplingParams())[1].calls


@pytest.mark.parametrize(
    "bounds", [{"minimum": 0}, {"exclusiveMinimum": 1e-3, "maximum": 5000}, {"maximum": -2}]
)
def test_a_bounded_number_may_have_an_exponent(takes, bounds):
    schema = {"type": "number"} | bounds
    for text in (
        "1e-07",
        "1e-3",
        "2.5E-3",
        "5e3",
        "6e+3",
        "1.5e120",
        "-2e0",
        "-1.5e0",
        "-3e10",
        "12.5",
    ):
        fits = jsonschema.Draft202012Validator(schema).is_valid(float(text))
        assert takes(schema, text, strict=True) == fits, text
