"""Embeddings, images, speech and adapters, in this process. Contenders take turns in a round."""

import logging
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

from tokenmill.bench.peer import peer_package
from tokenmill.errors import SetupError
from tokenmill.llm import LLM
from tokenmill.multimodal.audio import decode_audio
from tokenmill.multimodal.container import require_pyav
from tokenmill.multimodal.whisper import RATE
from tokenmill.options import Options
from tokenmill.params import LoRARequest, SamplingParams
from tokenmill.startup.devices import choose_device
from tokenmill.weights.source import open_source

logger = logging.getLogger(__name__)

PASSAGES, STREAMS, TOKENS = 2000, 32, 128
_PEER_BATCH = 32  # The default of sentence-transformers.
_ANSWER_TOKENS = 32

# Does the work, or if asked a little of it to warm up. An embedder returns its vectors.
Contender = Callable[[bool], Any]


class FeatureInputs(NamedTuple):
    transformers: bool
    onnx: str | None
    loras: list[str]
    audio: str | None = None
    faster_whisper: str | None = None  # The folder of the model as CTranslate2 converts it.


@dataclass(frozen=True)
class FeatureResult:
    name: str
    speed: float
    first_against_this: float  # The median over the rounds of the ratio of speeds.
    least_cosine: float | None  # With the vectors of sentence-transformers.


def passages(count: int) -> list[str]:
    """From 5 to 200 words of Python's manual, with as many lengths in each octave."""
    words, rng = " ".join(topics[name] for name in sorted(topics)).split(), random.Random(0)
    starts = (rng.randrange(len(words) - 200) for _ in range(count))
    return [" ".join(words[at : at + round(5 * 40 ** rng.random())]) for at in starts]


def _embed(options: Options, peers: FeatureInputs) -> tuple[str, float, dict[str, Contender]]:
    llm, texts = LLM(**asdict(options)), passages(PASSAGES)

    def on_texts(work: Callable[[list[str]], Any]) -> Contender:
        return lambda brief: work(texts[:64] if brief else texts)

    def ours(some: list[str]) -> Any:
        results = llm.encode(some, pooling_task="embed", truncate_prompt_tokens=-1, use_tqdm=False)
        return np.array([result.outputs.data for result in results])

    contenders = {"tokenmill": on_texts(ours)}
    if peers.transformers:
        peer_package("torch").set_num_threads(options.threads)
        model = peer_package("sentence_transformers").SentenceTransformer(
            options.model, device=options.device
        )
        contenders["sentence-transformers"] = on_texts(model.encode)
    if peers.onnx:
        context = llm._pooler.engine.limits.context
        contenders["ONNX Runtime"] = on_texts(_onnx(options, peers.onnx, context))
    return "passages/s", len(texts), contenders


def _onnx(options: Options, file: str, context: int) -> Callable[[list[str]], Any]:
    """Mean pooling, on batches of inputs that are sorted by their tokens, to pad least."""
    runtime, tokenizer = peer_package("onnxruntime"), open_source(options.model).tokenizer()
    runtime.disable_telemetry_events()
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    session = runtime.InferenceSession(file, settings)
    tokenizer.no_padding()
    tokenizer.enable_truncation(context)

    def embed(texts: list[str]) -> Any:
        ids, vectors = [one.ids for one in tokenizer.encode_batch_fast(texts)], dict[int, Any]()
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        for first in range(0, len(order), _PEER_BATCH):
            some = order[first : first + _PEER_BATCH]
            batch = np.zeros((3, len(some), len(ids[some[-1]])), np.int64)
            for row, index in enumerate(some):
                batch[0, row, : len(ids[index])], batch[1, row, : len(ids[index])] = ids[index], 1
            feeds = dict(zip(("input_ids", "attention_mask", "token_type_ids"), batch, strict=True))
            inputs = {one.name: feeds[one.name] for one in session.get_inputs()}
            for index, states in zip(some, session.run(None, inputs)[0], strict=True):
                vectors[index] = states[: len(ids[index])].mean(0)
        return np.array([vectors[index] for index in range(len(ids))])

    return embed


def open_processor(model: str) -> Any:
    """That of transformers, on Pillow, so that it needs no torchvision."""
    transformers = peer_package("transformers")
    config = transformers.AutoConfig.from_pretrained(model)
    side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(model)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=side**2)


def _image(options: Options, peers: FeatureInputs) -> tuple[str, float, dict[str, Contender]]:
    from PIL import Image

    llm, rng = LLM(**asdict(options)), np.random.default_rng(0)
    params = SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS, ignore_eos=True)

    def fresh() -> Image.Image:
        return Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((1024, 768))

    def ours(brief: bool) -> str | None:
        image = {"type": "image", "image": fresh(), "detail": "low" if brief else "auto"}
        content = [image, {"type": "text", "text": "Describe this picture."}]
        return llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)[0].prompt

    contenders: dict[str, Contender] = {"tokenmill": ours}
    if peers.transformers:
        torch, prompt = peer_package("torch"), ours(True)
        torch.set_num_threads(options.threads)
        # Without BF16 instructions, float32 is several times faster.
        quick = options.device != "cpu" or torch.cpu._is_avx512_bf16_supported()
        dtype, processor = torch.bfloat16 if quick else torch.float32, open_processor(options.model)
        kind = peer_package("transformers").AutoModelForImageTextToText
        model = kind.from_pretrained(options.model, dtype=dtype).to(options.device)

        def theirs(brief: bool) -> None:
            inputs = processor(
                text=prompt, images=[fresh()], do_image_splitting=not brief, return_tensors="pt"
            )
            length = {"min_new_tokens": _ANSWER_TOKENS, "max_new_tokens": _ANSWER_TOKENS}
            model.generate(**inputs.to(options.device), do_sample=False, **length)

        contenders[f"transformers, {dtype}"] = theirs
    return "answers/min", 60, contenders


def _speech(options: Options, peers: FeatureInputs) -> tuple[str, float, dict[str, Contender]]:
    """All start from samples, detect the language, and decode greedily with timestamps."""
    require_pyav()
    try:
        samples = np.concatenate(list(decode_audio(Path(peers.audio or "").read_bytes(), RATE)))
    except (OSError, ValueError) as error:
        raise SetupError(f"the workload speech needs a recording as --audio ({error})") from error
    llm = LLM(**asdict(options))

    def on_samples(name: str, work: Callable[[Any], str]) -> dict[str, Contender]:
        def run(brief: bool) -> None:
            text = work(samples[: 5 * RATE] if brief else samples)
            logger.info(f"{name} wrote {len(text.split())} words")

        return {name: run}

    def ours(some: Any) -> str:
        llm.reset_prefix_cache()  # It would still hold the last round's encoded windows.
        return llm.transcribe((some, RATE)).text

    contenders = on_samples("tokenmill", ours)
    if peers.faster_whisper:
        peer = peer_package("faster_whisper").WhisperModel(
            peers.faster_whisper, options.device, compute_type="int8", cpu_threads=options.threads
        )

        def faster(some: Any) -> str:
            greedy = {"beam_size": 1, "best_of": 1, "condition_on_previous_text": False}
            return "".join(segment.text for segment in peer.transcribe(some, **greedy)[0])

        contenders |= on_samples("faster-whisper, int8", faster)
    if peers.transformers:
        peer_package("torch").set_num_threads(options.threads)
        transformers = peer_package("transformers")
        processor = transformers.WhisperProcessor.from_pretrained(options.model)
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(options.model)
        model.to(options.device)

        def theirs(some: Any) -> str:
            whole = {"truncation": False, "return_attention_mask": True, "return_tensors": "pt"}
            inputs = processor(some, sampling_rate=RATE, **whole).to(options.device, model.dtype)
            tokens = model.generate(**inputs, return_timestamps=True, num_beams=1)
            return str(processor.decode(tokens[0], skip_special_tokens=True))

        contenders |= on_samples(f"transformers, {model.dtype}", theirs)
    return "audio seconds/s", len(samples) / RATE, contenders


def _adapters(options: Options, peers: FeatureInputs) -> tuple[str, float, dict[str, Contender]]:
    if not peers.loras:
        raise SetupError("the workload adapters needs one or more of --lora PATH")
    llm, rng = LLM(**asdict(options)), random.Random(0)
    loras = [LoRARequest(path, number, path) for number, path in enumerate(peers.loras)]
    vocabulary = range(llm._service.engine.limits.vocabulary)

    def batch(each: list[Any]) -> Contender:
        def run(brief: bool) -> None:
            tokens = 2 if brief else TOKENS
            prompts: Any = [
                {"prompt_token_ids": rng.choices(vocabulary, k=tokens)} for _ in range(STREAMS)
            ]
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            llm.generate(prompts, params, lora_request=(each * STREAMS)[:STREAMS], use_tqdm=False)

        return run

    return "tokens/s", STREAMS * TOKENS, {"adapters": batch(loras), "base": batch([None])}


FEATURE_WORKLOADS = {"embed": _embed, "image": _image, "speech": _speech, "adapters": _adapters}


def measure_feature(
    options: Options, name: str, peers: FeatureInputs, runs: int
) -> tuple[str, list[FeatureResult]]:
    options = replace(options, device=choose_device(options))
    unit, work, contenders = FEATURE_WORKLOADS[name](options, peers)
    names, outputs = list(contenders), {}
    seconds: dict[str, list[float]] = {one: [] for one in names}
    for run in contenders.values():
        run(True)
    for round in range(runs):
        for one in names[round % len(names) :] + names[: round % len(names)]:
            logger.info(f"{one}: round {round + 1} of {runs}")
            started = time.perf_counter()
            outputs[one] = contenders[one](False)
            seconds[one].append(time.perf_counter() - started)

    def result(one: str) -> FeatureResult:
        ratios = (own / first for own, first in zip(seconds[one], seconds[names[0]], strict=True))
        exact = outputs.get("sentence-transformers")
        cosine = None if exact is None else float((_unit(outputs[one]) * _unit(exact)).sum(1).min())
        return FeatureResult(
            one, work / statistics.median(seconds[one]), statistics.median(ratios), cosine
        )

    return unit, list(map(result, names))


def _unit(vectors: Any) -> Any:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
