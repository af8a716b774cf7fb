"""The imports and classes that scripts for vLLM use."""

import importlib
import pickle
from dataclasses import asdict, replace

import pytest
from support import run
from tokenmill.utils.argparse_utils import FlexibleArgumentParser
from tokenmill.utils.print_utils import print_embeddings

import tokenmill
from tokenmill import LLM, EngineArgs, LLMEngine, RequestError, SamplingParams, SetupError


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("sampling_params", "SamplingParams StructuredOutputsParams RequestOutputKind"),
        ("sampling_params", "BeamSearchParams"),
        ("pooling_params", "PoolingParams"),
        ("lora.request", "LoRARequest"),
        ("outputs", "RequestOutput CompletionOutput PoolingRequestOutput"),
        ("inputs", "TextPrompt TokensPrompt PromptType"),
        ("inputs.data", "TokensPrompt"),
        ("entrypoints.llm", "LLM"),
        ("engine.arg_utils", "EngineArgs AsyncEngineArgs"),
        ("engine.async_llm_engine", "AsyncLLMEngine"),
        ("engine.llm_engine", "LLMEngine"),
        ("v1.engine.async_llm", "AsyncLLM"),
        ("v1.engine.llm_engine", "LLMEngine"),
    ],
)
def test_a_module_of_vllms_has_our_own_classes(module, names):
    imported = importlib.import_module(f"tokenmill.{module}")
    for name in names.split():
        assert getattr(imported, name) is getattr(tokenmill, name)


def test_a_module_that_we_lack_is_named():
    with pytest.raises(ModuleNotFoundError, match=r"tokenmill\.lora\.resolver"):
        importlib.import_module("tokenmill.lora.resolver")


def test_a_script_with_the_engines_flags(tiny, tiny_llm):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(tiny), enforce_eager=True)
    parser.add_argument("--top-k", type=int)
    line = "--top_k 3 --max_model_len=0.5k --seed 4 --trust-remote-code --tensor-parallel-size 1"
    args = parser.parse_args(line.split())
    expected = EngineArgs(tiny, enforce_eager=True, max_model_len=500, seed=4)
    assert EngineArgs.from_cli_args(args) == expected
    assert vars(args).pop("top_k") == 3
    assert run(LLM(**vars(args)), "Hi", seed=1).outputs == run(tiny_llm, "Hi", seed=1).outputs
    with pytest.raises(SetupError, match="for data parallelism"):
        EngineArgs.from_cli_args(parser.parse_args(["--data-parallel-size=2"]))
    assert "--swap-space" not in parser.format_help()


def test_engine_args_are_a_dataclass_that_can_be_edited(tiny):
    args = replace(EngineArgs(model=tiny, max_loras=2), seed=3)
    args.max_model_len = 64
    assert pickle.loads(pickle.dumps(args)) == args
    for llm in LLM(**asdict(args)), LLM.from_engine_args(args):
        assert len(run(llm, [1] * 60, max_tokens=9, ignore_eos=True).outputs[0].token_ids) == 4
    with pytest.raises(SetupError, match="model must be"):
        EngineArgs(None)


def test_stepping_gives_the_same_bits_as_a_batch(tiny, tiny_llm):
    engine, finished = LLMEngine.from_engine_args(EngineArgs(tiny)), {}
    params = SamplingParams(n=2, seed=5, logprobs=1, max_tokens=12)
    prompts = ["one", "two", "three"]
    waiting = list(prompts)
    assert engine.step() == []
    while waiting or engine.has_unfinished_requests():
        if waiting:
            engine.add_request(waiting[-1], waiting.pop(), params)
        finished |= {one.request_id: one.outputs for one in engine.step() if one.finished}
    results = tiny_llm.generate(prompts, params, use_tqdm=False)
    assert finished == {result.prompt: result.outputs for result in results}


def test_a_stepped_request_can_be_aborted(tiny):
    engine, outputs = LLMEngine(tiny), []
    params = SamplingParams(n=64, max_tokens=1000, ignore_eos=True, seed=0)
    engine.add_request("a", "Hi", params)
    engine.abort_request(["a", "unknown"])
    with pytest.raises(RequestError, match="already running"):
        engine.add_request("a", "Hi", params)
    while engine.get_num_unfinished_requests():
        outputs += engine.step()
    assert {one.finish_reason for one in outputs[-1].outputs} == {"abort"}


def test_a_stepped_request_that_the_engine_cannot_take_raises(tiny, monkeypatch):
    def add(*_):
        raise MemoryError

    monkeypatch.setattr("tokenmill.engine.core.Core.add", add)
    engine = LLMEngine(tiny)
    engine.add_request("a", "Hi", SamplingParams())
    with pytest.raises(RequestError, match=r"memory|MemoryError"):
        engine.step()
    assert not engine.has_unfinished_requests()


def test_a_long_embedding_is_printed_in_short(capsys):
    print_embeddings([0.5] * 384)
    assert capsys.readouterr().out == f"Embeddings: [{'0.5, ' * 6}...], 384 in all\n"
