"""The engine outlives any exception, and a request's own fails it alone."""

import subprocess
import sys
import threading

import pytest

from tokenmill import LLM, SamplingParams
from tokenmill.engine import request_state
from tokenmill.errors import RequestError
from tokenmill.sampling.sampling_state import SamplingState

SOUND = SamplingParams(max_tokens=8, seed=1, logprobs=1, ignore_eos=True)
DOOMED = SamplingParams(max_tokens=8, seed=13, n=3, ignore_eos=True)


class Panic(BaseException):
    """As a library in Rust raises."""


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def outputs(llm, *params):
    return [r.outputs for r in llm.generate(["Hi"] * len(params), params, use_tqdm=False)]


@pytest.mark.parametrize("error", [MemoryError, Panic])
@pytest.mark.parametrize("method", ["_reset", "draw", "advance"])
def test_an_exception_in_a_requests_rules_fails_it_alone(llm, monkeypatch, method, error):
    [alone], original = outputs(llm, SOUND), getattr(SamplingState, method)

    def failing(self, *arguments, **more):
        result = original(self, *arguments, **more)
        if self._stream == (DOOMED.seed, 1):
            raise error
        return result

    monkeypatch.setattr(SamplingState, method, failing)
    doomed, sound = outputs(llm, DOOMED, SOUND)
    assert [choice.finish_reason for choice in doomed] == ["error"] * 3
    assert sound == alone
    assert llm._service.engine.stats().used_blocks == 0


def test_the_engine_outlives_a_failure_in_its_own_handler(llm, monkeypatch):
    [alone], send, errors = outputs(llm, SOUND), request_state.RequestState._send, [MemoryError] * 3

    def failing(*arguments):
        if errors:
            raise errors.pop()
        send(*arguments)

    monkeypatch.setattr(request_state.RequestState, "_send", failing)
    assert [choice.finish_reason for choice in outputs(llm, DOOMED)[0]] == ["error"] * 3
    assert outputs(llm, SOUND) == [alone]


def test_an_engine_that_cannot_recover_ends_the_process(tiny):
    program = (
        "import sys, tokenmill; from tokenmill.engine import request_state;"
        "request_state.RequestState._send = lambda *_: 1 / 0;"
        "tokenmill.LLM(sys.argv[1]).generate('Hi')"
    )
    command = [sys.executable, "-c", program, tiny]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 70 and "cannot recover" in done.stderr


def test_an_engine_ends_even_if_its_core_fails_to_close(tiny, monkeypatch):
    llm, errors = LLM(tiny), []
    monkeypatch.setattr(threading, "excepthook", errors.append)
    monkeypatch.setattr(llm._service.engine._core, "close", lambda: 1 / 0)
    closer = threading.Thread(target=llm._service.engine.close, daemon=True)
    closer.start()
    closer.join(20)
    assert not closer.is_alive() and errors[0].exc_type is ZeroDivisionError


def test_a_request_that_the_core_fails_to_take_does_not_hang(llm, monkeypatch):
    [alone], errors = outputs(llm, SOUND), []

    def failing(*_):
        raise MemoryError

    def ask():
        try:
            outputs(llm, SOUND, SOUND)
        except RequestError as error:
            errors.append(error)

    with monkeypatch.context() as patch:
        patch.setattr(request_state.RequestState, "__init__", failing)
        (caller := threading.Thread(target=ask, daemon=True)).start()
        caller.join(20)
    assert "MemoryError" in str(errors[0])
    assert outputs(llm, SOUND) == [alone]
