"""What a JSON schema's masks cost, and what jumping over its forced tokens saves."""

import statistics
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.llm import LLM
from tokenmill.llm.prompts import TextPrompt
from tokenmill.options import Options
from tokenmill.params import SamplingParams

_PROMPT = "Customer records, as JSON:\n"
_SHORT_TEXT = {"type": "string", "maxLength": 40}
_RECORD = {"name": _SHORT_TEXT, "age": {"type": "integer", "maximum": 120}, "note": _SHORT_TEXT}
_FLAGS = (
    "newsletter_subscription",
    "two_factor_authentication",
    "automatic_renewal",
    "paper_billing",
)


@dataclass(frozen=True)
class GrammarSpeed:
    throughput: float  # With a schema, over that without.
    jump_gain: float


def measure_grammars(options: Options, pairs: int) -> GrammarSpeed:
    def object_of(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": list(properties)}

    def seconds(llm: LLM, streams: int, tokens: int, schema: dict[str, Any] | None) -> float:
        wanted, start = schema and {"json": schema}, time.perf_counter()
        prompts = [TextPrompt(prompt=_PROMPT, cache_salt=uuid.uuid4().hex) for _ in range(streams)]
        params = [
            SamplingParams(seed=seed, max_tokens=tokens, ignore_eos=True, structured_outputs=wanted)
            for seed in range(streams)
        ]
        results = llm.generate(prompts, params, use_tqdm=False)
        for output in (result.outputs[0] for result in results):
            if output.finish_reason == "error":
                raise RequestError(str(output.finish_detail))
        return time.perf_counter() - start

    def ratio(first: Callable[[], float], second: Callable[[], float]) -> float:
        """Of their times, taking turns to go first. A first pair warms up."""
        ratios = []
        for pair in range(1 + pairs):
            times = {side: side() for side in ((first, second) if pair % 2 else (second, first))}
            ratios.append(times[first] / times[second])
        return statistics.median(ratios[1:])

    small = replace(options, kv_cache_tokens=8192, max_model_len=1024)
    jumping, stepping = (LLM(**asdict(replace(small, jump_forward=on))) for on in (True, False))
    # The list cannot end in time, and nothing jumps, so both sides take the same steps.
    endless = {"type": "array", "items": object_of(_RECORD), "minItems": 64}
    fixed = object_of(
        {f"{f}_{s}": {"type": "boolean"} for f in _FLAGS for s in ("offered", "enabled")}
    )
    return GrammarSpeed(
        ratio(lambda: seconds(stepping, 32, 64, None), lambda: seconds(stepping, 32, 64, endless)),
        ratio(lambda: seconds(stepping, 1, 512, fixed), lambda: seconds(jumping, 1, 512, fixed)),
    )
