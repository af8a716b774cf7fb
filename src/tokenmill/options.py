"""How an engine is set up: the arguments of `LLM` and the flags of the commands."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from tokenmill.errors import SetupError, range_problem
from tokenmill.params import INT_MAX, LOOP_GUARDS

# vLLM's arguments that change nothing here.
_NO_EFFECT = {
    "block_size",
    "cpu_offload_gb",
    "disable_custom_all_reduce",
    "disable_log_stats",
    "distributed_executor_backend",
    "dtype",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_lora",
    "max_cpu_loras",
    "max_lora_rank",
    "max_loras",
    "max_seq_len_to_capture",
    "scheduling_policy",
    "swap_space",
    "trust_remote_code",
    "use_tqdm_on_load",
}
# vLLM's arguments that are taken only at the value that describes this engine.
_ONLY = {
    "data_parallel_size": 1,
    "generation_config": "auto",
    "pipeline_parallel_size": 1,
    "skip_tokenizer_init": False,
    "tensor_parallel_size": 1,
    "tokenizer_mode": "auto",
}
WEIGHT_BITS = {"none": 16, "int8": 8, "int4": 4}
CACHE_BITS = {"auto": 16, "int8": 8}
_CHOICES = {
    "backend": ("auto", "native", "torch"),
    "quantization": tuple(WEIGHT_BITS),
    "kv_cache_dtype": tuple(CACHE_BITS),
    "speculative_quantization": tuple(WEIGHT_BITS),
    "load_format": ("auto", "dummy"),
    "runner": ("auto", "generate", "pooling"),
}
_RANGES: dict[str, tuple[float, float]] = {
    "gpu_memory_utilization": (0.0, 1),
    "threads": (1, 1024),
    "kv_cache_tokens": (16, INT_MAX),
    "max_model_len": (2, INT_MAX),
    "max_output_tokens": (1, INT_MAX),
    "max_num_batched_tokens": (1, 32768),
    "max_num_seqs": (1, 32768),
    "max_logprobs": (0, INT_MAX),
    "seed": (-(2**63), 2**64 - 1),
}


@dataclass(frozen=True)
class Options:
    """docs/python.md describes each field."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    chat_template: str | None = None
    trust_request_chat_template: bool = False
    load_format: str = "auto"
    device: str = "auto"
    backend: str = "auto"
    quantization: str = "none"
    kv_cache_dtype: str = "auto"
    speculative: str = "auto"
    speculative_quantization: str = "int4"
    threads: int | None = None
    memory: int | str | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    max_output_tokens: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int = 128
    max_logprobs: int = 20
    enable_prefix_caching: bool = True
    seed: int | None = None
    reasoning_parser: str = "auto"
    tool_call_parser: str = "auto"
    loop_guard: str | None = None
    stop_at_tool_response: bool = True
    jump_forward: bool = True
    enforce_eager: bool = False
    trace: str | None = None
    runner: str = "auto"
    truncate_inputs: bool = False
    allowed_media_hosts: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            value = getattr(self, name)
            if value is not None and (problem := range_problem(name, value, *bounds)):
                raise SetupError(problem)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise SetupError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if self.loop_guard not in (None, *LOOP_GUARDS):
            raise SetupError(f"loop_guard must be one of {', '.join(LOOP_GUARDS)}")
        if not (isinstance(self.speculative, str | os.PathLike) and self.speculative):
            raise SetupError("speculative must be auto, off, ngram, self or a draft model")
        hosts = self.allowed_media_hosts
        if not (isinstance(hosts, list | tuple) and all(isinstance(one, str) for one in hosts)):
            raise SetupError("allowed_media_hosts must be a list of host names")
        devices = r"auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?"
        if not (isinstance(self.device, str) and re.fullmatch(devices, self.device)):
            raise SetupError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        if self.backend == "native" and self.device.startswith("cuda"):
            raise SetupError("the native backend runs only on the CPU; leave --backend out")

    @classmethod
    def from_arguments(cls, model: str | os.PathLike[str], arguments: dict[str, Any]) -> "Options":
        """Takes our own arguments and vLLM's. None means absent."""
        ours = {field.name for field in fields(cls)}
        given = {name: value for name, value in arguments.items() if value is not None}
        only = _ONLY | {"tokenizer": model}
        for name in given.keys() - ours - _NO_EFFECT:
            if name not in only:
                raise SetupError(f"the argument {name} is not supported; leave it out")
            if given[name] != only[name]:
                raise SetupError(f"{name}={given[name]!r} is not supported; use {only[name]!r}")
        return cls(os.fspath(model), **{name: given[name] for name in given.keys() & ours})


def parse_size(size: int | str, name: str = "memory") -> int:
    """Bytes, from a count or from text such as 4GB, 4G or 1.5GiB."""
    pattern = r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?"
    if not (match := re.fullmatch(pattern, str(size).strip().lower())):
        raise SetupError(f"{name} must be a size such as 4GB or 512MiB, not {size!r}")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def format_size(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
