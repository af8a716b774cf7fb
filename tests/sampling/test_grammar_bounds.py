"""One request's work in grammars and in a step is bounded, and holds up no other request."""

import functools
import itertools
import queue
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ids, run, wait_for

from tokenmill import LLM, RequestError, SamplingParams
from tokenmill.frontend.service import Caller
from tokenmill.sampling.deep_stack import on_deep_stack
from tokenmill.text import limits
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Toolbox

llguidance = pytest.importorskip("llguidance")

TEXT = "abc" * 100
WORDS = {"regex": "([a-z]{2}, and some fixed words; ){3}"}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def submit(llm, tenant, prompt=None, **params):
    """A queue of the request's events."""
    service, events = llm._service, queue.SimpleQueue()
    params = SamplingParams(seed=1, logprobs=1, **params)
    reply = service.prepare(Prompt(prompt or ids(9)), params, caller=Caller(tenant))
    service.engine.submit([reply.request], events.put)
    return events


def results(events, choices=1):
    found = [[] for _ in range(choices)]
    while choices:
        event = events.get(timeout=10)
        found[event.choice].append((event.sampled, event.finish))
        choices -= bool(event.finish)
    return found


@pytest.mark.parametrize(
    "wanted",
    [
        {"grammar": f'start: /[ab]/ x{{200}}\nx: "{TEXT}"'},
        {"grammar": 'start: /[ab]/ x\nx: "abcabc" x'},
        {"regex": "[ab](c{300}){200}"},
    ],
)
def test_a_grammar_that_forces_too_much_ends_at_the_same_token(tiny, llm, wanted):
    jumped, plain = (
        run(one, "Hi", structured_outputs=wanted, seed=1, logprobs=0).outputs
        for one in (llm, LLM(tiny, jump_forward=False))
    )
    assert "forces more than 32,768 bytes in a row" in jumped[0].finish_detail
    assert jumped == plain


def test_a_grammar_that_starts_by_forcing_too_much_is_refused(llm):
    with pytest.raises(RequestError, match="forces more than 32,768 bytes in a row"):
        run(llm, "Hi", structured_outputs={"grammar": f'start: x{{200}}\nx: "{TEXT}"'})


def test_a_grammar_that_names_tokens_forces_nothing_ahead(llm):
    wanted = {"grammar": f'start: <[70]> x\nx: "{TEXT}" x'}
    output = run(llm, "Hi", structured_outputs=wanted, max_tokens=9).outputs[0]
    assert output.token_ids[0] == 70 and output.text[1:7] == "abcabc"


def test_one_step_takes_only_some_of_a_long_forced_text(tiny):
    llm = LLM(tiny, speculative="off")
    core, gaps = llm._service.engine._core, []
    forward = core._backend.forward

    def watched(batch):
        gaps.extend(sequence.uncomputed for sequence in core._scheduler.running)
        forward(batch)

    core._backend.forward = watched
    result = run(llm, "Hi", structured_outputs={"regex": "[ab](x7){450}"}, max_tokens=None)
    assert result.outputs[0].text[1:] == "x7" * 450
    assert 200 < max(gaps) <= 257


@pytest.fixture
def release(monkeypatch):
    """While it is clear, the masks of any grammar with STUCK in its source never finish."""
    release, real = threading.Event(), llguidance.LLMatcher
    release.reached = threading.Event()

    class Matcher:
        grammar_from_regex = real.grammar_from_regex

        def __init__(self, *arguments, inner=None, stuck=False, **more):
            self.inner, self.stuck = inner or real(*arguments, **more), stuck
            self.marked = not inner and "STUCK" in arguments[1]

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def deep_copy(self):
            return Matcher(inner=self.inner.deep_copy(), stuck=self.marked)

        def compute_bitmask(self):
            if self.stuck:
                release.reached.set()
                release.wait(20)
            return self.inner.compute_bitmask()

    monkeypatch.setattr(llguidance, "LLMatcher", Matcher)
    yield release
    release.set()


@pytest.mark.parametrize("ahead", [False, True])
def test_a_mask_that_is_late_holds_up_no_other_key_and_changes_no_bit(tiny, release, ahead):
    llm = LLM(tiny, **{"backend": "torch", "device": "cpu"} if ahead else {})
    if ahead:
        llm._service.engine._core._backend.runs_ahead = True
    stuck = {"structured_outputs": {"regex": WORDS["regex"] + "STUCK"}, "n": 2, "max_tokens": 24}
    release.set()
    expected = results(submit(llm, "a", **stuck), 2)
    other = results(submit(llm, "b", structured_outputs=WORDS))

    release.clear(), release.reached.clear()
    late = submit(llm, "a", **stuck)
    wait_for(release.reached.is_set)
    assert results(submit(llm, "b", structured_outputs=WORDS)) == other
    assert results(submit(llm, "a", max_tokens=3))
    release.set()
    assert results(late, 2) == expected


def test_choices_share_the_lists_that_they_only_read(llm):
    def peak(**params):
        tracemalloc.start()
        results(submit(llm, "a", ids(9), n=128, max_tokens=1, **params), 128)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    lists = {"logit_bias": dict.fromkeys(range(250), 1.0), "stop_token_ids": list(range(250))}
    assert peak(**lists) < peak() + 128 * 2000


def test_a_step_reads_a_bounded_number_of_a_keys_listed_tokens(tiny):
    llm = LLM(tiny, speculative="off")
    backend, listed = llm._service.engine._core._backend, []
    heavy = {"allowed_token_ids": list(range(10, 210)) * 500, "n": 8, "max_tokens": 4}
    expected, sample = results(submit(llm, "a", **heavy), 8), backend.sample

    def watched(requests):
        listed.append(sum(len(request.token.allowed or ()) for request in requests))
        return sample(requests)

    backend.sample = watched
    submit(llm, "b", max_tokens=None, ignore_eos=True, n=4)
    assert results(submit(llm, "a", **heavy), 8) == expected
    llm._service.engine.abort()
    # The first tokens of all choices come from one row.
    assert max(itertools.islice(filter(None, listed), 1, None)) <= 300_000


def test_too_many_stop_tokens_are_refused():
    with pytest.raises(RequestError, match="stop_token_ids may have at most 4,096"):
        SamplingParams(stop_token_ids=range(4097))


@pytest.mark.parametrize(
    ("option", "count", "limit"),
    [
        (lambda i: {"properties": {f"k{i}": {"type": "null"}}}, 5000, "12,288 rules"),
        (lambda i: {"type": "string", "pattern": f"^a{i}$"}, 2100, "2,048 different patterns"),
    ],
)
def test_a_schema_whose_grammar_is_too_large_is_refused_only_if_strict(llm, option, count, limit):
    keys = [{"anyOf": list(map(option, range(at, at + 100)))} for at in range(0, count, 100)]
    schema = {"type": "object", "properties": {f"p{i}": key for i, key in enumerate(keys)}}
    with pytest.raises(RequestError, match=limit):
        run(llm, "Hi", structured_outputs={"json": schema, "strict": True})
    assert run(llm, "Hi", structured_outputs={"json": schema}).outputs[0].text.startswith("{")


def test_tools_are_served_however_large_their_grammar(llm):
    def tool(number):
        properties = {f"k{number}_{key}": {"type": "string"} for key in range(30)}
        return {"function": {"name": f"f{number}", "parameters": {"properties": properties}}}

    chat = Chat([], toolbox=Toolbox.read(list(map(tool, range(500))), "auto", True))
    reply = llm._service.prepare(Prompt(ids(3), rendered_from=chat), SamplingParams())
    assert reply.request.constraint_spec.calls


def test_large_grammars_push_others_out_of_the_cache(llm):
    def compiled(letter):
        params = SamplingParams(structured_outputs={"grammar": f'start: "{letter}"' + " " * 65_000})
        return llm._service.prepare(Prompt(ids(3)), params).request.constraint_spec.answers[0]

    first = compiled("a")
    assert compiled("a") is first
    assert all(map(compiled, "bcdefghijklmnopqr"))
    assert compiled("a") is not first


def test_a_grammar_whose_lexer_has_failed_serves_no_other_request(llm, monkeypatch):
    limits = functools.partial(llguidance.LLParserLimits, max_lexer_states=300)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits)
    wanted = {"structured_outputs": {"regex": "[a-z]*[a-m][a-z]{200}X"}, "seed": 1}
    short = run(llm, "Hi", max_tokens=5, **wanted).outputs
    assert "too many states" in run(llm, "Hi", max_tokens=200, **wanted).outputs[0].finish_detail
    assert run(llm, "Hi", max_tokens=5, **wanted).outputs == short


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the limit leaves out stacks")
def test_grammars_compile_under_a_limit_on_data(tiny):
    program = f"""
import resource
from tokenmill import LLM, SamplingParams
llm = LLM({str(tiny)!r}, threads=1, kv_cache_tokens=256)
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
chain = "".join(f"r{{i}}:((r{{i + 1}}))\\n" for i in range(4000))
for grammar in 'start: "ok"', f'start: r0\\n{{chain}}r4000: "ok"':
    params = SamplingParams(structured_outputs={{"grammar": grammar}})
    print(llm.generate("Hi", params, use_tqdm=False)[0].outputs[0].text)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["ok", "ok"], done.stderr


def test_one_keys_large_compile_holds_up_no_other_keys():
    def compiled(tenant, work):
        limits.tenant.set(tenant)
        return on_deep_stack(work, "," * 10_000)

    def while_a_compiles():
        return pool.submit(compiled, "b", lambda: "done").result(timeout=30)

    with ThreadPoolExecutor(2) as pool:
        assert pool.submit(compiled, "a", while_a_compiles).result() == "done"
