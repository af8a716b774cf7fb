"""One benchmark stage of `gpu_driver.py`: the GPU's ceilings, or a workload of `tokenmill bench`.

It goes around the command line, since Typer needs pydantic and a GPU's machine may lack that.
"""

import argparse
import json
import logging
import platform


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
    from tokenmill.cli.bench import report
    from tokenmill.options import Options

    options = Options(device="cuda", speculative="off", **settings)
    report(options, None, [name], runs=3, in_process=True, transformers=False, as_json=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("stage")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    settings = {"model": options.shape}
    logging.basicConfig(format="%(relativeCreated)6d ms  %(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    if options.rehearse:
        import rehearsal

        settings = rehearsal.shrink_benchmark()
    if options.stage == "ceilings":
        ceilings()
    else:
        workload(options.stage, **settings)


if __name__ == "__main__":
    main()
