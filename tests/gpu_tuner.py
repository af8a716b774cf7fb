"""The `tune` stage of `gpu_driver.py`: times the kernels' variants, and writes `tuned.json`.

It runs a model, and watches its kernels. Any that calls `choose_variant` is tuned, on the very
arguments that the model gave it, so it must give the same result each time that it is called.
"""

import functools
import json
import random
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources

from tokenmill import LLM, SamplingParams
from tokenmill.backends.torch import backend, head, program
from tokenmill.backends.torch.eager import eager_mode
from tokenmill.backends.torch.kernels import tuning
from tokenmill.backends.torch.kernels.tuning import choosing
from tokenmill.bench.runner import SHAPES

STREAMS = 1, 2, 4, 8, 16, 32, 64, 128  # Of the decode steps,
CONTEXT = 1000  # and their prompts' tokens.
PROMPTS = 256, 512, 1024, 2048, 4096, 8192
REPLAYS = 10
LEAST_GAIN = 1.03  # Less than this may be noise.


class Tuner:
    """Gathers a step's calls by case. A case is timed over all of its layers' calls, one after
    another, so that the weights come from memory and not from the L2 cache."""

    def __init__(self, device, measure):
        self.device, self.measure = device, measure
        self.done, self.gathered = set(), {}  # The latter has each case's variants and calls.

    def watching(self, kernels):
        """A stand-in for that module."""
        watched = {n: functools.partial(self.watch, getattr(kernels, n)) for n in kernels.__all__}
        return SimpleNamespace(**watched)

    def watch(self, kernel, *arguments, **settings):
        def gather(case, variants):
            if case not in self.done:
                self.gathered.setdefault(case, (variants, []))[1].append(call)
            return variants[0]

        call = functools.partial(kernel, *arguments, **settings)
        with choosing(gather):
            return call()

    def tune(self):
        """Tunes what was gathered. The table is written case by case, so a time limit loses one."""
        while self.gathered:
            case, (variants, calls) = self.gathered.popitem()
            self.done.add(case)
            best = self.fastest(case, variants, calls)
            table = json.loads(tuning.TABLE.read_text())
            own = table.setdefault(tuning.platform(self.device), {})
            own[case] = repr(best)
            if best == variants[0]:
                del own[case]
            tuning.TABLE.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")

    def fastest(self, case, variants, calls):
        def work(variant):
            with eager_mode(False), choosing(lambda c, each: variant if c == case else each[0]):
                return [call() for call in calls]

        print(case)
        want, seconds = work(variants[0]), {}
        for variant in variants:
            try:
                if not all(map(have_same_bits, work(variant), want)):
                    assert variant != variants[0], f"the default of {case} varies from run to run"
                    print(f"  rejected, as its bits differ: {variant}")
                    continue
            except OutOfResources:
                print(f"  rejected, as it does not fit: {variant}")
                continue
            seconds[variant] = self.measure(functools.partial(work, variant)) / len(calls)
            print(f"  {seconds[variant] * 1e6:9.1f} us: {variant}")
        best = min(seconds, key=seconds.get)
        return best if seconds[best] * LEAST_GAIN < seconds[variants[0]] else variants[0]


def have_same_bits(one, other):
    """As `==` would not show for a NaN, or for a zero's sign."""
    bits = {2: torch.int16, 4: torch.int32}[one.itemsize]
    return one.view(bits).equal(other.view(bits))


def seconds_in_a_graph(device, work):
    """The shortest of some replays, which leave out the host's time as a step's do."""
    graph = backend.graphs_for(device, 1)._capture(work)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000


def tune_model(device, model, **settings):
    """The engine is eager, since a replayed step calls no kernel. So it has no rows of padding."""

    def kernels_for(device, real=backend.kernels_for):
        kernels, dtype = real(device)
        return tuner.watching(kernels), dtype

    def tuning_after(owner, name):
        def method(*arguments, real=getattr(owner, name)):  # noqa: B008
            result = real(*arguments)
            tuner.tune()  # The next step would overwrite these calls' arguments.
            return result

        return patch.object(owner, name, method)

    def generate(count, length, tokens):
        each = [{"prompt_token_ids": draw(range(200), k=length)} for _ in range(count)]
        params = SamplingParams(max_tokens=tokens, ignore_eos=True)
        for result in llm.generate(each, params, use_tqdm=False):
            assert result.outputs[0].finish_reason == "length", result.outputs[0].finish_detail

    if model in SHAPES:
        model, settings["load_format"] = str(SHAPES[model]), "dummy"
    settings |= {"enforce_eager": True, "speculative": "off", "enable_prefix_caching": False}
    tuner = Tuner(device, functools.partial(seconds_in_a_graph, device))
    draw = random.Random(0).choices
    with patch.object(backend, "kernels_for", kernels_for):
        llm = LLM(model, device="cuda", **settings)
    longest = llm._loaded.engine.limits.context - 1
    tuner.gathered.clear()  # The trial step's numbers are not like real ones.
    with tuning_after(program.TorchProgram, "run"), tuning_after(head.OutputHead, "logits"):
        for count in STREAMS:
            generate(
                count, min(CONTEXT, longest // 2), 4 + count // 4
            )  # So many that they all decode together.
        for length in PROMPTS:
            generate(1, min(length, longest), 1)
    print(f"{tuning.TABLE} is now:\n{tuning.TABLE.read_text()}")
