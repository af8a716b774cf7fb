"""The towers and processors of Gemma 3, Gemma 4 and Mistral 3, against transformers."""

import functools
import shutil

import msgspec
import numpy as np
import pytest
import torch
import transformers
from conftest import BACKENDS
from safetensors.torch import load_file, save_file
from support.clips import clip, tone, video_part
from support.gguf_converter import convert, converter_folder
from support.pictures import asking, encoded, picture
from support.speculation import core
from support.towers import (
    CASES,
    FRAMES,
    save_as_published,
    save_towers,
    their_inputs,
    their_logprobs,
)

from tokenmill import LLM, RequestError, SamplingParams
from tokenmill.backends.ops import Ops
from tokenmill.engine.disk_cache import reader, writer
from tokenmill.multimodal import ProcessorSpec
from tokenmill.multimodal.processor import MediaHeader
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat

each_backend = pytest.mark.parametrize(
    "target",
    [pytest.param(x, marks=pytest.mark.slow) if x == "torch" else x for x in BACKENDS],
    indirect=True,
)
SHORT = SamplingParams(max_tokens=6, seed=1, logprobs=2, ignore_eos=True)
IMAGES = [picture((91, 50)), picture((23, 70), 1)]
VIDEO = clip([picture((50, 34), seed) for seed in range(11)], rate=2)
NOISE = np.random.default_rng(0).normal(0, 0.05, 24_001).astype("f4")
RECORDINGS = [NOISE * np.linspace(0, 2, 24_001, dtype="f4"), tone(0.31, 16_000) + NOISE[:4960]]
HEARING = "gemma4, clipped, with audio"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda case: save_towers(tmp_path_factory.mktemp("towers"), case))


def media_of(case):
    """Its images, its video and its recordings."""
    recordings = RECORDINGS if "audio_config" in CASES[case] else []
    return IMAGES, VIDEO if case.startswith("gemma4") else None, recordings


def about(images=(), video=None, recordings=(), text="What is this?"):
    [message] = asking(text, *images)
    others = [{"type": "audio", "audio": (one, 16_000)} for one in recordings]
    others += [video_part(video)] if video else []
    return [message | {"content": others + message["content"]}]


def embeddings(llm, chat):
    media = llm._service.prepare(Prompt(Chat(chat)), SHORT).request.media
    return [encoded(llm, item.file.kind, piece.inputs) for item in media for piece in item.pieces]


@pytest.mark.parametrize("case", ["gemma3", HEARING, "mistral3"])
def test_a_tower_pauses_and_that_changes_no_bits(saved, started, monkeypatch, case):
    llm, chat = started(case), about(*media_of(case))
    for item in llm._service.prepare(Prompt(Chat(chat)), SHORT).request.media:
        assert list(core(llm)._media._encode(item.file.kind, item.pieces[0].inputs))
    monkeypatch.setattr(Ops, "pause", lambda ops: None)
    whole = embeddings(LLM(saved(case)), chat)
    assert [one.tobytes() for one in embeddings(llm, chat)] == [one.tobytes() for one in whole]


@each_backend
@pytest.mark.parametrize("case", CASES)
def test_it_errs_at_most_twice_what_transformers_does_in_bf16(engine, saved, case):
    """In each row of the prompt, so that a fault in any item shows."""
    llm, media = engine(saved(case)), media_of(case)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = llm.chat(about(*media), params)
    tokens, inputs = their_inputs(saved(case), result.prompt, *media)
    assert result.prompt_token_ids == tokens
    ours = torch.tensor(
        [r[t].logprob for r, t in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)]
    )
    exact, rough = (
        their_logprobs(saved(case), dtype, tokens, inputs)[range(len(ours)), tokens[1:]]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (ours - exact).norm() <= 2 * (rough - exact).norm()


@pytest.mark.parametrize("case", ["gemma3", HEARING, "mistral3"])
@pytest.mark.parametrize("size", [(900, 13), (1, 1), (2, 700), (72, 71), (145, 144)])
def test_an_image_of_any_shape_has_transformers_tokens(saved, started, case, size):
    [result] = started(case).chat(about([image := picture(size)]), SHORT)
    if (case, size) == ("mistral3", (2, 700)):  # transformers scales it to no columns, and fails.
        image = picture((10, 700))
    assert result.prompt_token_ids == their_inputs(saved(case), result.prompt, [image])[0]


@pytest.fixture(scope="module")
def started(saved):
    return functools.cache(lambda case: LLM(saved(case)))


@pytest.mark.parametrize("length", [161, 320, 321, 801, 4960])
def test_a_recording_has_transformers_spectrogram(started, length):
    service, samples = started(HEARING)._service, RECORDINGS[1][:length]
    processor, header = service._processor.build(), MediaHeader("audio", length=length, rate=16_000)
    theirs = transformers.Gemma4AudioFeatureExtractor()([samples], return_tensors="np")
    [ours], [mask] = processor.inputs(header, [samples]), theirs.input_features_mask
    np.testing.assert_allclose(ours, theirs.input_features[0][mask], atol=1e-3)
    assert processor.layout(header, service.tokenizer).pieces[0].tokens == mask[::4].sum()


@pytest.mark.parametrize("length", [161, 24_001, 480_500])
def test_the_conformer_alone_errs_at_most_twice_as_much(saved, started, length):
    llm, samples = started(HEARING), np.resize(RECORDINGS[0], length)
    [ours] = embeddings(llm, about(recordings=[samples]))
    given = transformers.Gemma4AudioFeatureExtractor()([samples], return_tensors="pt")

    def theirs(dtype):
        model = transformers.Gemma4ForConditionalGeneration.from_pretrained(
            saved(HEARING), dtype=dtype
        )
        with torch.no_grad():
            result = model.model.get_audio_features(**given)
        return result.pooler_output[result.attention_mask].float().numpy()

    exact = theirs(torch.float32)
    assert np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(theirs(torch.bfloat16) - exact)


@pytest.mark.parametrize(("length", "cause"), [(160, "too short"), (600_000, "than 30 seconds")])
def test_a_recording_of_a_length_that_it_cannot_hear_is_named(started, length, cause):
    with pytest.raises(RequestError, match=f"audio 1 cannot be read: .*{cause}"):
        started(HEARING).chat(about(recordings=[np.zeros(length, "f4")]), SHORT)


def test_low_detail_takes_the_fewest_tokens(started):
    [result] = started(HEARING).chat(asking("What?", picture((70, 100)), detail="low"), SHORT)
    token = started(HEARING)._service.tokenizer.added_ids["<|image|>"]
    assert result.prompt_token_ids.count(token) == 70


def test_a_model_with_no_audio_tower_refuses_a_recording(started):
    with pytest.raises(RequestError, match="audio, which this model cannot read"):
        started("gemma4, both ways").chat(about(recordings=RECORDINGS), SHORT)


@each_backend
@pytest.mark.parametrize(
    "case", ["gemma3", HEARING, "gemma4, both ways, shared KV", "gemma4_unified", "mistral3"]
)
def test_same_bits_in_small_steps_in_a_crowd_with_drafts_and_cached(engine, saved, case):
    chats = [about(text="Hi"), about(*media_of(case)), about(IMAGES[::-1]), about(IMAGES[:1])]
    plain = engine(saved(case), enable_prefix_caching=False, speculative="off", threads=1)
    alone = [plain.chat(one, SHORT)[0].outputs for one in chats]
    llm = engine(
        saved(case), max_num_batched_tokens=23, kv_cache_tokens=800, speculative="self", threads=3
    )
    results = llm.chat(chats * 2, SHORT)
    assert [one.outputs for one in results] == alone * 2
    assert any(one.num_cached_tokens for one in results)


@pytest.mark.parametrize("case", ["gemma3", "gemma4, both ways"])
@pytest.mark.parametrize("from_disk", [False, True])
def test_a_prompt_goes_on_from_a_cached_block_within_an_image(
    saved, case, from_disk, monkeypatch, fresh_cache
):
    if from_disk:
        monkeypatch.delenv("TOKENMILL_DISK_CACHE")
        monkeypatch.setattr(writer, "CLOSE_SECONDS", 60)
        for name in "LOOKUP_SECONDS", "GRACE_SECONDS", "STALL_SECONDS":
            monkeypatch.setattr(reader, name, 60)
    llm = LLM(saved(case))
    marker = llm._service.tokenizer.spelling(llm._service._processor.build().modalities["image"][0])
    prompt = {"prompt": "x" * 300 + marker, "multi_modal_data": {"image": IMAGES[0]}}
    [first] = llm.generate(prompt, SHORT)
    if from_disk:
        llm.shutdown()
        llm = LLM(saved(case))
    [again] = llm.generate(prompt, SHORT)
    tokens, cached = again.prompt_token_ids, again.num_cached_tokens
    assert tokens[cached - 1] == tokens[cached] == tokens[330] != tokens[300]
    assert again.outputs == first.outputs


@pytest.mark.parametrize("case", ["gemma4, both ways", "mistral3"])
def test_an_image_is_scaled_down_to_the_operators_bound(saved, case):
    llm = LLM(saved(case), max_image_tokens=30)
    assert len(embeddings(llm, about(IMAGES[:1]))[0]) == 28


def test_patches_that_mlx_has_turned_leave_it_its_text(saved, tmp_path, caplog):
    file = shutil.copytree(saved("mistral3"), tmp_path / "mlx") / "model.safetensors"
    tensors = load_file(file).items()
    save_file({k: v.movedim(1, 3).contiguous() if v.ndim == 4 else v for k, v in tensors}, file)
    assert not LLM(file.parent)._service._processor
    assert "reads only text" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("type", "allowed"), [("bf16", 0.04), ("q8_0", 0.1)])
def test_the_real_converters_projectors(tmp_path, type, allowed):
    def results(model, case):
        """Each piece's embeddings, and the prompt's log-probabilities."""
        llm, chat = LLM(model, max_video_tokens=70 * FRAMES), about(*media_of(case))
        [result] = llm.chat(chat, SamplingParams(max_tokens=0, prompt_logprobs=0))
        rows = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
        return [*embeddings(llm, chat), np.array([row[token].logprob for row, token in rows])]

    converter_folder()
    cases = [case for case in CASES if "shared KV" not in case]  # No file can state its sizes.
    folders = [save_as_published(tmp_path / str(i), case) for i, case in enumerate(cases)]
    convert(folders, type, mmproj=True)
    for case, folder in zip(cases, folders, strict=True):
        pairs = zip(results(folder / "model.gguf", case), results(folder, case), strict=True)
        assert max(abs(ours - theirs).mean() for ours, theirs in pairs) < allowed, case


@pytest.mark.parametrize("case", ["gemma3", HEARING, "gemma4_unified", "mistral3"])
def test_a_router_rebuilds_the_processor_from_json(started, case):
    spec = started(case)._service._processor
    rebuilt = msgspec.json.decode(msgspec.json.encode(spec), type=ProcessorSpec).build()
    header, tokenizer = MediaHeader("image", (90, 60)), started(case)._service.tokenizer
    assert rebuilt.modalities == spec.build().modalities
    assert rebuilt.layout(header, tokenizer) == spec.build().layout(header, tokenizer)


def test_text_keeps_its_budget(started):
    assert core(started("gemma4, both ways"))._scheduler._budget == 256
