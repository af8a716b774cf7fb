"""A chat starts and ends with the tokens that the model was trained on."""

import shutil

import httpx2
import pytest
import tokenizers
import transformers
from support import BOS, EOS, TEMPLATE, VOCABULARY, routing, serving, wait_for
from support.gguf_files import save_gguf

from tokenmill import LLM, SamplingParams

CHAT = [{"role": "user", "content": "<s>Hi"}]
NO_BOS = TEMPLATE.removeprefix("{{ bos_token }}")
END = VOCABULARY


def fine_tune(tiny, folder, end="<|done|>", special=True):
    """Its template ends turns with a new token, and its other files keep the base's EOS."""
    shutil.copytree(tiny, folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(end, special=special)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(NO_BOS.replace("{{ eos_token }}", end + "\n"))
    return folder


def reply(llm, messages=CHAT, **params):
    return llm.chat(messages, SamplingParams(max_tokens=3, **params), use_tqdm=False)[0]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_the_templates_end_of_turn_ends_a_reply(tiny, tmp_path, form, special):
    model = fine_tune(tiny, tmp_path / "model", special=special)
    if form == "gguf":
        save_gguf(model, model := tmp_path / "model.gguf")
    llm = LLM(model)
    for token in END, EOS:
        [output] = reply(llm, logit_bias={token: 100}).outputs
        assert (output.finish_reason, output.text) == ("stop", "")
    [output] = reply(llm, logit_bias={END: 100}, ignore_eos=True).outputs
    assert output.finish_reason == "length"


@pytest.mark.parametrize("key", ["eot", "eom"])
def test_a_gguf_files_other_ends(tiny, tmp_path, key):
    values = {f"tokenizer.ggml.{key}_token_id": END, "tokenizer.chat_template": TEMPLATE}
    save_gguf(fine_tune(tiny, tmp_path / "model"), file := tmp_path / "model.gguf", values=values)
    assert reply(LLM(file), logit_bias={END: 100}).outputs[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("template", "add_bos", "count"),
    [(NO_BOS, True, 1), (TEMPLATE, True, 1), ("<s>" + NO_BOS, True, 1), (NO_BOS, False, 0)],
    ids=["left out", "named", "literal", "unwanted"],
)
def test_a_gguf_chat_has_the_bos_that_its_file_asks_for(tiny, tmp_path, template, add_bos, count):
    values = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": add_bos}
    save_gguf(tiny, file := tmp_path / "model.gguf", values=values)
    tokens = reply(LLM(file)).prompt_token_ids
    assert tokens[:count].count(BOS) == tokens.count(BOS) == count


def test_a_router_adds_that_bos_too(tiny, tmp_path):
    values = {"tokenizer.chat_template": NO_BOS, "tokenizer.ggml.add_bos_token": True}
    save_gguf(tiny, file := tmp_path / "model.gguf", values=values)
    secret, expected = "--cluster-secret=secret", reply(LLM(file)).prompt_token_ids
    assert expected[0] == BOS
    with serving(file, secret) as (worker, _), routing([worker], secret) as (router, _):
        wait_for(lambda: httpx2.get(f"{router}/health").is_success)
        for special in False, True:
            body = {"messages": CHAT, "add_special_tokens": special, "max_tokens": 1}
            answer = httpx2.post(f"{router}/v1/chat/completions", json=body, timeout=60).json()
            assert answer["usage"]["prompt_tokens"] == len(expected)


def test_a_folders_chat_has_no_bos_unless_its_template_writes_one(tiny, tmp_path):
    folder, chat = fine_tune(tiny, tmp_path / "model"), [{"role": "user", "content": "Hi"}]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert reply(LLM(folder), chat).prompt_token_ids == expected
    assert BOS not in expected


def test_a_template_named_tool_use_is_for_chats_with_tools(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    with_tools = "{{ tools | tojson }}{# <|tool_call|> #}" + TEMPLATE + "\n"
    tokenizer.chat_template = {"default": TEMPLATE + "\n", "tool_use": with_tools}
    tokenizer.save_pretrained(folder)
    llm, messages = LLM(folder), [{"role": "user", "content": "Hi"}]
    function = {"name": "f", "description": "", "parameters": {"type": "object"}}
    for tools in None, [{"type": "function", "function": function}]:
        [result] = llm.chat(messages, SamplingParams(max_tokens=1), tools=tools, use_tqdm=False)
        assert result.prompt == tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False
        )


def test_the_stop_strings_of_a_generation_config(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"stop_strings": ["aa"]}')
    params = (llm := LLM(folder)).get_default_sampling_params()
    params.logit_bias = {llm.get_tokenizer().encode("a")[-1]: 100}
    assert llm.generate("Hi", params, use_tqdm=False)[0].outputs[0].stop_reason == "aa"
