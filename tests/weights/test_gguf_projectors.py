"""A GGUF model's `mmproj` file: finding it, and reading it as its checkpoint's towers."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import edit_json, save_tiny
from support.clips import clip, video_part
from support.gguf_converter import convert, converter_folder
from support.gguf_files import save_gguf, vocabulary_of
from support.pictures import asking, encoded, picture, save_vlm
from support.qwen_vl import LEVELS, TEMPLATE, case, save_qwen
from support.speculation import core

from tokenmill import LLM, SamplingParams
from tokenmill.options import Options
from tokenmill.startup.downloads import pull, remove
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.weights.downloads import find_downloads
from tokenmill.weights.gguf.model import GgufModel

SCORES = SamplingParams(max_tokens=0, prompt_logprobs=0)
IMAGES = asking("What?", picture((300, 330)), picture((341, 250), 1))
VIDEO = [{"role": "user", "content": [video_part(clip([picture((70, 60), i) for i in range(5)]))]}]
_NAMES = {
    r"model\.visual": "v",
    r"patch_embed\.proj": "patch_embd",
    "pos_embed": "position_embd",
    "blocks": "blk",
    r"attn\.qkv": "attn_qkv",
    r"attn\.proj": "attn_out",
    r"norm(?=\d)": "ln",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    r"merger\.norm": "post_ln",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
}
_SIZES = {"projection_dim": 72, "image_size": 28, "patch_size": 4, "embedding_length": 40}
_SIZES |= {"feed_forward_length": 90, "block_count": 3, "attention.head_count": 2}


def scores(llm, *chats):
    results = llm.chat(list(chats), SCORES)
    rows = (zip(one.prompt_logprobs[1:], one.prompt_token_ids[1:], strict=True) for one in results)
    return np.array([row[token].logprob for each in rows for row, token in each])


def reading(model):
    """Its tower's results, its rotary's axes, and its scores."""
    llm = LLM(model, max_image_tokens=100)
    graph = core(llm)._backend._graph
    [piece, *_] = llm._service.prepare(Prompt(Chat(VIDEO)), SCORES).request.pieces
    axes = [one.rotary.axes for one in graph.attentions]
    return encoded(llm, "video", piece.inputs), axes, scores(llm, IMAGES, VIDEO)


def assert_reads_alike(file, original, tolerance=0.01):
    """The towers differ only by rounding, which a tiny random decoder then magnifies."""
    (rows, axes, got), (true_rows, true_axes, want) = reading(file), original
    assert np.linalg.norm(rows - true_rows) < tolerance * np.linalg.norm(true_rows), file
    assert axes == true_axes
    assert abs(got - want).mean() < 10 * tolerance, file


def with_published_bounds(folder):
    edit_json(folder / "preprocessor_config.json", min_pixels=1 << 16, max_pixels=1 << 24)
    edit_json(folder / "video_preprocessor_config.json", min_pixels=1 << 12, max_pixels=3 << 23)
    return folder


def save_projector(folder, file, values=None, is_early=False):
    """Of a Qwen3.5. Early converters swapped the names of an MLP's matrices."""
    writer, settings = gguf.GGUFWriter(file, "clip"), _SIZES | LEVELS | {"spatial_merge_size": 2}
    metadata = {f"clip.vision.{key}": value for key, value in settings.items()}
    for key, value in (
        metadata | {"clip.projector_type": "qwen3vl_merger"} | (values or {})
    ).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in load_file(folder / "model.safetensors").items():
        if is_early:
            name = re.sub(r"(?<=mlp\.linear_fc)\d", lambda found: str(3 - int(found[0])), name)
        for ours, theirs in _NAMES.items():
            name = re.sub(ours, theirs, name)
        if tensor.ndim == 5:
            for part, frame in zip((name, f"{name}.1"), tensor.unbind(2), strict=True):
                writer.add_tensor(part, frame.float().contiguous().numpy())
        elif name.startswith(("v.", "mm.")):
            writer.add_tensor(name, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A checkpoint, with its text half in text.gguf."""
    folder = with_published_bounds(save_qwen(tmp_path_factory.mktemp("qwen"), "qwen3_5"))
    half = save_tiny(folder / "half", "qwen3_5_text", **case("qwen3_5")["text_config"])
    tensors = load_file(folder / "model.safetensors").items()
    text = {n.replace("language_model.", ""): t for n, t in tensors if "visual" not in n}
    save_file(text, half / "model.safetensors")
    values = vocabulary_of(folder, 301) | {"tokenizer.chat_template": TEMPLATE}
    save_gguf(
        half, folder / "text.gguf", values=values | {"qwen35.rope.dimension_sections": [3, 2, 1, 0]}
    )
    return folder


@pytest.fixture
def place(original, tmp_path):
    """Writes models and projectors under these names. Gives the first."""

    def write(*names, **settings):
        for file in (tmp_path / "files" / name for name in names):
            file.parent.mkdir(parents=True, exist_ok=True)
            if "mmproj" in file.name:
                save_projector(original, file, **settings)
            else:
                shutil.copy(original / "text.gguf", file)
        return tmp_path / "files" / names[0]

    return write


@pytest.mark.parametrize("is_early", [False, True])
def test_a_file_reads_media_as_its_checkpoint_does(original, place, is_early):
    file = place("m-Q8_0.gguf", "mmproj-F32.gguf", is_early=is_early)
    assert_reads_alike(file, reading(original))


@pytest.mark.parametrize(
    "names",
    [
        ["m-Q4_0.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "mmproj-Q8_0.gguf", "m-Q8_0.gguf"],
        ["Q4_0/m-Q4_0.gguf", "mmproj-model-f32.gguf", "mmproj-model-Q8_0.gguf"],
        ["m-2.i1-Q4_0.gguf", "m-2.mmproj-Q8_0.gguf", "m-Q4_0.gguf", "m.mmproj-f16.gguf"],
        ["b-Q4_0.gguf", "mmproj-b-f16.gguf", "a-Q4_0.gguf", "mmproj-a-f16.gguf", "mmproj.gguf"],
    ],
)
def test_the_second_name_is_the_firsts_projector(place, names):
    assert GgufModel(place(*names))._projector._header.file.name == names[1]


@pytest.mark.parametrize(
    ("others", "values", "reason"),
    [
        (["a-Q4_0.gguf"], {}, "may be another model's; if not, name it mmproj-m-Q4_0.gguf"),
        ([], {"clip.projector_type": "idefics3"}, "another family"),
        ([], {"clip.vision.projection_dim": 80}, "hidden size is 80"),
        ([], {"clip.vision.is_deepstack_layers": [True, False, False]}, "a deep stack of 1"),
        ([], {"clip.vision.block_count": 4}, r"lack the tensor model\.visual\.blocks\.3"),
        ([], {"clip.vision.patch_size": "4"}, "damaged"),
    ],
)
def test_a_foreign_projector_leaves_it_its_text(place, caplog, others, values, reason):
    chat = asking("Some text.")
    want = scores(LLM(place("m-Q4_0.gguf")), chat)
    assert not caplog.text
    file = place("m-Q4_0.gguf", "mmproj-F16.gguf", *others, values=values)
    assert (scores(LLM(file), chat) == want).all()
    assert re.search(f"reads only text: .*{reason}", caplog.text)


def sees(model):
    return bool(LLM(model)._service._processor)


def test_tags_share_their_repositorys_projector_which_goes_with_the_last(place, online):
    folder = place("m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf").parent
    size = sum((folder / name).stat().st_size for name in ("m-Q4_0.gguf", "mmproj-F16.gguf"))
    with online(folder) as sent:
        assert pull(Options("some/model:Q4_0")) == ("some/model:Q4_0", size)
        assert sees("some/model:Q8_0")
        assert not sent["mmproj-F32.gguf"]
    assert sees("some/model:Q4_0")
    remove(next(one for one in find_downloads() if one.name.endswith("Q8_0")))
    [left] = find_downloads()
    assert (left.size, left.source().config()["model_type"]) == (size, "qwen3_5")
    remove(left)
    assert not left.root.exists()


def test_a_cached_model_asks_for_a_projector_until_the_hub_has_answered(place, online):
    folder = place("m-Q4_0.gguf").parent
    with online(folder) as sent:
        pull(Options("some/model:Q4_0"))
        assert not sees("some/model:Q4_0")
        sent.clear()
        assert not sees("some/model:Q4_0")
        assert not sent
    [cached] = find_downloads()
    shutil.rmtree(cached.root / ".no_exist")  # As an earlier release, or another program, left it.
    assert not sees("some/model:Q4_0")
    with online(place("mmproj-F16.gguf").parent):
        assert sees("some/model:Q4_0")


@pytest.mark.slow
@pytest.mark.parametrize(("type", "tolerance"), [("bf16", 0.01), ("q8_0", 0.03)])
def test_the_real_converters_projectors(tmp_path, type, tolerance):
    converter_folder()
    kinds = "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"
    folders = [with_published_bounds(save_qwen(tmp_path / kind, kind)) for kind in kinds]
    folders.append(save_vlm(tmp_path / "SmolVLM2", "SmolVLM"))
    template = folders[-1] / "chat_template.jinja"
    template.write_text("{{ bos_token }}" + template.read_text())
    wanted = list(map(reading, folders))
    for folder in folders:  # As they are published.
        config = json.loads((folder / "config.json").read_text().replace("indexed_", "full_"))
        if "Smol" in folder.name:
            config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
        (folder / "config.json").write_text(json.dumps(config))
    convert(folders, type, mmproj=True)
    for folder, want in zip(folders, wanted, strict=True):
        assert_reads_alike(folder / "model.gguf", want, tolerance)
