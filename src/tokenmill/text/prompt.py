"""A prompt in any of its forms, and its tokens."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import PromptTooLong, RequestError
from tokenmill.text import limits
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.content_parts import MediaInput, media_kind
from tokenmill.text.fim import FimFormat, Infill
from tokenmill.text.jinja import TooManySteps, counting_steps
from tokenmill.text.renderer import MARK
from tokenmill.text.template import Chat
from tokenmill.text.tokenizer import SHIELD, Tokenizer

_SAMPLE_CHARACTERS = 256
_PIECE_CHARACTERS = 32_768
_CUT_TOKENS = 64


@dataclass(frozen=True)
class Prompt:
    """A request's input, as text, token ids, a chat or a gap to fill in, before it is tokenised."""

    content: str | Sequence[int] | Chat | Infill
    add_special_tokens: bool = True
    cache_salt: str | None = None
    grammar_field: str = "structured_outputs"  # The one to blame for a bad grammar.
    rendered_from: Chat | None = None  # For token ids: the chat that they came from.
    media: Sequence[MediaInput] = ()  # Those of each kind are in the order of their markers.
    media_spans: Sequence[range] | None = None  # If the tokens have their placeholders already.
    chat_field: str = "messages"
    trusted: bool = False  # It comes from the program itself, and not from a client.
    # An encoder-decoder's source, as text, ids or features. With one, `content` is the decoder's.
    encoder_input: str | Sequence[int] | NDArray[np.float32] | None = None

    @property
    def has_media(self) -> bool:
        messages = self.content.messages if isinstance(self.content, Chat) else ()
        lists = (parts for one in messages if isinstance(parts := one.get("content"), list))
        return bool(self.media) or any(media_kind(part) for parts in lists for part in parts)

    @property
    def chat(self) -> Chat | None:
        return self.content if isinstance(self.content, Chat) else self.rendered_from

    @property
    def field(self) -> str:
        return self.chat_field if isinstance(self.content, Chat) else "prompt"


def encode_prompt(
    prompt: Prompt,
    chat_format: ChatFormat,
    context: int,
    *,
    counting: bool = False,
    expand: Callable[[str], tuple[str, str]] | None = None,
) -> tuple[str | None, list[int]]:
    """The prompt's text, if it has one, and its tokens. Only `counting` may pass the context.

    `expand` puts in the placeholders of media. It gives the text to return, and that to tokenise.
    """
    content, tokenizer, field = prompt.content, chat_format.tokenizer, prompt.field
    if not tokenizer.size and isinstance(content, str | Chat):
        raise RequestError("this model has no tokenizer; send token ids", field)
    if isinstance(content, Chat):
        if not counting and len(content.messages) > context:
            raise PromptTooLong(field, len(content.messages), context, at_least=True)
        _check_chat(content, tokenizer, context, field)
        content = _render(content, chat_format, field)
    if not isinstance(content, str):
        assert not isinstance(content, Infill)
        return None, list(content)
    shown, content = expand(content) if expand else (None, content)
    _check_characters(len(content), limits.most_characters(context), context, field)
    if counting:
        check_countable(content, tokenizer, context, field)
    elif (least := _least_tokens(content, tokenizer, context)) > context:
        raise PromptTooLong(field, least, context, at_least=True)
    content = well_formed(content)
    tokens = tokenizer.encode(content, add_special_tokens=prompt.add_special_tokens)
    if counting:
        limits.check_counted(len(tokens), context, field)
    return (well_formed(shown) if shown else content).replace(SHIELD, ""), tokens


def encode_infill(prompt: Prompt, fim: FimFormat, context: int) -> list[int]:
    """The tokens of a prompt that is an `Infill`."""
    infill, field = prompt.content, prompt.field
    assert isinstance(infill, Infill)
    text = "".join(infill.texts())
    _check_characters(len(text), limits.most_characters(context), context, field)
    _check_controls(text, fim.tokenizer, "a prompt", field)
    if not infill.trims and (least := _least_tokens(text, fim.tokenizer, context)) > context:
        raise PromptTooLong(field, least, context, at_least=True)
    return fim.encode(infill, context, prompt.add_special_tokens)


def check_countable(text: str, tokenizer: Tokenizer, context: int, field: str) -> None:
    """Refuses, before it is tokenised, a text that is far too long to have its tokens counted."""
    _check_characters(len(text), limits.most_characters(context), context, field)
    least = _least_tokens(text, tokenizer, limits.most_counted_tokens(context))
    limits.check_counted(least, context, field)


def _check_characters(count: int, most: int, context: int, field: str) -> None:
    """Agents read the error as too many tokens, and compact their history."""
    if count > most:
        error = PromptTooLong(field, count // limits.CHARACTERS_A_TOKEN, context)
        error.args = (f"{field} may have {most:,} characters, and has at least {count:,}",)
        raise error


def _check_chat(chat: Chat, tokenizer: Tokenizer, context: int, field: str) -> None:
    """Measures all that the template is given, before any of it is copied."""
    if len(chat.messages) > limits.MAX_MESSAGES:
        raise RequestError(f"{field} may have {limits.MAX_MESSAGES:,} messages", field)
    level: list[Any] = [chat.messages, chat.documents, chat.template_kwargs]
    texts, values = list[str](), 0
    while level:
        texts += [one for one in level if isinstance(one, str)]
        nests: list[Collection[Any]] = [one for one in level if isinstance(one, list | tuple)]
        for mapping in (one for one in level if isinstance(one, dict)):
            nests += mapping.keys(), mapping.values()
        if (values := values + sum(map(len, nests))) > limits.MAX_CHAT_VALUES:
            raise RequestError(f"a chat may have {limits.MAX_CHAT_VALUES:,} keys and values", field)
        level = [one for nest in nests for one in nest]
    # Twice a prompt's limit, since templates drop the reasoning of earlier turns.
    characters = sum(map(len, texts))
    _check_characters(characters, 2 * limits.most_characters(context), context, field)
    _check_controls("".join(texts), tokenizer, "a chat", field)


def _check_controls(text: str, tokenizer: Tokenizer, subject: str, field: str) -> None:
    most = limits.MAX_QUOTED_CONTROLS
    if len(text) > most and tokenizer.count_controls(text, most + 1) > most:
        raise RequestError(f"{subject} may have the text of {most:,} control tokens", field)


def _render(chat: Chat, chat_format: ChatFormat, field: str) -> str:
    try:
        with counting_steps(limits.stop_if_abandoned):
            return chat_format.render(chat)
    except TooManySteps as error:
        raise RequestError(str(error), field) from None


def well_formed(text: str) -> str:
    """With U+FFFD for half of a surrogate pair, which JavaScript leaves where it cuts a string."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _least_tokens(text: str, tokenizer: Tokenizer, most: int) -> int:
    """Shows that a text has over `most` tokens, without the memory that tokenising it whole takes.

    It is 0 if samples of the text suggest that it has few enough.
    """

    def count(start: int, size: int) -> int:
        return len(tokenizer.encode(well_formed(text[start : start + size])))

    if len(text) <= min(limits.CHARACTERS_A_TOKEN * most, 2 * _PIECE_CHARACTERS):
        return 0
    # A client cannot foresee the hash, and so cannot make the samples unlike the rest.
    stride = _SAMPLE_CHARACTERS * max(len(text) // _PIECE_CHARACTERS * 2, 1)
    starts = range(hash(text) % stride, len(text), stride)
    sampled = sum(count(start, _SAMPLE_CHARACTERS) for start in starts)
    if sampled * stride / _SAMPLE_CHARACTERS <= 1.25 * most:
        return 0
    least = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        limits.stop_if_abandoned()
        # The margin is for the tokens near each cut, which the rest of the text may change.
        if (least := least + count(start, _PIECE_CHARACTERS) * 19 // 20 - _CUT_TOKENS) > most:
            break
    return least


def assistant_mask(
    chat: Chat, chat_format: ChatFormat, add_special_tokens: bool
) -> list[int] | None:
    """1 for each token that the template's `generation` blocks cover. None if it has none."""
    if not (chat_format.template and chat_format.template.marks_generation):
        return None
    pieces = well_formed(chat_format.render(chat, marked=True)).split(MARK)
    inside = "".join("01"[index % 2] * len(piece) for index, piece in enumerate(pieces))
    places = chat_format.tokenizer.places("".join(pieces), add_special_tokens=add_special_tokens)
    return [int("1" in inside[start:end]) for start, end in places]
