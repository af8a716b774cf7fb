"""Draft heads give their references' logits, and change how many steps a reply takes, no more."""

import functools
import logging
import math
import shutil
from typing import NamedTuple

import pytest
import torch
from conftest import INSTRUCTION_SETS
from support import edit_json, ids, run, save_tiny
from support.adapters import save_adapter
from support.draft_heads import (
    assistant_reference,
    eagle3_reference,
    mtp_reference,
    save_assistant,
    save_eagle3,
    save_mtp,
)
from support.families import CASES
from support.published import edit_weights
from support.same_bits import bits
from support.speculation import core, each_feature

from tokenmill import LLM, LoRARequest, SamplingParams, SetupError, host
from tokenmill.engine.speculation import heads
from tokenmill.engine.speculation.costs import StepCosts

pytestmark = pytest.mark.usefixtures("cheap_drafts")
NATIVE, TORCH, GPU = (
    INSTRUCTION_SETS[-1] if INSTRUCTION_SETS else "portable",
    "torch",
    pytest.mark.gpu,
)
GEMMA = "gemma4, shared KV"
PROMPT = ids(110)  # It passes every window and index budget.
NOISY = {"temperature": 4, "seed": 0, "max_tokens": 40, "ignore_eos": True}  # Many are accepted.
EXACT = {"speculative_quantization": "none", "max_num_batched_tokens": 48}


def on(targets, *cases, marks=()):
    return [
        pytest.param(target, case, marks=[*marks, *[GPU] * (target == "cuda")])
        for target in targets
        for case in cases
    ]


EVERYWHERE, SLOW = [NATIVE, TORCH, "cuda"], [pytest.mark.slow]


class Drawn(NamedTuple):
    tokens: list[int]
    drafted: list[int]
    logits: torch.Tensor


@pytest.fixture
def drawn(monkeypatch):
    """The logits of each draft token that a head draws."""
    records, draw = [], heads.draw_tokens

    def recording(backend, rows):
        for draft, row in rows.items():
            logits = torch.tensor(backend.logits([row])[0])
            records.append(Drawn(draft.sequence.tokens.copy(), draft.tokens, logits))
        return draw(backend, rows)

    monkeypatch.setattr(heads, "draw_tokens", recording)
    return records


@pytest.fixture(scope="module")
def with_mtp(family, tmp_path_factory):
    return functools.cache(
        lambda case: save_mtp(tmp_path_factory.mktemp("mtp"), family(case), CASES[case])
    )


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture
def pair(case, with_mtp, family, deep, tmp_path):
    """A target, and the name of its head."""
    if case == "eagle3":
        return deep, save_eagle3(tmp_path / "head", speculators=True)
    if case == GEMMA:
        return family(case), save_assistant(tmp_path / "head", case)
    return with_mtp(case), "mtp"


def check_logits(llm, drawn, reference):
    """`reference` goes from a type to a function of the text, its length so far and a draft."""
    metrics = run(llm, PROMPT, **NOISY).metrics
    assert 0 < metrics.accepted_tokens < metrics.drafted_tokens
    firsts = [one for one in drawn if not one.drafted]
    laters = [one for one in drawn if 0 < len(one.drafted) < 3]
    assert len(firsts) > 4 and len(laters) > 4
    laters = laters[:: len(laters) // 5][:5]  # From several drafts, since one's errors go together.
    with torch.no_grad():
        exact, rounded = (
            torch.stack([logits(firsts[-1].tokens, len(x), y) for x, y, _ in firsts + laters])
            for logits in map(reference, (torch.float32, torch.bfloat16))
        )
    got = torch.stack([one.logits for one in firsts + laters])
    assert (got[exact.isnan()] < -1000).all()
    # Medians, since rounding may send a token to other experts or entries.
    errors, theirs = ((x - exact).square().nanmean(1).sqrt() for x in (got, rounded))
    for some in slice(len(firsts)), slice(len(firsts), None):
        assert errors[some].median() <= 2 * theirs[some].median()


def by_row(reference):
    whole = functools.cache(lambda text: reference(list(text), []))
    return lambda text, length, drafted: (
        reference(text[:length], drafted)[-1] if drafted else whole(tuple(text))[length - 2]
    )


@pytest.mark.parametrize(
    ("target", "case"),
    on(EVERYWHERE, "qwen3_5")
    + on([NATIVE, "cuda"], "qwen4_moe, n-grams", "deepseek_v32")
    + on([NATIVE], "deepseek_v4", "glm5_next", "nemotron_h")
    + on([NATIVE], "qwen3_next", "qwen3_5_moe", "qwen3_5, tied, mrope", "qwen4", marks=SLOW)
    + on([NATIVE], "deepseek_v3", "glm4_moe, QK norms", "glm4_moe_lite", marks=SLOW)
    + on([NATIVE], "glm_moe_dsa, a shared indexer", marks=SLOW)
    + on([TORCH], "qwen4_moe, n-grams", "deepseek_v32", "deepseek_v4", marks=SLOW),
    indirect=["target"],
)
def test_an_mtp_layer_matches_its_reference(engine, with_mtp, case, drawn):
    llm = engine(folder := with_mtp(case), speculative="mtp", **EXACT)
    check_logits(llm, drawn, lambda dtype: by_row(mtp_reference(folder, dtype)))


@pytest.mark.parametrize(
    ("target", "case"),
    on(EVERYWHERE, GEMMA) + on([NATIVE], "gemma4_unified, heads of 512"),
    indirect=["target"],
)
def test_an_assistant_matches_transformers(engine, family, case, drawn, tmp_path):
    llm = engine(family(case), speculative=save_assistant(tmp_path, case), **EXACT)
    check_logits(llm, drawn, functools.partial(assistant_reference, family(case), tmp_path))


def test_an_assistant_with_clusters_has_the_same_logits_within_them(family, drawn, tmp_path):
    clusters = {"num_centroids": 7, "centroid_intermediate_top_k": 2}
    save_assistant(tmp_path, GEMMA, use_ordered_embeddings=True, **clusters)
    edit_weights(tmp_path, lambda t: t | {"masked_embedding.token_ordering": torch.randperm(301)})
    run(LLM(family(GEMMA), speculative=tmp_path, **EXACT), PROMPT, **NOISY)
    tokens, _, got = drawn[0]
    theirs = assistant_reference(family(GEMMA), tmp_path, torch.float32)(tokens, len(tokens), [])
    chosen = theirs > theirs.min()
    assert chosen.sum() == 86
    assert (got - theirs)[chosen].abs().max() < 0.1 * got.std()


EAGLES = {
    "authors'": (False, {}, [2, 4, 5]),
    "outputs": (
        False,
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 6]}},
        [1, 4, 7],
    ),
    "speculators": (
        True,
        {"norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [0, 3, 6]},
        [0, 3, 6],
    ),
    "more norms": (
        True,
        {"norm_before_residual": False, "fc_norm": True, "norm_output": True},
        [2, 4, 5],
    ),
    "own embedding": (
        True,
        {"norm_before_residual": True, "norm_before_fc": True, "embed_requires_grad": True},
        [2, 4, 5],
    ),
}


@pytest.mark.parametrize(
    ("target", "case"), on([NATIVE], *EAGLES) + on(EVERYWHERE[1:], "authors'"), indirect=["target"]
)
def test_eagle3_matches_a_reference_from_llamas_parts(engine, deep, case, drawn, tmp_path):
    speculators, settings, layers = EAGLES[case]
    llm = engine(deep, speculative=save_eagle3(tmp_path, speculators, **settings), **EXACT)
    check_logits(llm, drawn, lambda dtype: by_row(eagle3_reference(deep, tmp_path, layers, dtype)))


@pytest.mark.parametrize(
    ("target", "case"),
    on([NATIVE], "qwen4_moe, n-grams", GEMMA)
    + on([NATIVE], "deepseek_v4", "eagle3", marks=SLOW)
    + on(EVERYWHERE[1:], "qwen3_5", GEMMA, "eagle3", marks=SLOW),
    indirect=["target"],
)
def test_same_bits_under_each_feature_and_preemption(engine, pair):
    plain = bits(each_feature(engine(pair[0], speculative="off")))
    for limits in {}, {"kv_cache_tokens": 336, "max_num_batched_tokens": 48}:
        llm = engine(pair[0], speculative=pair[1], **limits)
        results = each_feature(llm) + each_feature(llm)
        assert bits(results) == 2 * plain
        totals = core(llm).stats()
        assert 0 < totals.accepted_tokens < totals.drafted_tokens
        llm.shutdown()
        if cache := getattr(core(llm)._planner._drafters[0], "_cache", None):
            assert all(pool.free == pool.size for pool in (cache.full, *cache.sliding))
    assert any(result.metrics.preemptions for result in results)


@pytest.mark.parametrize("case", ["eagle3"])
def test_same_bits_with_an_adapter_a_retried_loop_and_beams(pair, tmp_path):
    def replies(speculative):
        llm, prompts = LLM(pair[0], speculative=speculative), [{"prompt_token_ids": PROMPT}] * 2
        adapted = llm.generate(prompts, SamplingParams(**NOISY), lora_request=[lora, None])
        looped = run(llm, ids(30), loop_guard="retry", logit_bias={32: 11}, max_tokens=420, seed=0)
        beams = run(llm, PROMPT, use_beam_search=True, n=2, max_tokens=8)
        return [*adapted, looped, beams]

    lora = LoRARequest("one", 1, save_adapter(pair[0], tmp_path / "lora"))
    plain, drafted = replies("off"), replies(pair[1])
    assert plain[2].metrics.steps > len(plain[2].outputs[0].token_ids)
    assert bits(drafted) == bits(plain)
    assert all(result.metrics.accepted_tokens for result in drafted[:3])


@pytest.mark.parametrize("case", ["deepseek_v32", "qwen4"])
def test_a_head_keeps_its_context_through_a_cached_prefix_and_a_fork(pair, drawn):
    llm = LLM(pair[0], speculative="mtp")
    run(llm, PROMPT, **NOISY)
    alone = {(tuple(one.tokens), tuple(one.drafted)): one.logits for one in drawn}
    drawn.clear()
    assert run(llm, PROMPT, **NOISY).num_cached_tokens == 96
    again = [one for one in drawn if (tuple(one.tokens), tuple(one.drafted)) in alone]
    assert len(again) > 4
    assert all(one.logits.equal(alone[tuple(one.tokens), tuple(one.drafted)]) for one in again)

    [drafter] = core(llm)._planner._drafters
    shadows, resume = [], drafter._resume
    drafter._resume = lambda *at: shadows.append((one := resume(*at)).computed) or one
    run(llm, ids(110, seed=2), n=2, **NOISY)
    assert shadows == [0, 96]


def test_a_head_starts_anew_at_the_end_of_its_context(deep, drawn, tmp_path):
    edit_json(save_eagle3(tmp_path, False) / "config.json", max_position_embeddings=24)
    result = run(LLM(deep, speculative=tmp_path), PROMPT, **NOISY)
    assert result.outputs == run(LLM(deep, speculative="off"), PROMPT, **NOISY).outputs
    assert len(drawn[-1].tokens) > len(PROMPT) + 30


@pytest.mark.parametrize("case", ["eagle3"])
def test_a_head_that_does_not_pay_stops_running(pair, monkeypatch):
    monkeypatch.setattr(StepCosts, "of", lambda self, rows, drafter=None: rows)
    llm, passes = LLM(pair[0], speculative=pair[1]), []
    [drafter] = core(llm)._planner._drafters
    forward = drafter._head.forward
    drafter._head.forward = lambda batch: passes.append(batch) or forward(batch)
    run(llm, PROMPT, **NOISY | {"max_tokens": 70})
    assert 0 < len(passes) < 6
    passes.clear()
    assert not run(llm, ids(300, seed=1), **NOISY).metrics.drafted_tokens
    assert not passes


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_a_head_borrows_the_embedding_and_the_output_head(with_mtp, quantization, caplog):
    def start():
        return core(LLM(with_mtp("qwen3_5"), quantization=quantization))

    caplog.set_level(logging.INFO, "tokenmill")
    engine = start()
    head, target = engine._planner._drafters[1]._head, engine._backend
    assert len(head._graph.borrowed) == 2
    for node in head._graph.borrowed:
        [layout] = head._weights.plan[node]
        assert head._weights.panels[layout] is target._weights.panels[layout]
    own = {
        layout for node in head._graph.owned.nodes for layout in head._weights.plan.get(node, [])
    }
    assert head._weights.words.size == sum(layout.words for layout in own)
    assert "packing" in caplog.text
    caplog.clear()
    start()  # Their files on disk do not displace each other.
    assert "packing" not in caplog.text


def test_a_head_in_int4_or_stored_in_fp8_drafts_nearly_as_in_16_bits(with_mtp, drawn, tmp_path):
    def to_fp8(tensors):
        for name in [n for n in tensors if n.startswith("mtp.") and n.endswith("_proj.weight")]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            blocks = [math.ceil(size / 128) for size in tensors[name].shape]
            tensors[f"{name}_scale_inv"] = torch.full(blocks, 1 / 64)

    def first_logits(folder, precision):
        drawn.clear()
        llm = LLM(folder, speculative="mtp", speculative_quantization=precision)
        run(llm, PROMPT, **NOISY | {"max_tokens": 4})
        return drawn[0].logits

    edit_weights(fp8 := shutil.copytree(plain := with_mtp("qwen3_5"), tmp_path / "fp8"), to_fp8)
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(fp8 / "config.json", quantization_config=scheme)
    exact = first_logits(plain, "none")
    assert 0 < (first_logits(plain, "int4") - exact).std() < 0.4 * exact.std()
    assert 0 < (first_logits(fp8, "none") - exact).std() < 0.2 * exact.std()


def drafters(model, **arguments):
    return [type(one).__name__ for one in core(LLM(model, **arguments))._planner._drafters]


def test_auto_takes_an_mtp_layer_that_is_there_and_whole(with_mtp, family, tmp_path, caplog):
    folder = shutil.copytree(with_mtp("qwen3_5"), tmp_path / "model")
    assert drafters(folder) == ["NgramDrafter", "HeadDrafter"]
    with_head, without = (LLM(folder, speculative=name) for name in ("auto", "off"))
    assert core(with_head).transfers.identity == core(without).transfers.identity

    edit_weights(folder, lambda tensors: {n: t for n, t in tensors.items() if n != "mtp.fc.weight"})
    assert drafters(folder) == ["NgramDrafter"]
    assert "its MTP layer cannot draft" in caplog.text
    with pytest.raises(SetupError, match=r"lack the tensor model\.eh_proj"):
        LLM(folder, speculative="mtp")

    caplog.clear()
    assert drafters(family("deepseek_v3")) == ["NgramDrafter"]  # Its config promises one.
    assert "cannot draft" not in caplog.text
    for case in "deepseek_v3", "llama":
        with pytest.raises(SetupError, match="has no MTP layer"):
            LLM(family(case), speculative="mtp")


def test_auto_takes_an_assistant_only_once_it_is_downloaded(family, online, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    folder = shutil.copytree(family(GEMMA), tmp_path / "gemma-4-E4B-it")
    name, head = "google/gemma-4-E4B-it-assistant", save_assistant(tmp_path / "head", GEMMA)
    with online(head) as sent:
        assert drafters(folder) == ["NgramDrafter"]
        assert f"--speculative {name} would download" in caplog.text
        assert not sent
        assert drafters(folder, speculative=name) == ["AssistantDrafter"]
    assert drafters(folder) == ["NgramDrafter", "AssistantDrafter"]
    folder = folder.rename(tmp_path / "tuned")
    assert drafters(folder) == ["NgramDrafter"]
    head.rename(tmp_path / "tuned-assistant")
    assert drafters(folder) == ["NgramDrafter", "AssistantDrafter"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"vocab_size": 400}, "vocabulary of 400, but the model's is 301"),
        ({"target_hidden_size": 80}, "hidden size of 80, but the model's is 72"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}, r"\[2, 4, 9\], but the model has 8"),
        ({"speculators_model_type": "dflash"}, "speculators_model_type='dflash'"),
        ({"fc_norm": True}, "lack the tensor model.fc_norm.0.weight"),
    ],
)
def test_a_head_for_another_model_is_refused(deep, tmp_path, changes, named):
    edit_json(save_eagle3(tmp_path, False) / "config.json", **changes)
    with pytest.raises(SetupError, match=named):
        LLM(deep, speculative=tmp_path)


def test_a_bad_table_of_ids_and_a_foreign_assistant_are_refused(deep, tmp_path):
    edit_weights(
        head := save_eagle3(tmp_path / "eagle", True), lambda t: t | {"d2t": t["d2t"] + 99}
    )
    with pytest.raises(SetupError, match="d2t that maps its 200 ids to the model's 301"):
        LLM(deep, speculative=head)
    with pytest.raises(SetupError, match="window of 37, which the model lacks"):
        LLM(deep, speculative=save_assistant(tmp_path / "assistant", GEMMA))


def test_auto_takes_a_head_where_the_context_is_longer_than_the_cache(
    with_mtp, tmp_path, monkeypatch, caplog
):
    shutil.copytree(with_mtp("qwen3_5"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", max_position_embeddings=2**24)
    monkeypatch.setattr(host, "free_memory", lambda: 1 << 30)
    caplog.set_level("INFO", "tokenmill")
    LLM(tmp_path, speculative="off")
    [shrinks] = (line for line in caplog.messages if "context shrinks" in line)
    caplog.clear()
    LLM(tmp_path)
    assert "its MTP layer drafts" in caplog.text and shrinks in caplog.messages
    LLM(tmp_path, memory="200MB")
    assert "its MTP layer would leave too little memory" in caplog.text
