"""SmolVLM2's video, against transformers."""

import sys
from types import SimpleNamespace

import httpx2
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from support import edit_json, routing, serving, wait_for
from support.app_fixture import metric
from support.clips import clip, recording, tone, video_part
from support.pictures import asking, picture, save_vlm
from transformers.models.smolvlm import processing_smolvlm

from tokenmill import LLM, RequestError, SamplingParams
from tokenmill.multimodal.processor import MediaHeader
from tokenmill.multimodal.video import video_frames, video_header

SHORT = SamplingParams(max_tokens=6, seed=1, logprobs=2, ignore_eos=True)
CLIP = clip([picture((50, 34), seed) for seed in range(13)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_vlm(tmp_path_factory.mktemp("smolvlm"), "SmolVLM", side=34)
    edit_json(folder / "preprocessor_config.json", video_sampling={"fps": 1, "max_frames": 24})
    return folder


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, max_logprobs=298)


def about(data, text="What?", *images):
    [message] = asking(text, *images)
    return [message | {"content": [video_part(data), *message["content"]]}]


def test_a_video_and_an_image_err_at_most_twice_what_transformers_does_in_bf16(
    model, llm, monkeypatch
):
    params = SamplingParams(max_tokens=8, logprobs=298, temperature=0, logit_bias={258: -100})
    [result] = llm.chat(about(CLIP, "A <video> tag?", image := picture((31, 77))), params)

    # Its video processor needs torchvision. That resizes a frame as this does an unsplit image.
    images = transformers.SmolVLMImageProcessorPil.from_pretrained(model)
    frames = list(map(Image.fromarray, video_frames(CLIP, video_header(CLIP, 9), [0, 6, 12])))
    tiles = images([image], return_tensors="pt", return_row_col_info=True)
    pixels = images([frames], do_image_splitting=False, return_tensors="pt").pixel_values
    monkeypatch.setattr(processing_smolvlm, "num2words", {3: "three"}.get, raising=False)
    theirs = processing_smolvlm.SmolVLMProcessor
    tokens = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    own = SimpleNamespace(image_seq_len=16, image_token="<image>", **tokens)
    metadata = SimpleNamespace(fps=4, duration=3.25, timestamps=[0, 1.5, 3])
    text = result.prompt.replace("<image>", theirs.replace_image_token(own, tiles, 0))
    video = theirs.replace_video_token(own, {"video_metadata": [metadata]}, 0)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    prompt = tokenizer.encode(text.replace("<video>", video, 1), add_special_tokens=False)
    assert result.prompt_token_ids == prompt

    [answer] = result.outputs

    def logprobs(dtype):
        net = transformers.SmolVLMForConditionalGeneration.from_pretrained(model, dtype=dtype)
        ids = torch.tensor([prompt + answer.token_ids[:-1]])
        with torch.no_grad():
            logits = net(ids, pixel_values=torch.cat([pixels, tiles.pixel_values], 1)).logits
        return logits[0, len(prompt) - 1 :].float().log_softmax(-1)[:, :298]

    exact = logprobs(torch.float32)
    ours = torch.tensor([[row[token].logprob for token in range(298)] for row in answer.logprobs])
    assert (ours - exact).norm() <= 2 * (logprobs(torch.bfloat16) - exact).norm()


@pytest.mark.parametrize(
    ("length", "ends", "words"),
    [
        (2, (0, 0), "one frames from a 0:00:00"),
        (210, (0, 209), "twenty-one frames from a 0:00:21"),
        (1000, (10, 990), "twenty-four frames from a 0:01:40"),
    ],
)
def test_frames_are_spread_over_the_video(llm, length, ends, words):
    service = llm._service
    layout = service._processor.build().layout(
        MediaHeader("video", (9, 9), length, 10), service.tokenizer
    )
    assert (layout.frames[0], layout.frames[-1]) == ends
    assert words in layout.text


def test_same_bits_in_chunks_from_the_cache_and_in_each_form(model, llm):
    [want] = llm.chat(about(CLIP), SHORT)
    other = LLM(model, max_num_batched_tokens=23, threads=1)
    chats = [about(CLIP), about(clip([picture((50, 34))] * 13))]
    same, different = other.chat(chats, SHORT)
    assert same.outputs == want.outputs != different.outputs
    assert different.prompt_token_ids == want.prompt_token_ids

    other._service.engine._core._media._encode = None  # Its blocks are cached.
    tokens = other._service.tokenizer.encode(want.prompt)
    given = {"prompt_token_ids": tokens, "multi_modal_data": {"video": CLIP}}
    assert other.generate(given, SHORT)[0].outputs == want.outputs


def test_a_router_and_the_token_routes_give_the_same_reply(model, llm):
    messages = about(CLIP, "What?", picture())
    [want] = llm.chat(messages, SHORT)[0].outputs
    body = {"messages": messages, "max_tokens": 6, "seed": 1, "ignore_eos": True, "logprobs": True}
    with serving(model, "--threads=1") as (worker, _), routing([worker]) as (url, _):
        wait_for(lambda: metric(url, "tokenmill:worker_up") == 1)
        [listed] = httpx2.get(f"{url}/v1/models").json()["data"]
        assert listed["input_modalities"] == ["text", "image", "video"]
        [choice] = httpx2.post(f"{url}/v1/chat/completions", json=body).json()["choices"]
        got = [one["logprob"] for one in choice["logprobs"]["content"]]
        assert got == [row[t].logprob for row, t in zip(want.logprobs, want.token_ids, strict=True)]
        rendered = httpx2.post(f"{url}/v1/chat/completions/render", json=body).json()
        assert list(rendered["features"]["mm_data"]) == ["video", "image"]
        [choice] = httpx2.post(f"{url}/inference/v1/generate", json=rendered).json()["choices"]
        assert choice["token_ids"] == want.token_ids


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLIP[:-400], "damaged"),
        (b"<html>", "none of MP4"),
        (recording(tone(1, 8000), 8000), "no video"),
    ],
    ids=range(3),
)
def test_a_bad_video_is_named_or_earlier_becomes_a_note(llm, data, cause):
    with pytest.raises(RequestError, match=f"video 1 cannot be read: .*{cause}"):
        llm.chat(about(data), SHORT)
    later = [{"role": "assistant", "content": "Hm."}, *asking("Go on.")]
    assert "[video, which could not be decoded]" in llm.chat(about(data) + later, SHORT)[0].prompt


def test_without_pyav_the_error_names_the_command(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RequestError, match=r"pip install '.\[media\]'"):
        llm.chat(about(CLIP), SHORT)


@pytest.mark.slow
def test_smolvlm2_describes_a_drawn_clip():
    frames = [Image.new("RGB", (320, 240), "white") for _ in range(12)]
    for index, frame in enumerate(frames):
        ImageDraw.Draw(frame).circle((60 + 18 * index, 120), 45, "red")
    llm = LLM("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    params = SamplingParams(max_tokens=40, temperature=0)
    [result] = llm.chat(about(clip(frames), "Describe this video."), params)
    print(text := result.outputs[0].text.lower())
    assert "red" in text
    assert any(word in text for word in ("circle", "ball", "dot"))
