"""Plain `pytest` sees no GPU and interprets Triton. `pytest --gpu` runs only what needs a GPU."""

import contextlib
import functools
import gc
import os
import shlex
from types import SimpleNamespace

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# With torch and transformers imported, the collector's defaults take a third of the time.
gc.set_threshold(50_000)

INSTRUCTION_SETS = []
with contextlib.suppress(ImportError):  # The GPU's tests need no build of the C++.
    from tokenmill.backends.native._kernels import instruction_sets

    INSTRUCTION_SETS = instruction_sets()
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# These have each tile shape. The other sets run whole models in the slow suite.
QUICK_SETS = "portable", "avx2", *INSTRUCTION_SETS[-1:]
NATIVE = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK_SETS))
    for name in INSTRUCTION_SETS
]
BACKENDS = [*INSTRUCTION_SETS[-1:], "torch", CUDA]  # For what no kernel has a part in.


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that need a GPU")


class FailuresAtOnce:
    """Prints each failure as it happens, since a stage that runs out of time prints no summary."""

    def __init__(self, config):
        self.config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.config.get_terminal_writer().line(f"\n{report.longreprtext}\n{report.caplog}")

    pytest_collectreport = pytest_runtest_logreport


def pytest_configure(config):
    if not config.getoption("gpu"):
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    else:
        config.pluginmanager.register(FailuresAtOnce(config))


def pytest_ignore_collect(collection_path, config):
    """A GPU's machine may lack what the other files import."""
    files = {
        "adapters",
        "api",
        "architectures",
        "beams",
        "devices",
        "disk_cache",
        "draft_heads",
        "encoder_decoders",
        "entry_kernels",
        "families",
        "grammars",
        "images",
        "kernels",
        "logprobs_mode",
        "longrope",
        "loops",
        "masks",
        "packing",
        "pooling",
        "row_ops",
        "same_bits",
        "sampling",
        "shard_bits",
        "speculation",
        "kv_transfer",
        "warm_up",
        "weight_updates",
    }
    if config.getoption("gpu") and collection_path.stem.removeprefix("test_") not in files:
        return collection_path.suffix == ".py" or None


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if bool(item.get_closest_marker("gpu")) == config.option.gpu]


def pytest_collection_finish():
    from tokenmill.host import freeze_objects

    freeze_objects()


def pytest_report_header():
    return f"instruction sets: {', '.join(INSTRUCTION_SETS)}"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TOKENMILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    os.environ["TOKENMILL_DISK_CACHE"] = "off"  # Or an engine would skip what another computed.
    for name in "TOKENMILL_API_KEY", "TOKENMILL_CLUSTER_SECRET":
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path_factory, monkeypatch):
    """An int4 copy that one test left on disk would start drafting in the next."""
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, monkeypatch):
    """Runs the test once for each instruction set that this machine has."""
    monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return request.param


@pytest.fixture(params=[*NATIVE, "torch", CUDA])
def target(request, monkeypatch):
    """Runs the test on each instruction set of the native backend, and each device of torch's."""
    if request.param in INSTRUCTION_SETS:
        monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return request.param


@pytest.fixture
def engine(target):
    """`LLM`, on the target."""
    from tokenmill import LLM

    arguments = {
        "torch": {"backend": "torch", "device": "cpu"},
        "cuda": {"device": "cuda", "memory": "1GB", "max_num_batched_tokens": 2048},
    }
    return functools.partial(LLM, **arguments.get(target, {"backend": "native"}))


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Where Triton's kernels run: in its interpreter, or on the GPU."""
    pytest.importorskip("triton", reason="Triton has no build for this system")
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """From the name of a case in `families` to its checkpoint."""
    from support import save_tiny
    from support.families import CASES
    from support.mixed_model import save_mixed

    @functools.cache
    def save(case):
        folder = tmp_path_factory.mktemp("family")
        return save_mixed(folder) if case == "mixed" else save_tiny(folder, **CASES[case])

    return save


@pytest.fixture
def llm(engine, tiny):
    return engine(tiny, max_logprobs=1000)


@pytest.fixture(scope="session")
def tiny_llm(tiny):
    from tokenmill import LLM

    return LLM(tiny, max_logprobs=1000)


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    from support.scripted_model import save_model

    return save_model(tmp_path_factory.mktemp("scripted"), ["<think>", "</think>"])


@pytest.fixture(scope="session")
def harmony_folder(tmp_path_factory):
    from support.harmony import save_harmony

    return save_harmony(tmp_path_factory.mktemp("harmony"))


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Measured costs would make the counts of draft tokens depend on the machine."""
    from tokenmill.engine.speculation.costs import StepCosts

    monkeypatch.setattr(StepCosts, "of", lambda self, rows, drafter=None: 0.001 if drafter else 1.0)


@pytest.fixture
def no_collections(monkeypatch):
    """Each update or sleep collects garbage, which takes long in a process as large as this."""
    monkeypatch.setattr("tokenmill.host.release_garbage", lambda: None)


@pytest.fixture(scope="module")
def scripted_app(scripted_folder, tmp_path_factory):
    """A scripted model behind a server."""
    from support.app_fixture import serve_scripted

    with serve_scripted(
        scripted_folder, state_dir=tmp_path_factory.mktemp("state")
    ) as scripted_app:
        yield scripted_app


@pytest.fixture
def online(tmp_path, monkeypatch):
    """Serves a folder as the hub's one model. Outside of that, the hub is switched off."""
    import huggingface_hub
    from support.hubs import hub_with

    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    @contextlib.contextmanager
    def serve(folder):
        with hub_with(folder) as (url, sent), monkeypatch.context() as patch:
            files = url + "/{repo_id}/resolve/{revision}/{filename}"
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            patch.setattr(constants, "ENDPOINT", url)
            patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
            patch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
            patch.setattr(huggingface_hub.HfFileSystem, "cachable", False, raising=False)
            yield sent

    return serve


@pytest.fixture(scope="session")
def smol():
    from support import SMOL

    from tokenmill import LLM

    return LLM(SMOL)


@pytest.fixture
def parsed(monkeypatch):
    """What the arguments of `serve` would start the server with."""
    import typer

    from tokenmill.cli.main import app

    calls = []
    monkeypatch.delenv("TOKENMILL_API_KEY", raising=False)
    monkeypatch.setattr("tokenmill.server.run.serve", lambda *given: calls.append(given))
    command = typer.main.get_command(app)

    def parse(line):
        command.main(["serve", *shlex.split(line)], standalone_mode=False)
        options, models, loras, settings = calls.pop()
        return SimpleNamespace(options=options, models=models, loras=loras, settings=settings)

    return parse
