"""`tokenmill serve` takes a command line or a config file that was written for vLLM."""

import importlib.metadata
import logging
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tokenmill import EngineArgs, SetupError
from tokenmill.cli.main import app
from tokenmill.compat.argument_table import DETECTED
from tokenmill.compat.arguments import NAMES
from tokenmill.options import Options
from tokenmill.text import chat_format


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m --dtype auto", "m"),
        ("--trust-remote-code m --enable-auto-tool-choice --block-size 32", "m"),
        ("--block-size 32 m -tp 1 --pipeline_parallel_size=1 -O3 -cc.mode=0", "m"),
        ("m --tokenizer m --tokenizer-mode auto --generation-config auto", "m"),
        ("--no-enforce-eager --no-enable-chunked-prefill --no-enable-sleep-mode m", "m"),
        ("m --cudagraph-capture-sizes 1 2 4 --attention-backend FLASH_ATTN", "m"),
        ("m -q awq --load-format safetensors --tool-call-parser glm47", "m"),
        ("m --reasoning-parser qwen3 --reasoning-parser kimi_k2", "m"),
        ("m --max-model-len -1", "m"),
        ("m --max-model-len auto", "m"),
        ("m --max_model_len 4k", "m --max-model-len=4000"),
        ("m --max-model-len 4K", "m --max-model-len=4096"),
        ("m --max-num-batched-tokens 16.1k", "m --max-num-batched-tokens=16100"),
        ("m --disable-prefix-caching", "m --no-enable-prefix-caching"),
        ("m --task embed", "m --runner=pooling"),
        ("m --shutdown-timeout 5", "m --drain-timeout=5"),
        ("m --api-key k some/model", "m some/model --api-key=k"),
        ("m --enable-lora --lora-modules a=x b=y --lora c=z", "m --lora=a=x --lora=b=y --lora=c=z"),
        ("""m --lora-modules '{"name": "a", "path": "x"}'""", "m --lora=a=x"),
        ("""m --allowed-origins '["a", "b"]'""", "m --allowed-origin=a --allowed-origin=b"),
        ("m --allowed-media-domains a b", "m --allowed-media-host=a --allowed-media-host=b"),
        ("""m -sc '{"method": "ngram", "num_speculative_tokens": 3}'""", "m --speculative=ngram"),
        ("m -sc.model d --speculative-config.method=eagle3", "m --speculative=d"),
        ("""m --speculative-config '{"method": "qwen3_next_mtp"}'""", "m --speculative=mtp"),
    ],
)
def test_a_flag_that_we_can_honour(parsed, theirs, ours):
    assert parsed(theirs) == parsed(ours)


def test_our_own_forms_keep_their_meaning(parsed):
    assert parsed("--api-key k --served-model-name a m").models == {"a": "m"}
    assert parsed("m --served-model-name a n --served-model-name b").models == {"a": "m", "b": "n"}
    got = parsed("--seed -1 --api-key -k_1 --chat-template=a_b=c.d -- -m")
    assert got.options == Options("-m", seed=-1, chat_template="a_b=c.d")
    assert got.settings.api_keys == ["-k_1"]


def test_further_names_are_a_lone_models_aliases(parsed):
    lone = parsed("m --served-model-name a b c --port 1")
    assert (lone.models, lone.settings.aliases) == ({"a": "m"}, {"b": "a", "c": "a"})
    assert parsed("m n --served-model-name a b").models == {"a": "m", "b": "n"}
    with pytest.raises(SetupError, match="each MODEL needs"):
        parsed("m n --served-model-name a b c")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --nnodes 2", "--nnodes is not supported: to span machines, use"),
        ("m --data_parallel_size=2", "--data-parallel-size .* use --replicas"),
        ("--enable-nccl-comm-suspend 1 m", "sleep frees all"),
        ("m --hf-overrides.rope_theta 5", "--hf-overrides .* edit config.json"),
        ("m --tokenizer other", "--tokenizer is not supported"),
        ("m --generation-config vllm", "in each request"),
        ("m --hf-token secret", "^(?!.*secret).*HF_TOKEN"),
        ("m --kv-cache-dtype fp8", "one of auto, bfloat16, int8"),
        ("m -sc.method medusa", "method medusa; use ngram"),
        ("m -sc {", "must be a JSON object"),
        ("m --max-model-len 4kb", "max_model_len must be an integer"),
        ("m --lora-modules {}", "NAME=PATH"),
        ("m --api-key k gpt2", "could be a key or a MODEL"),
        ("m --enforce-eager=maybe", "true or false"),
        ("m --port", "--port needs a value"),
    ],
)
def test_any_other_says_why_not(parsed, line, message):
    with pytest.raises(SetupError, match=message):
        parsed(line)


def test_a_misspelt_flag_is_a_usage_error():
    result = CliRunner().invoke(app, ["serve", "m", "--max-model-length", "9"])
    assert result.exit_code == 2
    assert "--max-model-len)" in result.output or "--max-model-len," in result.output


def test_flags_with_no_effect_are_logged(parsed, caplog):
    with caplog.at_level(logging.INFO, "tokenmill"):
        parsed("m --swap-space 4 --dtype auto --trust-remote-code")
    assert caplog.messages == ["these flags change nothing here: --swap-space, --trust-remote-code"]


def test_the_command_and_the_constructor_agree_on_every_name(parsed):
    def outcome(make):
        try:
            return vars(make())
        except SetupError as error:
            return str(error).partition(" ")[2]

    own = {"served_model_name", "allowed_media_domains"}
    for name in {name.replace("*", "x") for name in NAMES} - own:
        command = outcome(lambda name=name: parsed(f"m --{name}=7").options)
        assert command == outcome(lambda name=name: EngineArgs("m", **{name: 7})), name


def test_no_format_that_has_a_name_here_is_left_to_inference():
    assert not set(DETECTED["tool_call_parser"].split()) & chat_format._CALLS.keys()
    assert not set(DETECTED["reasoning_parser"].split()) & chat_format._REASONING.keys()


CONFIG = """\
model: m
port: 8123
api-key: [0123, "b"]
max_model_len: 2K
data-parallel-size: 2
enable-prefix-caching: false
trust-remote-code: True
revision: null
loop-guard: off
speculative-config:
  method: mtp
  model: null
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_and_the_command_line_that_wins(parsed, tmp_path, encoding):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline="\r\n")
    with pytest.raises(SetupError, match="data parallelism"):
        parsed(f"--config {path}")
    plain = parsed(f"--config {path} -dp 1")
    assert plain == parsed(
        "m --port=8123 --api-key=0123 --api-key=b --max-model-len=2048 --loop-guard=off "
        "--no-enable-prefix-caching --speculative=mtp"
    )
    flags = "-dp 1 --api-key c --enable-prefix-caching --speculative off"
    other = parsed(f"n {flags} --config={path}")
    assert other.settings == replace(plain.settings, api_keys=["c"])
    changed = {"model": "n", "enable_prefix_caching": True, "speculative": "off"}
    assert other.options == replace(plain.options, **changed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read: .*No such file"),
        ("port: [", "cannot be read: .*line 1"),
        ("- port", "must have lines such as"),
        ("prot: 1", "has prot, which is no flag"),
        ("config: other.yaml", "has config"),
        ("api-key:", "has no value for api-key"),
        ("host:\nport: 1", "has no value for host"),  # An empty host is every interface.
    ],
)
def test_a_bad_config_file(parsed, tmp_path, text, message):
    if text:
        (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(SetupError, match=message):
        parsed(f"m --config {tmp_path}/serve.yaml")


def test_help_lists_only_our_own_flags():
    text = CliRunner().invoke(app, ["serve", "--help=all"]).output
    assert "--config" in text and "--ssl-keyfile" in text
    assert "--trust-remote-code" not in text


def test_the_version(scripted_app):
    installed = importlib.metadata.version("tokenmill")
    assert CliRunner().invoke(app, ["--version"]).output == f"{installed}\n"
    assert scripted_app.http.get("/version").json() == {"version": installed}


def test_a_shell_completes_a_flag():
    typed = {"COMP_WORDS": "tokenmill serve m -tp 2 --ssl-ke", "COMP_CWORD": "5"}
    environment = typed | {"_TOKENMILL_COMPLETE": "complete_bash"}
    result = CliRunner().invoke(app, [], env=environment, prog_name="tokenmill")
    assert result.output.split() == ["--ssl-keyfile"]
