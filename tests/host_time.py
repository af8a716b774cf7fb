"""The host's time for one step of the engine on the torch backend. It needs no GPU.

Streams decode on the heads of the 8B shape. Launches and graphs do nothing, so what is left is
the work of scheduling, assembling, writing the step, sampling and sending events.
"""

import argparse
import contextlib
import cProfile
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
TURNS, STEPS = 24, 16  # In a turn, each stream fills one block.
SPARE_TOKENS = 1024


def stub_kernels():
    import torch
    from triton.runtime.jit import JITFunction

    from tokenmill import host
    from tokenmill.backends.torch import backend, graphs, kernels

    class NoGraphs(graphs.Graphs):
        def forget(self):
            pass

        def run(self, *_):
            pass

    def no_launch(kernel, *arguments, **_):
        if kernel.__name__ == "_sample":
            arguments[kernel.arg_names.index("results")].fill_(1)

    JITFunction.run = no_launch
    host.free_memory = lambda: 1 << 40  # Nothing touches the cache.
    backend.kernels_for = lambda device: (kernels, torch.bfloat16)
    backend.graphs_for = lambda device, max_rows: NoGraphs(max_rows)


@contextlib.contextmanager
def decoding_core(folder, streams, tokens, window):
    """An engine's core whose streams have all begun."""
    from tokenmill import LLM, SamplingParams
    from tokenmill.engine.interface import Request

    config = json.loads(Path(__file__).with_name("tiny-qwen3").joinpath("config.json").read_text())
    config |= HEADS | {"num_hidden_layers": 1, "max_position_embeddings": tokens + SPARE_TOKENS}
    if window:
        config |= {"use_sliding_window": True, "sliding_window": window, "num_hidden_layers": 2}
        config |= {"layer_types": ["sliding_attention", "full_attention"]}
    Path(folder, "config.json").write_text(json.dumps(config))
    llm = LLM(
        folder,
        backend="torch",
        load_format="dummy",
        speculative="off",
        disk_cache="1MB",
        disk_cache_dir=f"{folder}/kv",
        max_num_seqs=streams,
        max_num_batched_tokens=1 << 15,
        kv_cache_tokens=streams * (tokens + SPARE_TOKENS),
    )
    core, rng, begun = llm._service.engine._core, random.Random(0), set()
    params = SamplingParams(max_tokens=SPARE_TOKENS, ignore_eos=True)
    for number in range(streams):  # Their blocks fill up at different steps.
        prompt = rng.choices(range(config["vocab_size"]), k=tokens - number % 16)
        core.add(Request(str(number), prompt, params), lambda event: begun.add(event.request_id), 0)
    while len(begun) < streams:
        core.step()
    yield core
    assert core.stats().running == streams
    llm.shutdown()


class Stopwatch:
    """Adds up this thread's CPU time within some functions."""

    def __init__(self):
        self.seconds = 0

    def timed(self, function):
        def call(*arguments):
            started = time.thread_time()
            result = function(*arguments)
            self.seconds += time.thread_time() - started
            return result

        return call

    def take(self):
        seconds, self.seconds = self.seconds, 0
        return seconds


def take_turns(core):
    """For each line of input, prints the mean milliseconds of a step and of the backend's part."""
    whole, part, backend = Stopwatch(), Stopwatch(), core._backend
    step, sample = whole.timed(core.step), part.timed(backend.sample)
    backend.forward = part.timed(backend.forward)
    backend.sample = lambda requests: part.timed(sample(requests))
    print("ready", flush=True)
    for _ in sys.stdin:
        for _ in range(STEPS):
            step()
        print(*(1000 * watch.take() / STEPS for watch in (whole, part)), flush=True)


def compare(pythons):
    """The processes take turns, so that other load on the machine falls on all alike."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with contextlib.ExitStack() as stack:
        commands = ([python, *sys.argv, "--child"] for python in pythons)
        children = {stack.enter_context(subprocess.Popen(one, **pipes)): [] for one in commands}
        assert all(child.stdout.readline() for child in children)
        for _ in range(TURNS):
            for child, turns in children.items():
                print(file=child.stdin)
                turns.append([float(one) for one in child.stdout.readline().split()])
    for python, turns in zip(pythons, children.values(), strict=True):
        step, part = map(statistics.median, zip(*turns, strict=True))
        print(f"{python}: a step takes {step:.2f} ms, of which the backend takes {part:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--window", type=int, help="adds a layer with a sliding window")
    parser.add_argument("--against", nargs="*", default=[], help="other checkouts' interpreters")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (options.child or options.profile):
        return compare([sys.executable, *options.against])
    stub_kernels()
    with (
        tempfile.TemporaryDirectory() as folder,
        decoding_core(folder, options.streams, options.tokens, options.window) as core,
    ):
        if options.child:
            return take_turns(core)
        with cProfile.Profile() as profile:
            for _ in range(TURNS * STEPS):
                core.step()
        profile.print_stats("cumulative")


if __name__ == "__main__":
    main()
