"""What a model's generation_config.json asks of sampling, and what of that is not honoured."""

import reprlib
from typing import Any

from tokenmill.errors import RequestError, SetupError
from tokenmill.models.config import Config
from tokenmill.params import SamplingParams
from tokenmill.text.chat_format import ChatFormat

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


def sampling_defaults(generation: Config) -> dict[str, Any]:
    """Fields of `SamplingParams`, which a request may override."""
    names = {
        name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    }
    names |= {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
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

    words = (_token_ids("bad_words_ids", word) for word in generation.items("bad_words_ids"))
    # As in transformers, a bad word does not bar an end token.
    ends = generation.items("eos_token_id")
    always = listed("suppress_tokens") | {w[0] for w in words if len(w) == 1 and w[0] not in ends}
    always, first = (
        {id for id in ids if 0 <= id < vocabulary}
        for ids in (always, listed("begin_suppress_tokens"))
    )
    return tuple(sorted(always)), tuple(sorted(first - always))


def not_honoured(generation: Config, context: int) -> list[str]:
    """The settings that would change a reply, and have no effect here."""
    names = [name for name, off in _NOT_HONOURED.items() if generation.get(name, off) != off]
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
