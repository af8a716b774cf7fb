"""Small templates of our own. Each writes replies in the way of one family of models."""

import functools
from types import SimpleNamespace

import tokenizers

from tokenmill.text import harmony, markup
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.formats import CALL_FORMATS
from tokenmill.text.probe import ANSWER, CALL, THOUGHT, TemplateProbe
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

ASSISTANT = "<|im_start|>assistant\n"
NAME, JSON = "{{ f.name }}", "{{ f.arguments | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"


def template(
    call,
    *,
    open="",
    between="",
    close="",
    thought="<think>\n{}\n</think>\n\n",
    text="{{ m.content }}",
    start="",
    lead="",
):
    """ChatML, with these parts in a reply. `lead` ends the generation prompt."""
    thought = thought.replace("{}", "{{ m.reasoning_content }}")
    calls = (
        f"{open}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}{close}"
    )
    source = (
        f"{start}{{{{ tools | tojson if tools }}}}{{% for m in messages %}}"
        "<|im_start|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{text}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}{{% endif %}}<|im_end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{ASSISTANT}{lead}{{% endif %}}"
    )
    return source.replace("%}\n", "%}{{ '\\n' }}").replace("%} ", "%}{{ ' ' }}")


def each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


def invoke(tag, label=""):
    argument = f'<{tag}parameter name="{{{{ k }}}}"{label}>{BARE}</{tag}parameter>\n'
    return f'<{tag}invoke name="{NAME}">\n{each(argument)}</{tag}invoke>\n'


RAW = (
    '{% macro raw(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k in v %}{{ k }}:{{ raw(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ raw(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
TYPE = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number"
    " else 'null' if v is none else 'object' if v is mapping else 'array' }}"
)
CDATA = "{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}"
NEXT = "<|eom|><|start|>assistant"

# These differ only in their calls.
CALL_TEMPLATES = {
    "qwen3_coder": template(
        f"<tool_call>\n<function={NAME}>\n"
        + each(f"<parameter={{{{ k }}}}>\n{BARE}\n</parameter>\n")
        + "</function>\n</tool_call>\n",
    ),
    "minimax_m2": template(invoke(""), open="<minimax:tool_call>\n", close="</minimax:tool_call>"),
    "mistral": template(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}"),
    "mistral_json": template(
        f'{{"name": "{NAME}", "arguments": {JSON}, "id": "{{{{ c.id }}}}"}}',
        open="[TOOL_CALLS][",
        between=", ",
        close="]",
    ),
    "glm": template(
        f"<tool_call>{NAME}"
        + each(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{BARE}</arg_value>")
        + "</tool_call>"
    ),
    "deepseek_v4": template(
        invoke("|DSML|", ' string="{{ (v is string) | tojson }}"'),
        open="<|DSML|tool_calls>\n",
        close="</|DSML|tool_calls>",
    ),
    "kimi_k2": template(
        f"<|call_begin|>{{{{ c.id }}}}<|arguments|>{JSON}<|call_end|>",
        open="<|calls_begin|>",
        close="<|calls_end|>",
    ),
    "gemma4": template(f"<|tool_call>call:{NAME}{{{{ raw(f.arguments) }}}}<tool_call|>", start=RAW),
}
TEMPLATES = CALL_TEMPLATES | {
    "hermes": template("<tool_call>\n{{ f | tojson }}\n</tool_call>", between="\n"),
    "deepseek_v3": template(
        "<|call|>function<|sep|>{{ f.name + '\\n```json\\n' + f.arguments }}\n```<|end|>",
        open="<|calls|>",
        between="\n",
        close="<|calls_end|>",
    ),
    "muse": template(
        f" to={NAME}<|message|><atem:calls>\n{invoke('atem:')}</atem:calls>",
        between=NEXT,
        thought=" to=self<|message|>{}" + NEXT,
        text="{% if not m.tool_calls %} to=user<|message|>{{ m.content }}"
        f"{{% elif m.content %}} to=commentary<|message|>{{{{ m.content }}}}{NEXT}{{% endif %}}",
    ),
    "kimi_k3": template(
        f'<|open|>call tool="{NAME}" index="{{{{ loop.index }}}}"<|sep|>'
        + each(f'<|open|>arg key="{{{{ k }}}}" type="{TYPE}"<|sep|>{BARE}<|close|>arg<|sep|>')
        + "<|close|>call<|sep|>",
        open="<|open|>tools<|sep|>",
        close="<|close|>tools<|sep|>",
        thought="",
        text="<|open|>think<|sep|>{{ m.reasoning_content }}<|close|>think<|sep|>"
        "<|open|>response<|sep|>{{ m.content }}<|close|>response<|sep|>",
        lead="<|open|>think<|sep|>",
    ),
    "cohere": template(
        f'{{"id": "{{{{ loop.index0 }}}}", "tool": "{NAME}", "parameters": {JSON}}}',
        open="<|ACTION|>[",
        between=",\n",
        close="]<|END_ACTION|>",
        thought="<|THINK|>{}<|END_THINK|>",
        text="{% if m.content %}<|TEXT|>{{ m.content }}<|END_TEXT|>{% endif %}",
    ),
    "inkling": template(
        f'<|model|>{NAME}<|invoke|>{{"name":"{NAME}","args":'
        "{{ f.arguments | tojson(separators=(',', ':')) }}}<|done|>",
        thought="<|model|><|thinking|>{}<|done|>",
        text="{% if m.content %}<|model|><|text|>{{ m.content }}<|done|>{% endif %}",
    ),
    "minicpm": template(
        f'<function name="{NAME}">'
        + each(f'<param name="{{{{ k }}}}">{CDATA}</param>')
        + "</function>",
        between="\n",
    ),
    "firefunction": template("{{ f | tojson }}", open=" functools[", between=", ", close="]"),
}


def byte_tokenizer(controls):
    """A token for each byte, and these control tokens. The first ends a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(list(controls))
    config = {"eos_token": controls[0], "bos_token": controls[0]}
    return Tokenizer(SimpleNamespace(tokenizer=lambda: inner, tokenizer_config=lambda: config))


@functools.cache
def with_control_tokens(source):
    """The chat format of a model that has a control token for each tag in these replies."""
    probe = TemplateProbe(ChatTemplate(source, byte_tokenizer(["<eos>"])))
    turns = [
        probe.turn(*calls, answer=answer, thought=THOUGHT)
        for calls, answer in (([], ANSWER), ([CALL], ANSWER), ([CALL, CALL], ""))
    ]
    tags = [tag for tag in markup.tags(" ".join([probe.prompt, *turns])) if "probe" not in tag]
    tags += harmony.TOKENS if harmony.FINAL in source else ()
    tokenizer = byte_tokenizer(list(dict.fromkeys(["<eos>", *tags, *filter(None, [probe.stop])])))
    return ChatFormat(tokenizer, ChatTemplate(source, tokenizer))


def inferred(source):
    """The chat format of a model that spells its markers out."""
    tokenizer = Tokenizer(None)
    return ChatFormat(tokenizer, ChatTemplate(source, tokenizer))


FORMATS = CALL_FORMATS | {name: inferred(text).calls for name, text in CALL_TEMPLATES.items()}


def options_for(name):
    """Those that give a model one of `FORMATS`."""
    if name in CALL_FORMATS:
        return {"tool_call_parser": name}
    return {"chat_template": CALL_TEMPLATES[name]}
