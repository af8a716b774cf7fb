"""What a model's generation_config.json asks of sampling, and what of that is not honoured."""

import reprlib
from typing import Any, NamedTuple

from tokenmill.errors import RequestError, SetupError
from tokenmill.models.config import Config
from tokenmill.params import SamplingParams
from tokenmill.sampling.finish import Limits
from tokenmill.sampling.output_rules import OutputRules, TimestampRules
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.tokenizer import Tokenizer

# Settings that change a reply in transformers or llama.cpp and not here, each with its off value.
_NOT_HONOURED: dict[str, Any] = {
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "mirostat": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "penalty_last_n": -1,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
    "xtc_probability": 0,
}
# Those of them that an encoder-decoder honours.
_RULES = "forced_bos_token_id", "forced_eos_token_id", "min_length", "no_repeat_ngram_size"


class TextSettings(NamedTuple):
    """What a generator's frontend and sampling go by, from its files and the options."""

    chat_format: ChatFormat
    defaults: dict[str, Any]  # Fields of `SamplingParams`.
    limits: Limits


def with_decoder_settings(generation: Config, config: Config) -> Config:
    """An encoder-decoder's generation config. Older models keep it in config.json."""
    start = {"decoder_start_token_id": config.get("decoder_start_token_id")}
    values = start | (generation.values or config.values)
    longest = values.pop("max_length", None)
    # Whisper's is its context. The others' counts the start token.
    if isinstance(longest, int) and longest != config.get("max_target_positions"):
        values["max_new_tokens"] = values.get("max_new_tokens") or longest - 1
    return Config(values)


def decoder_rules(generation: Config, tokenizer: Tokenizer, vocabulary: int) -> OutputRules:
    def token(name: str) -> int | None:
        is_set = generation.get(name) is not None
        return generation.size(name, least=0, most=vocabulary - 1) if is_set else None

    return OutputRules(
        token("forced_bos_token_id"),
        token("forced_eos_token_id"),
        generation.size("min_length", 0, least=0),
        generation.size("no_repeat_ngram_size", 0, least=0),
        generation.get("early_stopping") is True,
        _timestamp_rules(generation, tokenizer, vocabulary),
    )


def _timestamp_rules(
    generation: Config, tokenizer: Tokenizer, vocabulary: int
) -> TimestampRules | None:
    without, end = map(tokenizer.token_id, ("<|notimestamps|>", "<|endoftext|>"))
    if without is None or end is None or not end < without < vocabulary - 1:
        return None
    latest = generation.size("max_initial_timestamp_index", 50, least=0)
    return TimestampRules(without + 1, end, vocabulary, latest)


def sampling_defaults(generation: Config, is_encoder_decoder: bool = False) -> dict[str, Any]:
    """Fields of `SamplingParams`, which a request may override."""
    alike = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
    names = {name: name for name in alike}
    names |= {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
    if is_encoder_decoder:  # Their configs count on transformers' default, which is not to sample.
        generation = generation.with_defaults(do_sample=False)
        names["length_penalty"] = "length_penalty"
    defaults = {ours: v for name, ours in names.items() if (v := generation.get(name)) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise _mend(str(error)) from error
    return defaults


def end_tokens(
    generation: Config, config: Config, chat_format: ChatFormat, vocabulary: int
) -> frozenset[int]:
    """Those of the model's files, and its template's: a fine-tune often keeps the base's files."""
    ends = generation.items("eos_token_id") or config.items("eos_token_id")
    ends = ends or config.part("text_config").items("eos_token_id")
    ends = [*ends, chat_format.tokenizer.named_id("eos_token"), *chat_format.turn_end_ids]
    return frozenset(id for id in ends if isinstance(id, int) and 0 <= id < vocabulary)


def suppressed_tokens(
    generation: Config, vocabulary: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tokens that are never drawn, and those that are not drawn first."""

    def listed(name: str) -> set[int]:
        return set(_token_ids(name, generation.items(name)))

    def in_vocabulary(ids: set[int]) -> tuple[int, ...]:
        return tuple(sorted(id for id in ids if 0 <= id < vocabulary))

    words = (_token_ids("bad_words_ids", word) for word in generation.items("bad_words_ids"))
    # As in transformers, a bad word does not bar an end token.
    ends = generation.items("eos_token_id")
    always = listed("suppress_tokens") | {w[0] for w in words if len(w) == 1 and w[0] not in ends}
    first = listed("begin_suppress_tokens") - always
    return in_vocabulary(always), in_vocabulary(first)


def not_honoured(generation: Config, context: int, is_encoder_decoder: bool = False) -> list[str]:
    """The settings that would change a reply, and have no effect here."""
    names = [name for name, off in _NOT_HONOURED.items() if generation.get(name, off) != off]
    if is_encoder_decoder:
        names = [name for name in names if name not in _RULES]
    longest = generation.get("max_length")
    if isinstance(longest, int) and longest < context and not generation.get("max_new_tokens"):
        names.append("max_length")
    if any(len(word) > 1 for word in generation.items("bad_words_ids")):
        names.append("bad_words_ids of several tokens")
    return names


def _token_ids(name: str, ids: Any) -> list[int]:
    if not (isinstance(ids, list) and all(type(id) is int for id in ids)):
        raise _mend(f"{name} has {reprlib.repr(ids)}, which is no list of token ids")
    return ids


def _mend(problem: str) -> SetupError:
    return SetupError(f"in the model's generation config, {problem}; mend it")
