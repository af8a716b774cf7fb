"""Runs TRL's clients against a server in this process: `python trl_clients.py MODEL SCRATCH`.

vLLM's sender and NCCL need GPUs, so `FakeNccl` stands in for both.
"""

import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import accelerate
import torch
import transformers
from support import wait_for
from support.adapters import save_adapter
from support.app_fixture import metric, serve_registry
from support.training import FakeNccl

from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.cluster import nccl
from tokenmill.options import Options
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings

folder, scratch = sys.argv[1], Path(sys.argv[2])
nccl.Communicator = group = FakeNccl()
MODE, PROMPT = "processed_logprobs", "The capital of France is"


def open_group(init_info):
    group.host(init_info["master_port"])
    return SimpleNamespace(group=group)


def import_clients():
    """Without the rest of their package, which imports all of vLLM."""
    vllm = MagicMock(get_ip=lambda: "127.0.0.1", get_open_port=lambda: 51217)
    vllm.trainer_init = open_group
    vllm.packed_nccl_broadcast_producer = lambda iterator, **_: group.send(x for _, x in iterator)
    for name in "nccl_common", "packed_tensor":
        sys.modules[f"vllm.distributed.weight_transfer.{name}"] = vllm
    sys.modules["vllm.utils.network_utils"] = vllm
    importlib.import_module("trl.import_utils").is_vllm_available = lambda min_version=None: True
    package = importlib.util.find_spec("trl.generation")
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.vllm_client import VLLMClient
    from trl.generation.weight_transfer import WeightTransferClient

    return VLLMClient, AsyncVLLMClient, WeightTransferClient


def rollouts(client):
    out = client.generate([PROMPT], n=2, temperature=0.8, generation_kwargs={"seed": 1})
    return out["completion_ids"], out["logprobs"]


def fresh(model, lora=None):
    params = SamplingParams(n=2, temperature=0.8, seed=1, max_tokens=16, logprobs=0)
    llm = LLM(model, logprobs_mode=MODE)
    choices = llm.generate(PROMPT, params, lora_request=lora, use_tqdm=False)[0].outputs
    scores = [[[x.logprob for x in row.values()] for row in one.logprobs] for one in choices]
    return [one.token_ids for one in choices], scores


def train(model):
    for weight in model.parameters():
        weight.data *= 1 + 0.02 * torch.randn_like(weight)
    model.save_pretrained(saved := scratch / "saved")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(saved)
    return fresh(saved)


torch.manual_seed(0)
accelerate.PartialState()  # TRL's logger needs one.
VLLMClient, AsyncVLLMClient, WeightTransferClient = import_clients()
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
registry = list_models(Options("", logprobs_mode=MODE, max_logprobs=100), {"m": folder}, {})
settings = Settings(allow_weight_updates=True, allow_runtime_lora_updating=True)
with serve_registry(registry, settings) as served:
    client = VLLMClient(url := str(served.http.base_url))
    assert (before := rollouts(client)) == fresh(folder)

    chat = client.chat([[{"role": "user", "content": "Hello!"}]], n=2, logprobs=2)
    assert list(map(len, chat["logprobs"])) == list(map(len, chat["completion_ids"]))
    [prompt], seed = chat["prompt_ids"], {"seed": 1}
    by_tokens = client.generate([prompt], features=[None], logprobs=2, generation_kwargs=seed)
    assert by_tokens == client.generate([prompt], logprobs=2, generation_kwargs=seed)
    scored = client.get_sequence_logprobs([prompt], [len(prompt) - 3])
    assert scored["actual_token_ids"] == [[[id] for id in prompt[-3:]]]

    # An adapter is loaded from its folder, with no NCCL.
    adapter = str(save_adapter(folder, scratch / "adapter", target_modules=["v_proj"]))
    client.load_lora_adapter("policy", adapter)
    client.model = "policy"
    assert rollouts(client) == fresh(folder, LoRARequest("policy", 1, adapter)) != before
    client.unload_lora_adapter("policy")
    client.model = "m"

    # GRPOTrainer's update.
    client.init_communicator("cuda")
    expected = train(model)
    client.update_model_params(model)
    client.reset_prefix_cache()
    client.reset_encoder_cache()
    assert rollouts(client) == expected != before

    # AsyncGRPOTrainer's, while a request waits.
    named = dict(model.named_parameters())
    manifest = {"names": list(named), "dtype_names": ["bfloat16"] * len(named)}
    manifest["shapes"] = [list(one.shape) for one in named.values()]
    sender = WeightTransferClient(AsyncVLLMClient(url), manifest)
    sender.init_weight_transfer()
    sender.pause()
    waiting = ThreadPoolExecutor().submit(rollouts, client)
    wait_for(lambda: metric(url, "vllm:num_requests_waiting"))
    before, expected = expected, train(model)
    sender.send_weights((name, one.data) for name, one in named.items())
    sender.resume()
    assert waiting.result() == expected != before
