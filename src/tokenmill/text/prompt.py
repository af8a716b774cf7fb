"""A prompt in any of its forms, and its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.errors import PromptTooLong, RequestError
from tokenmill.text.parts import Picture, media_kind
from tokenmill.text.profile import Profile
from tokenmill.text.renderer import MARK
from tokenmill.text.template import Chat
from tokenmill.text.tokenizer import SHIELD, Tokenizer


@dataclass(frozen=True)
class Prompt:
    content: str | Sequence[int] | Chat
    add_special_tokens: bool = True
    cache_salt: str | None = None
    grammar_field: str = "structured_outputs"  # The one to blame for a bad grammar.
    rendered_from: Chat | None = None  # For token ids: the chat that steers their reply.
    pictures: Sequence[Picture] = ()  # One for each image token.
    places: Sequence[range] | None = (
        None  # Where they are, if the tokens have room for them already.
    )
    chat_field: str = "messages"
    trusted: bool = False  # It comes from the program itself, and not from a client.

    @property
    def has_media(self) -> bool:
        messages = self.content.messages if isinstance(self.content, Chat) else ()
        lists = (parts for one in messages if isinstance(parts := one.get("content"), list))
        return bool(self.pictures) or any(media_kind(part) for parts in lists for part in parts)

    @property
    def chat(self) -> Chat | None:
        return self.content if isinstance(self.content, Chat) else self.rendered_from

    @property
    def field(self) -> str:
        return self.chat_field if isinstance(self.content, Chat) else "prompt"


def encode_prompt(
    prompt: Prompt, profile: Profile, context: int | None
) -> tuple[str | None, list[int]]:
    """The prompt's text, if it has one, and its tokens."""
    content, tokenizer = prompt.content, profile.tokenizer
    if not tokenizer.size and isinstance(content, str | Chat):
        raise RequestError("this model has no tokenizer; send token ids", prompt.field)
    if isinstance(content, Chat):
        if context and len(content.messages) > context:
            raise PromptTooLong(prompt.field, len(content.messages), context, at_least=True)
        content = profile.render(content)
    if not isinstance(content, str):
        return None, list(content)
    content = well_formed(content)
    text = content.replace(SHIELD, "")
    if context and (least := _least_tokens(content, tokenizer, context)) > context:
        raise PromptTooLong(prompt.field, least, context, at_least=True)
    return text, tokenizer.encode(content, add_special_tokens=prompt.add_special_tokens)


def well_formed(text: str) -> str:
    """With U+FFFD for half of a surrogate pair, which JavaScript leaves where it cuts a string."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _least_tokens(text: str, tokenizer: Tokenizer, context: int) -> int:
    """Shows that a vast text cannot fit, without the seconds that tokenising all of it takes."""
    if len(text) <= 16 * context:
        return 0
    least, head = len(text.replace(SHIELD, "")) // tokenizer.longest_token, 8 * context
    while least <= context and 2 * head < len(text):
        # The margin is for the tokens near the cut, which the rest of the text may change.
        least = len(tokenizer.encode(text[:head])) * 9 // 10 - tokenizer.longest_token
        head *= 2
    return least


def assistant_mask(chat: Chat, profile: Profile, add_special_tokens: bool) -> list[int] | None:
    """1 for each token that the template's `generation` blocks cover. None if it has none."""
    if not (profile.template and profile.template.marks_generation):
        return None
    pieces = well_formed(profile.render(chat, marked=True)).split(MARK)
    inside = "".join("01"[index % 2] * len(piece) for index, piece in enumerate(pieces))
    places = profile.tokenizer.places("".join(pieces), add_special_tokens=add_special_tokens)
    return [int("1" in inside[start:end]) for start, end in places]
