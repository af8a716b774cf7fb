"""The Python API's arguments, in vLLM's forms."""

from collections.abc import Collection, Iterable, Mapping, Sized
from dataclasses import replace
from typing import Any, NotRequired, TypedDict, TypeVar, cast

from tokenmill.errors import RequestError
from tokenmill.params import LoRARequest
from tokenmill.text.content_parts import KINDS, MediaInput, plural
from tokenmill.text.prompt import Prompt

T = TypeVar("T")


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: str | TextPrompt | TokensPrompt
    decoder_prompt: NotRequired[str | TextPrompt | TokensPrompt | None]


PromptType = str | TextPrompt | TokensPrompt | ExplicitEncoderDecoderPrompt


def refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise RequestError(f"the argument {name} is not supported; leave it out", name)


def read_prompt(prompt: Any) -> Prompt:
    match prompt:
        case str():
            return Prompt(prompt)
        case {"encoder_prompt": source, **rest} if rest.keys() <= {"decoder_prompt"}:
            own = rest.get("decoder_prompt")
            return _pair(read_prompt(source), Prompt([]) if own is None else read_prompt(own))
        case {"prompt_token_ids": ids} if isinstance(ids, str) or not isinstance(ids, Collection):
            raise RequestError("prompt_token_ids must be a list of token ids", "prompt")
        case {"prompt_token_ids": content, **rest} | {"prompt": str(content), **rest}:
            if unknown := rest.keys() - TextPrompt.__annotations__.keys():
                first = min(map(str, unknown))
                raise RequestError(f"the prompt's key {first} is not supported", "prompt")
            salt, media = cast(str | None, rest.get("cache_salt")), rest.get("multi_modal_data")
            return Prompt(content, cache_salt=salt, media=_media(media or {}))
    raise RequestError(
        'a prompt is a string, {"prompt": ...} or {"prompt_token_ids": ...}', "prompt"
    )


def per_prompt(name: str, value: T | Collection[T], prompts: Sized) -> Collection[T]:
    if isinstance(value, str) or not isinstance(value, Collection):
        return [value] * len(prompts)
    if len(value) != len(prompts):
        raise RequestError(f"{name} has {len(value)} entries for {len(prompts)} prompts", name)
    return value


def read_prompts(prompts: PromptType | Iterable[PromptType]) -> list[Prompt]:
    return list(map(read_prompt, [prompts] if isinstance(prompts, str | Mapping) else prompts))


def read_input(prompt: Prompt) -> str | list[int]:
    """For an embedder or a classifier."""
    if prompt.media:
        raise RequestError(f"this model cannot read {plural(prompt.media[0].kind)}", "prompt")
    if prompt.encoder_input is not None:
        raise RequestError("encoder_prompt needs an encoder-decoder model", "prompt")
    return prompt.content if isinstance(prompt.content, str) else list(cast(Any, prompt.content))


def read_texts(name: str, prompts: PromptType | Iterable[PromptType]) -> list[str]:
    texts = list(map(read_input, read_prompts(prompts)))
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{name} must be text", name)
    return cast(list[str], texts)


def read_lora(lora: Any) -> LoRARequest | None:
    if lora is None or isinstance(lora, LoRARequest):
        return lora
    raise RequestError("lora_request must be a LoRARequest", "lora_request")


def _pair(source: Prompt, decoder: Prompt) -> Prompt:
    if source.encoder_input is not None or decoder.encoder_input is not None:
        raise RequestError("encoder_prompt and decoder_prompt must be plain prompts", "prompt")
    salt = decoder.cache_salt if source.cache_salt is None else source.cache_salt
    return replace(decoder, encoder_input=read_input(source), cache_salt=salt)


def _media(data: Any) -> list[MediaInput]:
    if not isinstance(data, Mapping) or data.keys() - set(KINDS):
        message = "multi_modal_data must have one or a list under image, video or audio"
        raise RequestError(message, "prompt")
    return [MediaInput(kind, one) for kind in KINDS for one in _listed(data.get(kind, []))]


def _listed(given: Any) -> Iterable[Any]:
    match given:
        case (_, int() | float()):  # A recording's samples and their rate.
            return [given]
    return given if isinstance(given, list | tuple) else [given]
