"""Splits an encoder-decoder's prompt into the encoder's input and the decoder's first tokens."""

from dataclasses import replace

import numpy as np

from tokenmill.engine.interface import EncoderInput
from tokenmill.errors import PromptTooLong, RequestError
from tokenmill.frontend.checks import token_ids
from tokenmill.params import SamplingParams
from tokenmill.sampling.finish import Limits, output_rules
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.fim import Infill, cannot_fill_in
from tokenmill.text.prompt import Prompt, encode_prompt


def split_prompt(
    prompt: Prompt, params: SamplingParams, chat_format: ChatFormat, limits: Limits
) -> tuple[EncoderInput, str | None, list[int]]:
    """Gives the encoder's input, and the decoder's text and tokens.

    As in vLLM, a plain prompt is the encoder's.
    """
    assert limits.source
    if isinstance(prompt.content, Infill):
        raise cannot_fill_in(prompt.content)
    if prompt.media:
        raise RequestError(f"this model takes no {prompt.media[0].kind} in a prompt", prompt.field)
    given, text, tokens = prompt.encoder_input, None, list[int]()
    if given is not None:
        own = replace(prompt, add_special_tokens=False)
        text, tokens = encode_prompt(own, chat_format, limits.context)
    start = [limits.source.decoder_start]

    if shape := limits.source.features:
        if not isinstance(given, np.ndarray):
            message = "this model reads audio, not text; use /v1/audio/transcriptions"
            raise RequestError(message, prompt.field)
        if given.shape != shape or given.dtype != np.float32 or not np.isfinite(given).all():
            raise RequestError(f"the features must be finite float32 of shape {shape}", "prompt")
        # Whisper's prompts may have earlier text before the start token.
        return EncoderInput(limits.source.length, features=given), text, tokens or start

    if isinstance(given, np.ndarray):
        raise RequestError("this model reads text, not audio", prompt.field)
    source = prompt if given is None else replace(prompt, content=given)
    tokens = tokens if tokens[:1] == start else start + tokens
    first = limits.rules.forced_first
    if tokens == start and first is not None and output_rules(params, limits).forced_first is None:
        tokens.append(first)  # The request forbids it in the output, and the model needs it.
    return _text_input(source, chat_format, limits), text, tokens


def _text_input(prompt: Prompt, chat_format: ChatFormat, limits: Limits) -> EncoderInput:
    assert limits.source
    text, tokens = encode_prompt(prompt, chat_format, most := limits.source.length)
    if not tokens:
        raise RequestError("the encoder's prompt must not be empty", prompt.field)
    if len(tokens) > most:
        raise PromptTooLong(prompt.field, len(tokens), most)
    return EncoderInput(len(tokens), token_ids(prompt.field, tokens, limits), text=text)
