"""The inputs of an embedder or a classifier: texts and pairs of them, as tokens."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from tokenmill.errors import RequestError

CHARACTERS_A_TOKEN = 100  # No more of a text is read than this, for each token that may stay.
_AT_ONCE = 32  # An encoding takes about 150 bytes a token, until it is cut.

Text = tuple[str] | tuple[str, str]


class Passage(NamedTuple):
    tokens: list[int]
    types: list[int]


class PassageReader:
    def __init__(self, inner: tokenizers.Tokenizer, lower_case: bool) -> None:
        inner.no_padding()
        inner.no_truncation()
        self._inner, self._lower_case = inner, lower_case

    def read(
        self, texts: Sequence[Text], special: bool, most: int, cut: bool, field: str
    ) -> list[Passage]:
        """With `cut`, each is shortened to `most` tokens, and keeps its special ones."""
        passages = []
        for first in range(0, len(texts), _AT_ONCE):
            inputs = [
                self._checked(text, most, cut, field) for text in texts[first : first + _AT_ONCE]
            ]
            for one in self._inner.encode_batch_fast(inputs, add_special_tokens=special):
                if len(one) > most and not cut:
                    raise too_long(field, f"{len(one)} tokens", most)
                passages.append(
                    _shortened(one, most) if len(one) > most else Passage(one.ids, one.type_ids)
                )
        return passages

    def _checked(self, text: Text, most: int, cut: bool, field: str) -> str | tuple[str, ...]:
        longest = most * CHARACTERS_A_TOKEN
        if not cut and max(map(len, text)) > longest:
            raise too_long(field, f"more than {longest:,} characters", most)
        if any(re.search("[\ud800-\udfff]", part) for part in text):
            raise RequestError(f"{field} holds a lone surrogate, which is not text", field)
        parts = [part[:longest].lower() if self._lower_case else part[:longest] for part in text]
        return tuple(parts) if parts[1:] else parts[0]

    def prompt_tokens(self, prompt: str, special: bool) -> int:
        """How many of a passage's first tokens are this prompt's, or come before it."""
        mask = self._inner.encode(prompt, add_special_tokens=special).special_tokens_mask
        return len(mask) - sum(mask[-1:]) if prompt else 0


def too_long(field: str, size: str, context: int) -> RequestError:
    return RequestError(
        f"this model's maximum context length is {context} tokens, but an input has {size}; "
        "shorten it, or pass truncate_prompt_tokens",
        field,
        "context_length_exceeded",
    )


def _shortened(encoding: tokenizers.Encoding, most: int) -> Passage:
    """The longer of a pair loses its end first."""
    owners = encoding.sequence_ids
    if (room := most - owners.count(None)) < 1:
        raise RequestError(
            "truncate_prompt_tokens leaves no room for text", "truncate_prompt_tokens"
        )
    shorter = int(owners.count(1) < owners.count(0))
    left: dict[int | None, int] = {None: most, shorter: min(owners.count(shorter), room // 2)}
    left[1 - shorter] = room - left[shorter]
    passage = Passage([], [])
    for owner, token, kind in zip(owners, encoding.ids, encoding.type_ids, strict=True):
        left[owner] -= 1
        if left[owner] >= 0:
            passage.tokens.append(token)
            passage.types.append(kind)
    return passage
