"""The models that the operator listed, and how the memory is shared out among them."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Generic, TypeVar

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.engine.local import FairLock
from tokenmill.errors import RequestError, SetupError
from tokenmill.frontend.model_info import ModelInfo
from tokenmill.frontend.pooling import PoolingService
from tokenmill.frontend.service import ModelTraits, Service
from tokenmill.host import ceil_div
from tokenmill.kv_cache.events import KVEventLog
from tokenmill.options import Options
from tokenmill.params import LoRARequest
from tokenmill.startup.devices import choose_device
from tokenmill.startup.loader import GeneratorPlan, find_model, plan_model, pools
from tokenmill.startup.placement import USEFUL_CACHE_TOKENS, available_memory
from tokenmill.startup.pooler import PoolerPlan
from tokenmill.weights.adapter import base_name, find_adapter
from tokenmill.weights.folder import ModelFolder
from tokenmill.weights.ollama_names import ollama_advice
from tokenmill.weights.source import ModelSource

AnyService = Service | PoolingService
AnyPlan = GeneratorPlan | PoolerPlan


@dataclass(frozen=True)
class ModelDetails:
    """What Ollama's listings say of a model. A router knows none of it."""

    origin: str = ""  # Its id or path.
    format: str = ""
    family: str = ""
    parameters: int = 0
    weight_bytes: int = 0  # In memory.
    is_on_gpu: bool = False
    modified: float = field(default_factory=time.time)

    @classmethod
    def of(cls, plan: AnyPlan, source: ModelSource, weight_bytes: int) -> "ModelDetails":
        return cls(
            plan.options.model,
            "safetensors" if isinstance(source, ModelFolder) else "gguf",
            str(source.config().get("model_type")),
            sum(map(math.prod, plan.shapes.values())),
            weight_bytes,
            plan.options.device != "cpu",
        )


@dataclass(eq=False)
class ModelEntry:
    """A model as /v1/models lists it, with its aliases and adapters."""

    name: str
    task: str  # generate, transcribe, embed or classify.
    context: int | None
    adapters: dict[str, LoRARequest] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    details: ModelDetails = field(default_factory=ModelDetails)
    adapter_digests: dict[str, str] = field(default_factory=dict)  # For routers, by name.

    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases, *self.adapters


@dataclass(eq=False, kw_only=True)
class LocalModel(ModelEntry):
    """A model that this process can load."""

    load: Callable[[], AnyService]
    check: Callable[[], object] = object  # Raises what `load` would for damaged weights.
    expecting: Callable[[], AbstractContextManager[None]] = nullcontext  # As a backend's factory.
    size: int = 0  # The most memory that it takes.
    stays: bool = False  # It never leaves for being idle.
    traits: Callable[[], ModelTraits] | None = None  # A generator's. It reads no weights.
    # What routers need of a generator.
    model_info: Callable[[], ModelInfo] | None = None
    event_log: KVEventLog | None = None


Model = TypeVar("Model", bound=ModelEntry)


@dataclass(frozen=True)
class ModelRegistry(Generic[Model]):
    """The listed models, and the bytes of memory that they share."""

    models: list[Model]
    budget: int = 0
    download_dir: str | None = None
    # Lists them afresh, if they can change. Given a name, it need not look at others that are new.
    scan: Callable[[str | None], list[Model]] | None = None

    def lists(self, name: str | None) -> bool:
        return any(name in one.names() for one in self.models)

    def find(self, name: str | None, tasks: Sequence[str]) -> Model:
        """The model or adapter's base of that name. With no name, the first that can do a task."""
        named = [one for one in self.models if not name or name in one.names()]
        if not named:
            raise RequestError(self._absence(name or ""), "model", "model_not_found")
        if able := [one for task in tasks for one in named if one.task == task]:
            return able[0]
        raise RequestError(
            f"the model {named[0].name!r} cannot {tasks[0]}; its task is {named[0].task}", "model"
        )

    def _absence(self, name: str) -> str:
        known = ", ".join(repr(n) for one in self.models for n in one.names()) or "none"
        text = f"the model {name[:200]!r} does not exist; this server has {known}"
        if advice := ollama_advice(name):
            text += f". {advice}, or give a model that name with --alias"
        if self.scan:
            text += (
                ". `tokenmill pull` adds a model, and `tokenmill list` shows any that cannot run"
            )
        return text


def list_models(
    options: Options,
    models: Mapping[str, str],
    loras: Mapping[str, str],
    aliases: Mapping[str, str] | None = None,
) -> ModelRegistry[LocalModel]:
    """Plans the named models and adapters, and refuses what it can without their weights.

    `aliases` leads from each further name to a key of `models`.
    """
    aliases = aliases or {}
    for alias, name in aliases.items():
        if name not in models or alias in models or alias in loras:
            raise SetupError(f"the alias {alias} needs a name of its own, and a served model")
    options, several = replace(options, device=choose_device(options)), len(models) > 1
    each = {name: replace(options, model=model) for name, model in models.items()}
    sources = {name: find_model(one) for name, one in each.items()}
    for name, one in each.items():
        if several and pools(one, sources[name]):
            each[name] = replace(one, max_model_len=None)
    plans = {name: plan_model(one, sources[name]) for name, one in each.items()}

    budget = available_memory(options)
    step_lock, sizes = None, dict.fromkeys(plans, 0)
    if several:
        step_lock, sizes = FairLock(), _sizes(plans, options, budget)
        plans = {
            name: plan_model(replace(plan.options, memory=sizes[name]), sources[name])
            for name, plan in plans.items()
        }
    listed = {
        name: _local_model(name, plan, sources[name], step_lock, sizes[name])
        for name, plan in plans.items()
    }
    for alias, name in aliases.items():
        listed[name].aliases += (alias,)
    bases = {name: plan for name, plan in plans.items() if isinstance(plan, GeneratorPlan)}
    for number, (name, path) in enumerate(loras.items(), 1):
        if name in listed or not bases:
            raise SetupError(f"--lora {name} needs a name of its own, and a model that generates")
        stated = base_name(find_adapter(path, options.download_dir))
        base = next((one for one in bases if stated in (one, models[one])), next(iter(bases)))
        listed[base].adapters[name] = lora = LoRARequest(name, number, path)
        listed[base].adapter_digests[name] = bases[base].read_adapter(lora).digest
    return ModelRegistry(list(listed.values()), budget, options.download_dir)


def _local_model(
    name: str, plan: AnyPlan, source: ModelSource, step_lock: FairLock | None, size: int
) -> LocalModel:
    load = partial(plan.open, step_lock)
    model = LocalModel(name, plan.task, plan.context, load=load, check=plan.tensors, size=size)
    model.details = ModelDetails.of(plan, source, plan.bytes)
    model.stays = bool(plan.options.trace)  # Another load would overwrite the trace.
    if isinstance(plan, GeneratorPlan):
        model.expecting = plan.place.factory.expecting
        model.event_log = event_log = KVEventLog(name)
        model.load = partial(plan.open, step_lock, event_log)
        model.traits = cache(plan.traits)
        model.model_info = plan.model_info
    return model


def _sizes(plans: Mapping[str, AnyPlan], options: Options, budget: int) -> dict[str, int]:
    """Caches share what the weights leave of --memory, or half of what they leave free."""
    sizes = {name: plan.bytes for name, plan in plans.items()}
    generators = {name: plan for name, plan in plans.items() if isinstance(plan, GeneratorPlan)}
    spare = (budget - sum(sizes.values())) // (2 if options.memory is None else 1)
    for name, plan in generators.items():
        # Rather than have smaller caches, models are swapped in and out.
        tokens = options.kv_cache_tokens or min(plan.context, USEFUL_CACHE_TOKENS)
        cache = plan.place.cache.bytes(ceil_div(tokens, BLOCK_SIZE))
        share = 0 if options.kv_cache_tokens else spare // len(generators)
        sizes[name] = min(sizes[name] + max(cache, share), budget)
    return sizes
