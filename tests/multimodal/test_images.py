"""Images, against transformers."""

import io
import re
import shutil
import threading

import msgspec
import numpy as np
import pytest
import torch
import transformers
from conftest import BACKENDS
from PIL import ExifTags, Image, ImageCms
from safetensors.torch import load_file, save_file
from support import edit_json
from support.pictures import TEMPLATE, VLM, asking, file, picture, save_vlm

from tokenmill import LLM, RequestError, SamplingParams
from tokenmill.backends.native.encoder import NativeEncoder
from tokenmill.bench.features import open_processor
from tokenmill.frontend.service import Caller
from tokenmill.multimodal import ProcessorSpec, reader
from tokenmill.multimodal.decode import open_image, upright_rgb, upright_size
from tokenmill.multimodal.processor import MediaHeader
from tokenmill.options import Options
from tokenmill.startup import loader, media
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat

each_backend = pytest.mark.parametrize("target", BACKENDS, indirect=True)
SHORT = SamplingParams(max_tokens=6, seed=1, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return save_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def vlm_llm(vlm):
    return LLM(vlm)


def chat(llm, messages, params=SHORT):
    return llm.chat(messages, params, use_tqdm=False)[0]


def errors(model, llm, images, size, detail="auto"):
    """Ours, and that of transformers in bf16, over the log-probabilities in our answer."""

    def theirs(dtype):
        net = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
        with torch.no_grad():
            logits = net(**inputs).logits[0, -len(rows) :]
        return logits.float().log_softmax(-1)[:, :size]

    params = SamplingParams(max_tokens=12, logprobs=size, temperature=0, ignore_eos=True)
    params.logit_bias = {llm._service.tokenizer.added_ids["<image>"]: -100}
    result = chat(llm, asking("What is this?", *images, detail=detail), params)
    inputs = open_processor(str(model))(
        text=result.prompt,
        images=[images],
        return_tensors="pt",
        add_special_tokens=False,
        do_image_splitting=detail != "low",
    )
    assert result.prompt_token_ids == inputs.input_ids[0].tolist()
    [answer] = result.outputs
    tokens = torch.tensor([result.prompt_token_ids + answer.token_ids[:-1]])
    inputs, rows = {"input_ids": tokens, "pixel_values": inputs.pixel_values}, answer.logprobs
    exact = theirs(torch.float32)
    got = torch.tensor([[row[token].logprob for token in range(size)] for row in rows])
    return [(one - exact).square().mean().sqrt().item() for one in (got, theirs(torch.bfloat16))]


def test_errs_at_most_twice_what_transformers_does_in_bf16(engine, vlm):
    images = [picture((90, 50)), picture((20, 70), 1)]
    ours, theirs = errors(vlm, engine(vlm, max_logprobs=298), images, 298)
    assert ours <= 2 * theirs


@pytest.mark.parametrize(
    ("size", "detail"), [((500, 3), "auto"), ((33, 33), "high"), ((9, 40), "low")]
)
def test_other_shapes_and_details(vlm, size, detail):
    ours, theirs = errors(vlm, LLM(vlm, max_logprobs=298), [picture(size)], 298, detail)
    assert ours <= 2 * theirs


@pytest.mark.slow
@pytest.mark.parametrize(("size", "detail"), [((640, 480), "low"), ((1200, 280), "auto")])
def test_smolvlm(size, detail):
    ours, theirs = errors(VLM, LLM(VLM, max_logprobs=49_280), [picture(size)], 49_280, detail)
    print(f"{size}: ours {ours:.5f}, transformers in bf16 {theirs:.5f}")
    assert ours <= 2 * theirs


@each_backend
def test_same_bits_in_chunks_in_a_batch_and_with_a_full_encoder_cache(engine, vlm, monkeypatch):
    chats = [asking("Hi", picture()), asking("Hi", picture(seed=1), picture((9, 30))), asking("Hi")]
    plain = engine(vlm, enable_prefix_caching=False, speculative="off", threads=1)
    alone = [chat(plain, one).outputs for one in chats]
    monkeypatch.setattr(media, "_ENCODED_CACHE_BYTES", 0)
    llm = engine(vlm, max_num_batched_tokens=23, kv_cache_tokens=320, speculative="self", threads=3)
    assert [one.outputs for one in llm.chat(chats * 2, SHORT, use_tqdm=False)] == alone * 2
    assert len(llm._service.engine._core._media._cache._entries) == 2


def test_streams_go_on_while_an_image_is_encoded_and_an_abort_ends_that(vlm, vlm_llm, monkeypatch):
    llm, begun, image = LLM(vlm), threading.Event(), asking("Hi", picture())

    def endless(encoder, step):
        while True:
            yield begun.set()

    monkeypatch.setattr("tokenmill.engine.sources.TURN_SECONDS", 0)
    engine, stuck = llm._service.engine, llm._service.prepare(Prompt(Chat(image)), SHORT).request
    with monkeypatch.context() as patch:
        patch.setattr(NativeEncoder, "encode_in_pieces", endless)
        engine.submit([stuck], lambda event: None)
        assert begun.wait(60)
        assert chat(llm, asking("Hi")).outputs == chat(vlm_llm, asking("Hi")).outputs
    engine.abort([stuck.id])
    assert chat(llm, image).outputs == chat(vlm_llm, image).outputs


def test_a_processor_is_rebuilt_from_json(vlm_llm):
    spec, image = vlm_llm._service._processor, np.asarray(picture())
    rebuilt = msgspec.json.decode(msgspec.json.encode(spec), type=ProcessorSpec)
    ours, theirs = (
        [
            one.normalise("image", tile)
            for tile in one.inputs(MediaHeader("image", (90, 60)), [image])
        ]
        for one in (rebuilt.build(), spec.build())
    )
    assert np.array_equal(ours, theirs)


def test_only_the_same_image_hits_the_caches(vlm):
    llm, encoded = LLM(vlm), []
    tiles = llm._service.engine._core._media
    tiles._encode = lambda *given, encode=tiles._encode: encoded.append(1) or encode(*given)
    first = chat(llm, asking("What?", picture()))
    again = chat(llm, asking("Why is that?", file(picture(), "BMP")))
    assert (again.num_cached_tokens, len(encoded)) == (128, 7)
    later = chat(llm, [{"role": "system", "content": "Be brief."}, *asking("What?", picture())])
    assert (later.num_cached_tokens, len(encoded)) == (0, 7)
    other = chat(llm, asking("What?", picture(seed=1)))
    assert (other.num_cached_tokens, len(encoded)) == (0, 14)
    assert other.prompt_token_ids == first.prompt_token_ids
    assert other.outputs != first.outputs


def test_an_image_sent_again_is_decoded_again_only_for_another_key_or_salt(vlm, monkeypatch):
    service, decoded = LLM(vlm)._service, []
    monkeypatch.setattr(reader, "upright_rgb", lambda one: decoded.append(1) or upright_rgb(one))
    first = asking("Hi", picture())
    later = [*first, {"role": "assistant", "content": "Hm."}, *asking("Go on.")]
    for messages, tenant, salt, count in (
        (first, "a", None, 1),
        (later, "a", None, 1),
        (later, "b", None, 2),
        (first, "a", "pepper", 3),
    ):
        service.prepare(Prompt(Chat(messages), cache_salt=salt), SHORT, caller=Caller(tenant))
        assert len(decoded) == count


@pytest.mark.parametrize("lack", ["preprocessor_config.json", "tensor", "num_channels", "memory"])
def test_without_its_tower_a_model_serves_text_and_says_why(vlm, vlm_llm, tmp_path, caplog, lack):
    folder = shutil.copytree(vlm, tmp_path / "model")
    if lack == "tensor":
        tensors = load_file(weights := folder / "model.safetensors")
        save_file({k: v.clone() for k, v in tensors.items() if "vision_model" not in k}, weights)
    elif lack == "num_channels":
        edit_json(folder / "config.json", vision_config={"num_channels": 1})
    elif lack != "memory":
        (folder / lack).unlink()
    llm = LLM(folder, memory="50MB" if lack == "memory" else None)
    assert re.search(f"reads only text: .*{lack}", caplog.text)
    assert chat(llm, asking("Hi")).outputs == chat(vlm_llm, asking("Hi")).outputs
    with pytest.raises(RequestError, match="image, which this model cannot read"):
        chat(llm, asking("Hi", picture()))


def test_text_comes_first_unless_a_flag_asks_for_media(vlm, monkeypatch):
    def plan(**given):
        options = Options(str(vlm), **given)
        return loader.plan_model(options, loader.find_model(options))

    tight = plan().bytes + plan().place.cache.bytes(32)
    assert plan(memory=tight).processor  # SmolVLM itself is downloaded to see.
    monkeypatch.setattr(loader, "_VISION_FIRST", ())
    text, both = plan(language_model_only=True), plan()
    assert (text.processor, bool(both.processor)) == (None, True)
    assert both.footprint().total == text.footprint().total
    assert plan(max_image_tokens=2048).footprint().total > text.footprint().total

    monkeypatch.setattr(loader, "USEFUL_CACHE_TOKENS", 16)
    blocks = text.context // 16 // 2
    memory = both.bytes + both.place.cache.bytes(blocks)
    unasked, asked = plan(memory=memory), plan(memory=memory, max_image_tokens=2048)
    assert (unasked.processor, unasked.place.blocks >= 2 * blocks) == (None, True)
    assert (bool(asked.processor), asked.place.blocks) == (True, blocks)


def test_each_way_to_give_an_image(vlm_llm):
    want, image = chat(vlm_llm, asking("Hi <image>", picture())), picture()
    assert want.prompt_token_ids.count(258) == 7 * 16  # The user's own "<image>" stays text.
    for part in {"type": "image_pil", "image_pil": image}, {"type": "image", "image": image}:
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "Hi <image>"}]}]
        assert chat(vlm_llm, messages).outputs == want.outputs
    tokens = vlm_llm._service.tokenizer.encode(chat(vlm_llm, asking("Hi", image)).prompt)
    [got] = vlm_llm.generate(
        {"prompt_token_ids": tokens, "multi_modal_data": {"image": image}}, SHORT
    )
    assert got.outputs == chat(vlm_llm, asking("Hi", image)).outputs


def turned(image, format="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file(image.transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def see_through(image, mode):
    """Its left is transparent, and black underneath."""
    image = image.convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 30, 60))
    return file(image.quantize() if mode == "P" else image.convert(mode))


def white_left(image):
    image.paste("white", (0, 0, 30, 60))
    return image


GREY = picture().convert("L")
FILES = {
    "EXIF rotation": (turned(picture()), picture()),
    "turned TIFF": (turned(picture(), "TIFF"), picture()),
    "damaged EXIF": (file(picture(), exif=b"Exif\0\0nonsense"), picture()),
    "damaged profile": (
        file(picture().convert("CMYK"), "JPEG", icc_profile=b"nonsense"),
        picture(),
    ),
    "CMYK": (file(picture().convert("CMYK"), "JPEG", quality=99), picture()),
    "grey": (file(GREY), GREY),
    "palette": (file(picture().quantize(), "GIF"), picture()),
    "16-bit": (file(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY),
    "16-bit TIFF": (
        file(Image.fromarray((np.asarray(GREY, np.uint16) * 257).astype(">u2")), "TIFF"),
        GREY,
    ),
    "transparent": (see_through(picture(), "RGBA"), white_left(picture())),
    "transparent palette": (see_through(picture(), "P"), white_left(picture())),
    "transparent grey": (see_through(GREY, "LA"), white_left(GREY.copy())),
    "WebP": (file(picture(), "WEBP", lossless=True), picture()),
    "sRGB profile": (
        file(
            picture(),
            icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        ),
        picture(),
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_a_person_sees_it(name):
    data, want = FILES[name]
    assert upright_size(open_image(data)) == want.size
    got = np.asarray(upright_rgb(open_image(data)), float)
    assert abs(got - np.asarray(want.convert("RGB"))).mean() < 6


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<svg/>", "damaged, or none of JPEG"),
        (file(picture())[:-300], "truncated"),
        (file(picture(), "JPEG")[:-300], "truncated"),
        (file(Image.new("1", (8193, 8192))), "more than 67,108,864 pixels"),
        (file(Image.new("1", (14000, 14000))), "more than 67,108,864 pixels"),
    ],
    ids=range(5),
)
def test_a_bad_image_is_named(vlm_llm, data, message):
    with pytest.raises(RequestError, match=f"image 2 cannot be read: .*{message}"):
        chat(vlm_llm, asking("Hi", picture(), data))


def test_images_keep_their_order_on_a_template_that_moves_system_messages_up(vlm_llm):
    hoisting = "{% set messages = messages | sort(attribute='role') %}" + TEMPLATE
    late = asking("Second", picture())[0] | {"role": "system"}
    [result] = vlm_llm.chat([*asking("First", GREY), late], SHORT, chat_template=hoisting)
    assert result.prompt.index("First") < result.prompt.index("Second")


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("premultiplied", [False, True])
@pytest.mark.parametrize("subsampling", ["4:0:0", "4:2:0"])
def test_avif_needs_neither_the_decoders_division_nor_its_green_of_a_grey(
    subsampling, premultiplied, frames
):
    (drawn := picture((32, 16))).putalpha(picture((32, 16), 1).convert("L"))
    settings = {"subsampling": subsampling, "range": "limited", "speed": 10}
    later = {"save_all": True, "append_images": [drawn] * (frames - 1)}
    data = file(drawn, "AVIF", alpha_premultiplied=premultiplied, **settings, **later)
    ours, pillows = open_image(data), Image.open(io.BytesIO(data))
    assert (ours.tobytes() != pillows.tobytes()) == premultiplied
    if subsampling == "4:0:0":
        ours.im.fillband(1, 0)  # As with SVE2.
    assert abs(np.array(upright_rgb(ours), int) - np.array(upright_rgb(pillows))).max() <= 2


def test_an_avif_image(vlm_llm):
    data = file(picture(), "AVIF")
    sent, decoded = (
        chat(vlm_llm, asking("Hi", one)) for one in (data, Image.open(io.BytesIO(data)))
    )
    assert sent.outputs[0].logprobs == decoded.outputs[0].logprobs


@pytest.mark.parametrize(
    "data", [b"<svg/>", file(picture())[:-300], "data:;base64,A"], ids=range(3)
)
def test_a_damaged_image_earlier_in_the_chat_becomes_a_note(vlm_llm, data):
    later = [{"role": "assistant", "content": "Hm."}, *asking("And this?", picture())]
    note = {"type": "text", "text": "[image, which could not be decoded]"}
    damaged, noted = (
        chat(vlm_llm, [{"role": "user", "content": [part]}, *later])
        for part in ({"type": "image", "image": data}, note)
    )
    assert damaged.prompt_token_ids == noted.prompt_token_ids
    assert damaged.outputs[0].logprobs == noted.outputs[0].logprobs


def test_too_many_images(vlm_llm):
    with pytest.raises(RequestError, match="maximum context length"):
        chat(vlm_llm, asking("Hi", *[picture()] * 20))
    with pytest.raises(RequestError, match="may have 100 images"):
        chat(vlm_llm, asking("Hi", *[picture()] * 101, detail="low"))


def test_what_cannot_be_read_is_refused_only_in_the_last_user_message(vlm_llm, tiny_llm):
    audio = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": ""}}]}]
    later = [{"role": "assistant", "content": "Hm."}, {"role": "user", "content": "Go on."}]
    for llm, messages, kind in (
        (vlm_llm, audio, "audio"),
        (tiny_llm, asking("Hi", picture()), "image"),
    ):
        with pytest.raises(RequestError, match=f"{kind}, which this model cannot read"):
            chat(llm, messages)
        assert f"[{kind}, which this model cannot read]" in chat(llm, messages + later).prompt
