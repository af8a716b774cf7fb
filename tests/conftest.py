import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from support import SMOL, save_tiny

from tokenmill import LLM
from tokenmill.backends.native._kernels import instruction_sets


def pytest_report_header():
    return f"instruction sets: {', '.join(instruction_sets())}"


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    """Runs the test once for each instruction set that this machine has."""
    monkeypatch.setenv("TOKENMILL_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_llm(tiny):
    return LLM(tiny, max_logprobs=1000)


@pytest.fixture(scope="session")
def smol():
    return LLM(SMOL)
