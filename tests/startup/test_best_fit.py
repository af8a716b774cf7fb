"""`--quantization auto`, and the file that a GGUF repository with no tag starts in."""

import logging
import shutil

import pytest
from support import run, save_tiny
from support.gguf_files import WIDE, save_gguf
from support.poolers import save_encoder

from tokenmill import LLM, SetupError, host
from tokenmill.options import Options
from tokenmill.server.model_registry import list_models
from tokenmill.startup.loader import find_model, outline_model, plan_model
from tokenmill.weights.hub import HubError, Repository

MODEL = "some/model"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("wide"), **WIDE | {"intermediate_size": 2048})


@pytest.fixture(scope="module")
def files(wide, tmp_path_factory):
    """Q8_0 has three parts."""
    folder = tmp_path_factory.mktemp("files")
    for kind in "F32", "F16", "Q8_0", "Q4_0":
        save_gguf(wide, folder / f"m-{kind}.gguf", kind, tensors_a_part=8 * (kind == "Q8_0"))
    return folder


@pytest.fixture
def repository(files, tmp_path):
    return shutil.copytree(files, tmp_path / "repository")


def needs(model, quantization="none"):
    """The bytes of the weights and of a cache for the whole context."""
    options = Options(str(model), quantization=quantization)
    plan = plan_model(options, find_model(options))
    return plan.bytes + plan.place.cache.bytes(plan.context // 16)


def precision(model, **options):
    options = Options(str(model), quantization="auto", **options)
    return plan_model(options, find_model(options)).options.quantization


def test_auto_takes_the_widest_precision_that_leaves_room_for_a_cache(wide):
    assert precision(wide) == "none"
    for name, narrower in ("none", "int8"), ("int8", "int4"), ("int4", "int4"):
        memory = needs(wide, name)
        assert precision(wide, memory=memory) == name
        assert precision(wide, memory=memory - 1) == narrower
        assert precision(wide, memory=memory - 1, max_model_len=512) == name


def test_auto_is_the_precision_that_it_names(wide, caplog):
    auto = LLM(wide, quantization="auto", memory=needs(wide, "int8"))
    assert "--quantization auto takes int8" in caplog.text
    ours, named = (run(llm, "Hi", seed=0) for llm in (auto, LLM(wide, quantization="int8")))
    assert (ours.outputs, ours.system_fingerprint) == (named.outputs, named.system_fingerprint)


def test_a_refusal_suggests_auto_only_where_it_would_help(wide):
    with pytest.raises(SetupError, match=r"With --quantization auto it would start in int8$"):
        LLM(wide, memory=needs(wide, "int8"))
    for quantization in "none", "auto":
        with pytest.raises(SetupError, match=r"too little memory(?!.*auto)"):
            LLM(wide, quantization=quantization, memory="100kB")


def test_auto_rounds_a_file_again_only_if_that_saves_much(files):
    narrow, wider = files / "m-Q4_0.gguf", files / "m-Q8_0-00001-of-00003.gguf"
    assert precision(narrow, memory=needs(narrow) - 1) == "none"
    assert precision(wider, memory=needs(wider) - 1) == "int4"


def test_auto_for_an_embedder(tmp_path):
    folder = save_encoder(tmp_path, hidden_size=192, intermediate_size=768)
    options = Options(str(folder))
    memory = plan_model(options, find_model(options)).bytes
    assert [precision(folder, memory=memory - less) for less in (0, 1)] == ["none", "int8"]
    with pytest.raises(SetupError, match="auto it would start in int8"):
        LLM(folder, memory=memory - 1)


def test_each_of_several_models_has_its_own_precision(wide, tiny, caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    options = Options("", quantization="auto", memory=needs(wide, "int8"))
    list_models(options, {"wide": str(wide), "tiny": str(tiny)}, {})
    said = [line for line in caplog.messages if "auto takes" in line]
    assert [line.split()[-1] for line in said] == ["int8", "none"]


@pytest.fixture
def chosen(caplog):
    """Gives the tag that start-up names."""
    caplog.set_level(logging.INFO, "tokenmill")

    def choose(**options):
        caplog.clear()
        find_model(Options(MODEL, **options))
        return caplog.messages[-1].removeprefix(f"using {MODEL}:").split()[0]

    return choose


def test_no_tag_takes_the_best_file_that_fits(files, online, chosen):
    memory = needs(files / "m-Q8_0-00001-of-00003.gguf")
    with online(files) as sent:
        assert chosen(memory=memory) == chosen(memory=memory, quantization="auto") == "Q8_0"
        assert not sent["m-F16.gguf"] + sent["m-Q4_0.gguf"]
        assert chosen() == chosen(memory=memory, quantization="int4") == "F16"
        assert chosen(memory=memory - 1) == chosen(memory=1) == "Q4_0"
    assert not Repository(MODEL).cached([])


def test_a_downloaded_file_stays_unless_the_budget_forbids_it(files, online, chosen, monkeypatch):
    def busy(repository, names):
        if names:
            raise HubError("too many requests")
        return {}

    first = files / "m-Q8_0-00001-of-00003.gguf"
    memory, expected = needs(first), run(LLM(first), "Hi", seed=0).outputs
    with online(files) as sent:
        assert run(LLM(MODEL, memory=memory), "Hi", seed=0).outputs == expected
        sent.clear()
        assert chosen() == chosen(memory=1) == "Q8_0"
        with monkeypatch.context() as patch:
            patch.setattr(host, "free_memory", lambda: (128 << 20) + memory - 1)
            assert chosen() == "Q8_0"
        assert list(sent) == [""]
        with monkeypatch.context() as patch:
            patch.setattr(Repository, "sizes", busy)
            assert chosen() == "Q8_0"
        assert chosen(memory=memory - 1) == "Q4_0"
    assert run(LLM(MODEL), "Hi", seed=0).outputs == expected

    next(Repository(MODEL).cached([]).glob("*-00002-of-*")).resolve().unlink()
    with pytest.raises(SetupError, match="not cached"):
        LLM(MODEL)
    with online(files):
        assert chosen() == "F16"


def test_a_repository_with_other_weights_loads_those(wide, repository, online):
    shutil.copytree(wide, repository, dirs_exist_ok=True)
    with online(repository):
        LLM(f"{MODEL}:Q4_0")
        options = Options(MODEL)
        assert not outline_model(options, find_model(options)).codings


@pytest.mark.parametrize("fault", ["cut off", "missing"])
def test_a_bad_last_part_shows_before_a_download(repository, online, chosen, caplog, fault):
    memory = needs(repository / "m-Q8_0-00001-of-00003.gguf")
    last = repository / "m-Q8_0-00003-of-00003.gguf"
    last.write_bytes(last.read_bytes()[:-100]) if fault == "cut off" else last.unlink()
    with online(repository):
        with pytest.raises(SetupError, match=f"{last.name} is cut off|lacks the part {last.name}"):
            LLM(f"{MODEL}:Q8_0")
        assert chosen(memory=memory) == "Q4_0"
    assert ("passing over Q8_0" in caplog.text) == (fault == "cut off")
    assert not Repository(MODEL).cached([])


def test_a_fault_of_the_network_passes_over_no_file(files, online, monkeypatch):
    def flaky(repository, name):
        if "F16" in name:
            raise HubError("it timed out")
        return working(repository, name)

    working = Repository.open
    monkeypatch.setattr(Repository, "open", flaky)
    with online(files), pytest.raises(SetupError, match="it timed out"):
        LLM(MODEL)


def test_an_unsupported_model_is_refused_after_a_few_headers(tiny, online, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    for bits in range(2, 7):
        save_gguf(tiny, folder / f"m-Q{bits}_K.gguf", values={"general.architecture": "mamba"})
    with online(folder) as sent, pytest.raises(SetupError, match="architecture 'mamba'"):
        LLM(MODEL)
    assert len(sent.keys() - {""}) == 3
