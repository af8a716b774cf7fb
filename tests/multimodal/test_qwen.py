"""The images and video of Qwen3-VL, Qwen3.5 and Qwen4, against transformers."""

import functools
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import edit_json, qwen_vl
from support.app_fixture import metric
from support.clips import clip, video_part
from support.draft_heads import save_mtp
from support.fleets import fleet, run_all
from support.logprobs import error_but_ties
from support.pictures import asking, picture
from support.qwen_vl import CASES, END, IMAGE, IMAGE_ID, START, VIDEO, VIDEO_ID, VOCABULARY
from support.speculation import core
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tokenmill import LLM, BeamSearchParams, RequestError, SamplingParams
from tokenmill.multimodal.processor import MediaHeader

IMAGES = picture((131, 97)), picture((9, 30), 1), picture((61, 83), 2)
CLIP = clip([picture((70, 46), seed) for seed in range(11)])
CHAT = [
    *asking("One and two.", *IMAGES[:2]),
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": [video_part(CLIP), *asking("And these?", IMAGES[2])[0]["content"]]},
]
NO_PADS = {IMAGE_ID: -100, VIDEO_ID: -100}
PARAMS = SamplingParams(max_tokens=24, n=2, seed=1, logprobs=2, ignore_eos=True)
QUICK = "qwen3_vl", "qwen3_5", "qwen4_moe"
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in QUICK)) for kind in CASES]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return functools.cache(lambda kind: qwen_vl.save_qwen(tmp_path_factory.mktemp(kind), kind))


@functools.cache
def their_logprobs(folder, text, answer):
    """The prompt's tokens, and all log-probabilities in float32 and in bf16."""
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    inputs = dict(images(list(IMAGES), return_tensors="pt"))
    video, inputs["pixel_values_videos"], inputs["video_grid_thw"] = qwen_vl.their_video(
        folder, CLIP
    )
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    text = text.replace(IMAGE, "{}").format(*(IMAGE * count for count in counts))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    prompt = tokenizer.encode(text.replace(START + VIDEO + END, video), add_special_tokens=False)
    ids = torch.tensor([[*prompt, *answer[:-1]]])
    inputs["mm_token_type_ids"] = (ids == IMAGE_ID) + 2 * (ids == VIDEO_ID)

    def logprobs(dtype):
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
        with torch.no_grad():
            return model(ids, **inputs).logits[0].float().log_softmax(-1)[:, :VOCABULARY]

    return prompt, logprobs(torch.float32), logprobs(torch.bfloat16)


def excess(folder, llm):
    """Our error on the prompt and a reply, as a share of twice that of transformers in bf16."""
    scores = {"logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY}
    params = SamplingParams(max_tokens=20, seed=0, ignore_eos=True, logit_bias=NO_PADS, **scores)
    [result] = llm.chat(CHAT, params)
    [answer] = result.outputs
    prompt, exact, rounded = their_logprobs(folder, result.prompt, tuple(answer.token_ids))
    assert result.prompt_token_ids == prompt
    rows = [*result.prompt_logprobs[1:], *answer.logprobs]
    ours = torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])
    parts = slice(None), slice(-20, None)
    return max(
        error_but_ties(ours[some], exact[some]) / error_but_ties(rounded[some], exact[some]) / 2
        for some in parts
    )


@pytest.mark.parametrize("kind", KINDS)
def test_images_and_a_video_err_at_most_twice_what_transformers_does_in_bf16(qwen, kind):
    assert excess(qwen(kind), LLM(qwen(kind), max_logprobs=VOCABULARY)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", QUICK)
def test_every_backend_reads_them(qwen, engine, kind):
    assert excess(qwen(kind), engine(qwen(kind), max_logprobs=VOCABULARY)) <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_same_bits_in_a_crowd_in_chunks_and_from_the_caches(qwen, kind, tmp_path):
    chats = [CHAT, asking("No image."), CHAT[:1], asking("Another.", picture((40, 40)))]
    plain = LLM(qwen(kind), threads=1, max_num_batched_tokens=1024, enable_prefix_caching=False)
    want = [plain.chat(chat, PARAMS)[0].outputs for chat in chats]
    on_disk = {"disk_cache": "100MB", "disk_cache_dir": str(tmp_path)}
    for options in {"max_num_batched_tokens": 13}, on_disk:
        llm = LLM(qwen(kind), **options)
        assert [one.outputs for one in llm.chat(chats, PARAMS)] == want
        [again] = llm.chat(CHAT, PARAMS)
        assert again.outputs == want[0]
        assert again.num_cached_tokens >= 256
        llm.shutdown()
    [restarted] = LLM(qwen(kind), **on_disk).chat(CHAT, PARAMS)
    assert restarted.outputs == want[0]
    assert restarted.num_cached_tokens >= 256


def test_same_bits_after_preemptions(qwen):
    params = SamplingParams(max_tokens=90, n=4, seed=1, logprobs=2, ignore_eos=True)
    small = LLM(qwen("qwen3_vl"), kv_cache_tokens=560)
    [want] = LLM(qwen("qwen3_vl")).chat(CHAT, params)
    assert small.chat(CHAT, params)[0].outputs == want.outputs
    assert small._service.engine.stats().preemptions


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen4_moe"])
def test_a_beam_has_the_scores_of_its_tokens_as_a_prompt(qwen, kind):
    llm, media = LLM(qwen(kind)), {"multi_modal_data": {"image": IMAGES[0]}}
    tokens = llm._service.tokenizer.encode(f"See {START}{IMAGE}{END} now")
    search = BeamSearchParams(beam_width=3, max_tokens=6, ignore_eos=True)
    [result] = llm.beam_search([{"prompt_token_ids": tokens} | media], search)
    for beam in result.sequences:
        prompt = {"prompt_token_ids": tokens + beam.tokens[-6:]} | media
        [scored] = llm.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=0))
        rows = zip(scored.prompt_logprobs[-6:], beam.tokens[-6:], strict=True)
        assert beam.cum_logprob == sum(row[token].logprob for row, token in rows)


@pytest.mark.parametrize(
    ("kind", "drafter"),
    [("qwen3_vl", "self"), ("qwen3_vl", "model"), ("qwen3_5", "mtp"), ("qwen4_moe", "mtp")],
)
def test_same_bits_with_drafts(qwen, kind, drafter, tmp_path, cheap_drafts, monkeypatch):
    folder = qwen(kind)
    if drafter == "mtp":
        folder = save_mtp(tmp_path, folder, qwen_vl.case(kind))
    llm = LLM(folder, speculative=str(folder) if drafter == "model" else drafter)
    target, spans = core(llm)._backend, []
    forward = type(target).forward

    def noting(backend, batch):
        spans.extend(batch.spans if backend is not target else ())
        forward(backend, batch)

    monkeypatch.setattr(type(target), "forward", noting)
    [got] = llm.chat(CHAT, PARAMS)
    monkeypatch.undo()
    assert got.outputs == LLM(folder, speculative="off").chat(CHAT, PARAMS)[0].outputs
    assert llm._service.engine.stats().drafted_tokens
    if drafter != "model":  # That reads the placeholders as text.
        late = [span for span in spans if span.position >= len(got.prompt_token_ids)]
        [shift] = {span.coordinates[0][0] - span.position for span in late}
        assert shift < -200


def test_text_has_the_bits_of_a_model_without_vision(qwen, tmp_path):
    for kind in QUICK:
        folder = shutil.copytree(qwen(kind), tmp_path / kind)
        text = transformers.AutoConfig.from_pretrained(folder).text_config
        (folder / "config.json").write_text(text.to_json_string())
        chat = asking("Some text. " * 20)
        whole, half = (LLM(one).chat(chat, PARAMS)[0] for one in (qwen(kind), folder))
        assert whole.outputs == half.outputs


@pytest.mark.slow
def test_a_reply_about_a_video_outlives_its_worker(qwen):
    body = {"messages": CHAT, "max_tokens": 500, "seed": 1, "ignore_eos": True, "logprobs": True}
    asked = [
        ("/v1/chat/completions", body | {"cache_salt": salt, "stream": True}) for salt in "abcd"
    ]
    with fleet(qwen("qwen3_5"), ["--threads=1"], ["--threads=1"]) as (url, _, workers):
        disturbed = run_all(url, asked, workers[0][1].kill)
        assert disturbed == run_all(url, asked)
        assert metric(url, "tokenmill:failovers_total")


def layout(llm, *header, **more):
    service = llm._service
    return service._processor.build().layout(MediaHeader(*header, **more), service.tokenizer)


def test_sizes_and_frames_are_those_of_transformers(qwen, monkeypatch):
    llm, dice = LLM(qwen("qwen3_vl")), random.Random(0)
    videos = qwen_vl.video_processor(qwen("qwen3_vl"))
    monkeypatch.setattr(type(videos).__base__, "resize", lambda self, image, size, resample: size)
    for _ in range(300):
        width, height = (int(2 ** dice.uniform(2.5, 7)) for _ in "wh")
        [piece] = layout(llm, "image", (width * 3, height * 3)).pieces
        want = smart_resize(height * 3, width * 3, 8, 1 << 9, 1 << 13)
        assert tuple(8 * (piece.positions[-1, 1:] + 1)) == want

        length, rate = dice.randint(2, 120), dice.choice([12.5, 24, 29.97])
        got = layout(llm, "video", (width, height), length, rate)
        frames = videos.sample_frames(SimpleNamespace(total_num_frames=length, fps=rate)).tolist()
        assert got.frames == frames + frames[-1:] * (len(frames) % 2)
        shape = SimpleNamespace(shape=(1, len(frames), 3, height, width))
        size = videos.resize(shape, videos.size, 3, 8, 2, cap_pixels_per_frame=True)
        if size.height * size.width * len(got.frames) <= 12_000:  # A thin one may pass its bound.
            assert tuple(8 * (got.pieces[0].positions[-1, 1:] + 1)) == (size.height, size.width)


@pytest.fixture(scope="module")
def published(qwen, tmp_path_factory):
    """With bounds of as many tokens as the published ones."""
    folder = shutil.copytree(qwen("qwen3_vl"), tmp_path_factory.mktemp("published") / "model")
    edit_json(folder / "preprocessor_config.json", max_pixels=16_384 * 64)
    edit_json(folder / "video_preprocessor_config.json", max_pixels=12_288 * 128)
    return folder


@pytest.mark.parametrize(
    ("options", "image", "video"),
    [({}, 2048, 8192), ({"max_image_tokens": 10, "max_video_tokens": "1k"}, 10, 1000)],
)
def test_no_item_passes_the_bounds(published, options, image, video):
    llm = LLM(published, **options)
    for size in (4000, 3000), (30, 6000), (6000, 30), (1, 1), (1, 200):
        assert layout(llm, "image", size).pieces[0].tokens <= image
        assert layout(llm, "image", size, low_detail=True).pieces[0].tokens <= min(image, 256)
        for length in 1, 3, 90, 108_000:
            tokens = [piece.tokens for piece in layout(llm, "video", size, length, 30).pieces]
            assert max(tokens) <= min(image, 768)
            assert sum(tokens) <= video
    assert layout(llm, "image", (4000, 3000)).pieces[0].tokens > image * 0.5
    with pytest.raises(RequestError, match="image 1 cannot be read: one side is more than 200"):
        llm.chat(asking("?", picture((402, 2))), PARAMS)


def test_a_model_with_a_deep_stack_embeds_text(qwen):
    one, other = LLM(qwen("qwen3_vl"), runner="pooling").embed(["A cat.", "A dog."])
    assert one.outputs.embedding != other.outputs.embedding


def test_a_bound_of_zero_turns_a_kind_off(qwen):
    llm = LLM(qwen("qwen3_vl"), max_video_tokens=0)
    assert llm.chat(CHAT[:1], PARAMS)[0].outputs
    with pytest.raises(RequestError, match="kind video, which this model cannot read"):
        llm.chat(CHAT, PARAMS)
    assert not LLM(qwen("qwen3_vl"), max_image_tokens=0, max_video_tokens=0)._service._processor


def test_experts_load_either_way_round_and_mlx_patches_leave_text(qwen, tmp_path):
    folder = shutil.copytree(original := qwen("qwen3_vl_moe"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if ".experts." in name:
            tensors[name] = tensor.mT.contiguous()
        elif tensor.ndim == 5:
            tensors[name] = tensor.movedim(1, -1).contiguous()
    save_file(tensors, folder / "model.safetensors")
    llm, chat = LLM(folder), asking("Hi")
    assert llm.chat(chat, PARAMS)[0].outputs == LLM(original).chat(chat, PARAMS)[0].outputs
    assert not llm._service._processor
