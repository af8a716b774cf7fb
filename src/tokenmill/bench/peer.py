"""The workloads on transformers' `generate`, in bf16 with random weights.

Streams run as one batch, and each turn reads its whole history again.
"""

import gc
import importlib
import logging
import time
from typing import Any

from tokenmill.bench.timing import Timing
from tokenmill.errors import SetupError
from tokenmill.estimate.workloads import FIGURES, Workload
from tokenmill.options import Options
from tokenmill.weights.source import open_source

logger = logging.getLogger(__name__)


def peer_package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SetupError(f"that peer needs the package {error.name}; install it") from error


class _Clock:
    """A streamer. `generate` hands it the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_speeds(options: Options, names: list[str]) -> dict[str, float]:
    """Tokens/s from one run, after a short one of the same shape."""
    torch, transformers = peer_package("torch"), peer_package("transformers")
    config = transformers.AutoConfig.for_model(**open_source(options.model).config())
    torch.set_num_threads(options.threads)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None

    def fresh(rows: int, count: int) -> Any:
        return torch.randint(config.vocab_size, (rows, count), device=options.device)

    def run(workload: Workload, output: int) -> Timing:
        history, requests = fresh(1, workload.prefix).expand(workload.streams, -1), []
        for _ in range(workload.turns):
            clock = _Clock()
            history = torch.cat([history, fresh(workload.streams, workload.new)], 1)
            history = model.generate(
                history,
                attention_mask=torch.ones_like(history),
                max_new_tokens=output,
                do_sample=False,
                streamer=clock,
            )
            requests.append(clock.times)
        return Timing(requests)

    timings, speeds = {}, {}
    for name in names:
        workload, kind = FIGURES[name]
        if workload not in timings:
            logger.info(f"{name}: transformers")
            run(workload, min(workload.output, 2))
            timings[workload] = run(workload, workload.output)
        speeds[name] = workload.tokens(kind) / timings[workload].seconds(kind)
    model = None
    gc.collect()
    torch.cuda.empty_cache()
    return speeds
