"""Two tools, and the same two calls of them as each format's models write them."""

EDIT = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "maxLength": 100_000},
        "offset": {"type": "integer"},
        "line": {"type": "integer", "minimum": 1},
        "force": {"type": "boolean"},
        "tags": {"type": "array"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
        "mode": {"$ref": "#/$defs/Mode"},
    },
    "required": ["text"],
    "$defs": {"Mode": {"enum": ["append", "replace"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "edit", "description": "Edits.", "parameters": EDIT}},
    {"type": "function", "function": {"name": "now"}},
]

_TEXT = '    print("hi <b>é")\n'
_VALUES = {"text": _TEXT, "line": 7, "offset": -2, "force": True, "tags": ["a]", {"b": None}]}
CALLS = [("edit", _VALUES | {"mode": "append"}), ("now", {})]

_TAGS = '["a]", {"b": null}]'
_JSON = (
    r'{"text": "    print(\"hi <b>é\")\n", "line": 7, "offset": -2, "force": true, '
    f'"tags": {_TAGS}, "mode": "append"}}'
)
_PYTHON = (
    r"""[edit(text='    print("hi <b>é")\n', line=7, offset=-2, force=True, """
    f'tags={_TAGS}, mode="append"), now()]'
)
_BARE = {"text": _TEXT, "line": 7, "offset": -2, "force": True, "tags": _TAGS, "mode": "append"}

SAMPLES = {
    "hermes": f'<tool_call>\n{{"name": "edit", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=edit>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _BARE.items())
    + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="edit">\n'
    + "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in _BARE.items())
    + '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    "mistral": f"[TOOL_CALLS]edit[ARGS]{_JSON}[TOOL_CALLS]now[CALL_ID]a1B2c3D4e[ARGS]{{}}",
    "mistral_json": f'[TOOL_CALLS][{{"name": "edit", "arguments": {_JSON}, "id": "a1B2c3D4e"}}, '
    '{"name": "now", "arguments": {}}]',
    "glm": "<tool_call>edit"
    + "".join(f"<arg_key>{k}</arg_key><arg_value>{value}</arg_value>" for k, value in _BARE.items())
    + "</tool_call><tool_call>now</tool_call>",
    "deepseek_v4": '<|DSML|tool_calls>\n<|DSML|invoke name="edit">\n'
    + "".join(
        f'<|DSML|parameter name="{key}" string="{str(key in ("text", "mode")).lower()}">'
        f"{value}</|DSML|parameter>\n"
        for key, value in _BARE.items()
    )
    + '</|DSML|invoke>\n<|DSML|invoke name="now">\n</|DSML|invoke>\n</|DSML|tool_calls>',
    "kimi_k2": f"<|calls_begin|><|call_begin|>functions.edit:0<|arguments|>{_JSON}<|call_end|>"
    "<|call_begin|>functions.now:12<|arguments|>{}<|call_end|><|calls_end|>",
    "gemma4": f'<|tool_call>call:edit{{text:<|"|>{_TEXT}<|"|>,line:7,offset:-2,force:true,'
    'tags:[<|"|>a]<|"|>,{b:null}],mode:<|"|>append<|"|>}<tool_call|>'
    "<|tool_call>call:now{}<tool_call|>",
    "granite": f'<|tool_call|>[{{"name": "edit", "arguments": {_JSON}}}, '
    '{"name": "now", "arguments": {}}]',
    "phi4_mini_json": f'<|tool_call|>[{{"name": "edit", "arguments": {_JSON}}}, '
    '{"name": "now", "arguments": {}}]<|/tool_call|>',
    "lfm2": f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>",
    "llama3_json": f'{{"name": "edit", "parameters": {_JSON}}}; '
    '{"type": "function", "name": "now", "parameters": {}}',
    "pythonic": _PYTHON,
}
