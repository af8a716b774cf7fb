"""A made-up family that hears, with pieces of any size whose tokens have gaps between them."""

import base64
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.clips import tone
from support.pictures import encoded, save_vlm

from tokenmill import LLM, RequestError, SamplingParams
from tokenmill.backends.layers import Matrix
from tokenmill.models import ARCHITECTURES
from tokenmill.models.idefics3 import Connector, idefics3
from tokenmill.models.tower import TowerStage
from tokenmill.multimodal import PROCESSORS
from tokenmill.multimodal.audio import as_wav
from tokenmill.multimodal.processor import MediaLayout, Modality, PieceLayout
from tokenmill.protocols.ollama import _media_part
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat

SHORT = SamplingParams(max_tokens=4, seed=1, logprobs=2, ignore_eos=True)
SAMPLES = tone(0.5, 8000) * np.linspace(0, 1, 4000, dtype="f4")
WAV = base64.b64encode(as_wav(SAMPLES, 8000)).decode()


@dataclass(frozen=True)
class Processor:
    """A token for each 160 samples, and a comma after each five tokens."""

    @classmethod
    def from_configs(cls, configs):
        return cls()

    @property
    def modalities(self):
        return {"audio": Modality("<audio>", 50, most_seconds=2, sample_rate=8000)}

    def layout(self, header, tokenizer):
        count = header.length // 160
        positions = np.zeros((count, 3), np.int32)
        return MediaLayout(
            f"{'<image>' * 5}," * (count // 5), 258, [PieceLayout(count, True, positions)]
        )

    def inputs(self, header, decoded):
        return [samples.reshape(-1, 160) for samples in decoded]

    def normalise(self, kind, inputs):
        return inputs


class Tower:
    def __init__(self, width):
        self.width, self.tables = width, {"gain": (160,)}
        self.stages = {"only": TowerStage(Connector(Matrix("ear", width, 160)), 1)}

    def encode(self, inputs, run, tables):
        return run("only", inputs * tables["gain"])


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    def hearing(config):
        model = idefics3(config)
        return replace(model, towers=lambda: {"audio": Tower(model.embedding.inputs)})

    folder = save_vlm(tmp_path_factory.mktemp("hearing"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "idefics3", hearing)
        patch.setitem(PROCESSORS, "idefics3", f"{__name__}:Processor")
        yield lambda **options: LLM(folder, load_format="dummy", **options)


def hear(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]


def test_a_recording_gives_the_same_bits_in_each_form_and_in_chunks(start):
    parts = [
        {"type": "input_audio", "input_audio": {"data": WAV, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{WAV}"}},
        {"type": "audio", "audio": (SAMPLES, 8000)},
        _media_part(WAV),
    ]
    backwards = {"type": "audio", "audio": (SAMPLES[::-1], 8000)}
    want, other = start().chat([hear(parts[0]), hear(backwards)], SHORT)
    assert want.outputs != other.outputs
    llm = start(max_num_batched_tokens=17, enable_prefix_caching=False)
    results = llm.chat(list(map(hear, parts)), SHORT)
    tokens = llm._service.tokenizer.encode(want.prompt)
    given = {"prompt_token_ids": tokens, "multi_modal_data": {"audio": (SAMPLES, 8000)}}
    assert [one.outputs for one in results + llm.generate(given, SHORT)] == [want.outputs] * 5


def test_a_piece_reaches_the_engine_with_its_places_and_positions(start):
    service = (llm := start())._service
    request = service.prepare(Prompt(Chat(hear(_media_part(WAV)))), SHORT).request
    [piece] = request.pieces
    assert piece.places == [at for at, token in enumerate(request.prompt) if token == 258]
    assert (piece.both_ways, piece.positions.shape) == (True, (25, 3))
    whole = encoded(llm, "audio", piece.inputs)
    list(service.engine._core._media.fill(request, range(999)))
    runs = list(service.engine._core._media.within(request, range(piece.places[3], 999)))
    assert [at for at, _ in runs] == [0, 3, 9, 15, 21]
    assert np.array_equal(np.concatenate([rows for _, rows in runs]), whole[3:])


@pytest.mark.parametrize(("seconds", "cause"), [(3, "longer than 2 seconds"), (1.5, "50 tokens")])
def test_a_recording_past_the_models_limits_is_named(start, seconds, cause):
    with pytest.raises(RequestError, match=f"audio 1 cannot be read: .*{cause}"):
        start().chat(hear({"type": "audio", "audio": (tone(seconds, 8000), 8000)}), SHORT)
