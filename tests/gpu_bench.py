"""A stage of `gpu_driver.py`: the GPU's ceilings, a workload of `tokenmill bench`, or the tuner.

It goes around the command line, since Typer needs pydantic and a GPU's machine may lack that.
"""

import argparse
import json
import logging
import platform
import tempfile
from pathlib import Path


def ceilings():
    import torch
    import triton

    from tokenmill.estimate.probe import open_probe
    from tokenmill.options import Options
    from tokenmill.startup.devices import choose_device

    versions = {module.__name__: module.__version__ for module in (torch, triton)}
    print(json.dumps({"python": platform.python_version()} | versions))
    probe = open_probe(choose_device(Options("", device="cuda")), threads=1)
    rates = probe.measure()
    figures = {"read_gb_per_second": rates.bytes / 1e9, "gflop_per_second": rates.operations / 1e9}
    print(json.dumps({"gpu": probe.name, "instruction_set": probe.kind} | figures))


def workload(name, **settings):
    from tokenmill.cli.bench_reports import report
    from tokenmill.options import Options

    options = Options(device="cuda", speculative="off", **settings)
    report(options, None, [name], runs=3, in_process=True, transformers=False, as_json=True)


def tune(rehearse, **settings):
    import gpu_tuner
    import torch

    with tempfile.TemporaryDirectory() as folder:
        if rehearse:
            gpu_tuner.STREAMS, gpu_tuner.CONTEXT, gpu_tuner.PROMPTS = [1, 2], 3, [20]
            gpu_tuner.REPLAYS, gpu_tuner.tuning.TABLE = 1, Path(folder, "tuned.json")
            gpu_tuner.tuning.TABLE.write_text("{}")
        gpu_tuner.tune_model(torch.device("cpu" if rehearse else "cuda"), **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("stage")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    settings = {"model": options.shape}
    logging.basicConfig(format="%(relativeCreated)6d ms  %(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    if options.rehearse:
        import rehearsal

        settings = rehearsal.shrink_benchmark()
    settings["quantization"] = options.quantization
    if options.stage == "ceilings":
        ceilings()
    elif options.stage == "tune":
        tune(options.rehearse, **settings)
    else:
        workload(options.stage, **settings)


if __name__ == "__main__":
    main()
