"""The engine's options, each declared once. They are `LLM`'s arguments and the commands' flags."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tokenmill.errors import SetupError, range_problem
from tokenmill.params import INT_MAX, LOOP_GUARDS

# The fields that count tokens, and so may be written as 4k (4,000) or 4K (4,096).
TOKEN_COUNTS = (
    *("kv_cache_tokens", "max_model_len", "max_output_tokens", "max_num_batched_tokens"),
    *("max_image_tokens", "max_video_tokens"),
)
WEIGHT_BITS = {"none": 16, "int8": 8, "int4": 4}
CACHE_BITS = {"bfloat16": 16, "int8": 8}
LOGPROBS_MODES = "raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
ONE_RANK = "leave --tensor-parallel-size and --pipeline-parallel-size out"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_FOR_EVER = 1e9  # Seconds. Timers and dates overflow somewhere beyond.


@dataclass(frozen=True)
class OptionSpec:
    """What a field of `Options` declares beside its name, type and default."""

    help: str
    choices: Sequence[str] = ()
    bounds: tuple[float, float] | None = None  # Whole numbers, if the lower one is an int.
    metavar: str | None = None
    flag: str | None = None  # Where it is not the field's name with hyphens.


def _option(default: Any, *spec: Any, **named: Any) -> Any:
    return field(default=default, metadata={"spec": OptionSpec(*spec, **named)})


@dataclass(frozen=True)
class Options:
    """How one engine is set up. docs/python.md says more about each field."""

    model: str
    revision: str | None = _option(None, "A branch, tag or commit of MODEL.")
    download_dir: str | None = _option(
        None, "For downloads. Default: Hugging Face's cache.", metavar="FOLDER"
    )
    chat_template: str | None = _option(None, "A Jinja chat template, or its text.", metavar="FILE")
    trust_request_chat_template: bool = _option(False, "Let a request bring its own template.")
    load_format: str = _option(
        "auto", "dummy makes random weights from config.json.", ("auto", "dummy")
    )
    device: str = _option("auto", "auto, cpu, cuda or cuda:N. auto is the CPU.")
    backend: str = _option("auto", "auto is the device's own.", ("auto", "native", "torch"))
    tensor_parallel_size: int = _option(
        1, "The ranks that share each layer. Any number gives the bits of one.", bounds=(1, 64)
    )
    pipeline_parallel_size: int = _option(
        1, "The stages that the layers are cut into, which take turns.", bounds=(1, 64)
    )
    distributed_executor_backend: str = _option(
        "mp", "Where ranks run: mp on this machine, or ray in a Ray cluster.", ("mp", "ray")
    )
    quantization: str = _option(
        "none", "The weights' precision. auto takes the best that fits.", ["auto", *WEIGHT_BITS]
    )
    dtype: str = _option(
        "auto",
        "The type of unquantised weights. auto follows the model's files, and half is float16.",
        ("auto", "bfloat16", "float16"),
    )
    kv_cache_dtype: str = _option(
        "auto",
        "int8 halves the KV cache. auto takes it for quantised weights on the CPU.",
        ["auto", *CACHE_BITS],
    )
    speculative: str = _option(
        "auto", "What drafts tokens: auto, off, ngram, self, mtp, a draft head or a smaller model."
    )
    speculative_quantization: str = _option(
        "int4", "A draft model's or head's precision.", [*WEIGHT_BITS]
    )
    threads: int | None = _option(
        None,
        "For each rank. Default: one for each usable physical core, shared out.",
        bounds=(1, 1024),
    )
    memory: int | str | None = _option(
        None, "One budget for weights and caches, such as 4GB. Each rank has its own."
    )
    gpu_memory_utilization: float = _option(
        0.9, "The share of a GPU's memory to take.", bounds=(0.0, 1)
    )
    n_cpu_moe: int | None = _option(
        None,
        "With a GPU, the layers whose experts run on the CPU. Default: those that do not fit.",
        bounds=(0, INT_MAX),
    )
    kv_cache_tokens: int | None = _option(None, "Fixes the KV cache's size.", bounds=(16, INT_MAX))
    max_model_len: int | None = _option(
        None,
        "The context, in tokens, such as 4096 or 4K. Default: the model's.",
        bounds=(2, INT_MAX),
    )
    max_output_tokens: int | None = _option(
        None, "Caps every request's output.", bounds=(1, INT_MAX)
    )
    max_num_batched_tokens: int | None = _option(
        None, "Per step. Default: 256, or 8192 on a GPU.", bounds=(1, 32768)
    )
    max_num_seqs: int = _option(
        128, "Requests wait once this many sequences run.", bounds=(1, 32768)
    )
    max_logprobs: int = _option(
        20, "The most alternatives that a token may list.", bounds=(0, INT_MAX)
    )
    logprobs_mode: str = _option(
        "raw_logprobs", "processed is after penalties, temperature and masks.", LOGPROBS_MODES
    )
    enable_prefix_caching: bool = _option(True, "Reuse earlier prompts' KV blocks.")
    disk_cache: int | str | None = _option(
        None,
        "The most KV to keep on disk, such as 20GB, or off. Default: a tenth of the free disk.",
        metavar="SIZE",
    )
    disk_cache_dir: str | None = _option(
        None, "Where to keep it. Default: kv in our cache folder.", metavar="FOLDER"
    )
    seed: int | None = _option(
        None, "Seeds the requests that have no seed.", bounds=(-(2**63), 2**64 - 1)
    )
    reasoning_parser: str = _option("auto", "auto finds it in the template.")
    tool_call_parser: str = _option("auto", "auto finds it in the template.")
    loop_guard: str | None = _option(None, "Without it, a loop only closes reasoning.", LOOP_GUARDS)
    stop_at_tool_response: bool = _option(
        True, "End a turn where the model makes up a <tool_response>."
    )
    jump_forward: bool = _option(True, "A grammar's forced tokens share a step.")
    enforce_eager: bool = _option(False, "On a GPU, use no CUDA graphs and no early launch.")
    enable_lora: bool = _option(False, "On a GPU, prepare for adapters at start-up.")
    trace: str | None = _option(None, "Write requests' events, for Perfetto.", metavar="FILE")
    runner: str = _option(
        "auto", "pooling makes a chat model embed.", ("auto", "generate", "pooling")
    )
    convert: str = _option(
        "auto",
        "classify makes a chat model rerank by its next token.",
        ("auto", "none", "embed", "classify"),
    )
    classifier_from_token: str | None = _option(
        None, "The tokens by which it does. Default: no,yes.", metavar="NO,YES"
    )
    truncate_inputs: bool = _option(False, "Cut an embedder's overlong inputs to its context.")
    allowed_media_hosts: Sequence[str] = _option(
        (), "A host that media may be fetched from.", flag="--allowed-media-host"
    )
    max_image_tokens: int | None = _option(
        None,
        "A larger image of free size is scaled down. With 0, none is read. Default: 2048.",
        bounds=(0, 16384),
    )
    max_video_tokens: int | None = _option(
        None, "Likewise for all of a video. Default: 8192.", bounds=(0, INT_MAX)
    )
    language_model_only: bool = _option(False, "Leave out the encoders of images, video and audio.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _normalised_dtype(self.dtype))
        if self.max_model_len in (-1, "-1", "auto"):
            object.__setattr__(self, "max_model_len", None)
        for name in TOKEN_COUNTS:
            object.__setattr__(self, name, _normalised_count(getattr(self, name)))
        for name, spec in SPECS.items():
            value = getattr(self, name)
            if value is None and getattr(Options, name) is None:
                continue
            if spec.bounds and (problem := range_problem(name, value, *spec.bounds)):
                raise SetupError(problem)
            if spec.choices and value not in spec.choices:
                raise SetupError(f"{name} must be one of {', '.join(spec.choices)}, not {value!r}")
        if not (isinstance(self.speculative, str | os.PathLike) and self.speculative):
            raise SetupError("speculative must be auto, off, ngram, self, mtp or a draft model")
        self.disk_cache_bytes()
        if not isinstance(self.classifier_from_token, str | None):
            raise SetupError("classifier_from_token must be a text such as no,yes")
        hosts = self.allowed_media_hosts
        if not (isinstance(hosts, list | tuple) and all(isinstance(one, str) for one in hosts)):
            raise SetupError("allowed_media_hosts must be a list of host names")
        devices = r"auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?"
        if not (isinstance(self.device, str) and re.fullmatch(devices, self.device)):
            raise SetupError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        if self.backend == "native" and self.device.startswith("cuda"):
            raise SetupError("the native backend runs only on the CPU; leave --backend out")

    @property
    def ranks(self) -> int:
        """The processes that share the model. With one, it runs in the engine's own."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def media_bounds(self) -> dict[str, int]:
        """The most tokens in an item of each kind."""
        image, video = self.max_image_tokens, self.max_video_tokens
        return {
            "image": 2048 if image is None else image,
            "video": 8192 if video is None else video,
        }

    def asks_for_media(self) -> bool:
        """Otherwise a model's towers get only the memory that its text can spare."""
        return bool(self.max_image_tokens or self.max_video_tokens)

    def cache_bits(self, weight_bits: int) -> int:
        """The KV cache's width. `auto` is int8 for quantised weights on the native backend."""
        is_native = self.backend != "torch" and not self.device.startswith("cuda")
        return CACHE_BITS.get(self.kv_cache_dtype, 8 if is_native and weight_bits < 16 else 16)

    def disk_cache_bytes(self) -> int | None:
        """0 if the disk cache is off, and None for a tenth of the free disk."""
        size = (
            os.environ.get("TOKENMILL_DISK_CACHE") if self.disk_cache is None else self.disk_cache
        )
        if size == "off" or size is False or not self.enable_prefix_caching:
            return 0
        return None if size in (None, "", "auto") else parse_size(size or 0, "disk_cache")


SPECS: dict[str, OptionSpec] = {f.name: f.metadata["spec"] for f in fields(Options) if f.metadata}


def _normalised_dtype(dtype: object) -> str:
    """vLLM takes other spellings, and torch's own types."""
    name = str(dtype).removeprefix("torch.")
    if name in ("float32", "float"):
        raise SetupError(
            f"dtype={name} is not supported, since weights are held in at most 16 bits; "
            "use auto, bfloat16 or float16"
        )
    return "float16" if name == "half" else name


def _normalised_count(count: object) -> object:
    """As in vLLM, k and m are powers of 1,000, and K and M of 1,024."""
    pattern = r"(\d{1,18})|(\d{1,18}(?:\.\d+)?)([kKmM])"
    if not (isinstance(count, str) and (match := re.fullmatch(pattern, count))):
        return count
    plain, number, unit = match.groups()
    units = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return int(plain) if plain else round(float(number) * units[unit])


def parse_size(size: int | str, name: str = "memory") -> int:
    """Bytes, from a count or from text such as 4GB, 4G or 1.5GiB."""
    pattern = r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?"
    if not (match := re.fullmatch(pattern, str(size).strip().lower())):
        raise SetupError(f"{name} must be a size such as 4GB or 512MiB, not {size!r}")
    number, prefix, binary = match.groups()
    steps = " kmgt".index(prefix or " ")
    return int(float(number) * (1024**steps if binary else 1000**steps))


def parse_duration(duration: float | str, name: str) -> float:
    """Seconds, from a count or from text such as 90s, 5m or 1h30m. A negative one is for ever."""
    text, number = str(duration).strip(), r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,3})?"
    part = rf"({number})({'|'.join(_SECONDS)})"
    if len(text) > 64 or not re.fullmatch(rf"[-+]?(?:{number}|(?:{part})+)", text):
        raise SetupError(f"{name} must be seconds, or a duration such as 5m or 1h30m")
    parts = re.findall(part, text) or [(text.lstrip("+-"), "s")]
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in parts)
    return math.inf if seconds > _FOR_EVER or (seconds and text[0] == "-") else seconds


def format_size(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
