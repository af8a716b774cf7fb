"""The inputs of an embedder or a classifier: texts and pairs of them, as tokens."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tokenizers

from tokenmill.errors import RequestError
from tokenmill.text import limits
from tokenmill.text.pair_template import PairTemplate
from tokenmill.text.prompt import well_formed

CHARACTERS_A_TOKEN = 100  # No more of a text is read than this, for each token that may stay.
_LONGEST = 250_000  # Nor more than this, unless the context is large.
# Texts and characters that are tokenised together. An encoding takes 150 bytes a token or more.
_AT_ONCE, _CHARACTERS_AT_ONCE = 32, 200_000

Text = tuple[str] | tuple[str, str]


@dataclass(frozen=True)
class ReadOptions:
    """How a request's inputs become tokens."""

    add_special_tokens: bool = True
    truncate: bool | None = None  # Cut what is too long. None leaves it to --truncate-inputs.
    keep_end: bool = False  # A cut takes a text's start.
    max_text_tokens: tuple[int, int] = (0, 0)  # For each text of a pair. 0 is no limit.
    input_type: str | None = None  # Such as "query". It picks a prompt, if the model has one.
    instruction: str | None = None  # For a reranker's template, in place of the model's prompt.
    own_ids_only: bool = False  # Refuse token ids that seem to be another tokenizer's.
    tenant: str = ""  # Whose share of the engine they use.
    limited: bool = False  # They come from a client, so their total size has a limit.


class Passage(NamedTuple):
    """One input of an embedder or a classifier, in tokens."""

    tokens: list[int]
    types: list[int]
    prompt_tokens: int = 0  # How many of the first tokens are the prompt's, or come before it.
    truncated: bool = False


class PassageReader:
    """Tokenises and truncates the inputs of an embedder or a classifier."""

    def __init__(
        self, inner: tokenizers.Tokenizer, lower_case: bool, template: PairTemplate | None
    ) -> None:
        self._inner, self._lower_case, self._template = inner, lower_case, template

    def read(
        self, texts: Sequence[Text], prompt: str, most: int, options: ReadOptions, field: str
    ) -> list[Passage]:
        """Each text after the prompt, in at most `most` tokens. A cut spares the special ones."""
        passages, total = list[Passage](), 0
        for some in _batches(texts):
            limits.stop_if_abandoned()
            read = self._templated if self._template and len(some[0]) == 2 else self._plain
            for passage in read(some, self._normalised(prompt), most, options, field):
                passages.append(passage)
                total += len(passage.tokens)
            if options.limited:
                limits.check_request(total, field)
        return passages

    def _plain(
        self, texts: list[Text], prompt: str, most: int, options: ReadOptions, field: str
    ) -> Iterator[Passage]:
        special = options.add_special_tokens
        mask = self._inner.encode(prompt, add_special_tokens=special).special_tokens_mask
        prompt_tokens = len(mask) - sum(mask[-1:]) if prompt else 0
        clipped = [_clipped(text, most, options, field) for text in texts]
        each = (tuple(map(self._normalised, text)) for text in clipped)
        inputs = [(prompt + one, *other) if other else prompt + one for one, *other in each]
        encodings = self._inner.encode_batch_fast(inputs, add_special_tokens=special)
        for text, read, one in zip(texts, clipped, encodings, strict=True):
            tokens, types = one.ids, one.type_ids
            if len(one) > most or any(options.max_text_tokens):
                owners = [None] * prompt_tokens + one.sequence_ids[prompt_tokens:]
                kept = _kept_places(owners, most, options, field)
                tokens, types = [tokens[at] for at in kept], [types[at] for at in kept]
            yield Passage(tokens, types, prompt_tokens, len(tokens) < len(one) or read != text)

    def _templated(
        self, pairs: list[Text], prompt: str, most: int, options: ReadOptions, field: str
    ) -> Iterator[Passage]:
        """A cut spares the template's own text."""
        template = self._template
        assert template
        if options.instruction:
            template.check_instruction()
            prompt = self._normalised(options.instruction)
        for pair in pairs:
            query, document = map(self._normalised, read := _clipped(pair, most, options, field))
            written = template.write(query, document, prompt)
            tokens = whole = template.tokens(written)
            if len(whole) > most or any(options.max_text_tokens):
                kept = _kept_places(template.owners(written), most, options, field)
                tokens = [whole[at] for at in kept]
            yield Passage(tokens, [0] * len(tokens), truncated=tokens != whole or read != pair)

    def read_ids(self, ids: list[int], most: int, options: ReadOptions, field: str) -> Passage:
        """Token ids are taken as they are, with no prompt. A cut spares their frame."""
        head, tail = self._frame
        framed = ids[: len(head)] == head and ids[len(ids) - len(tail) :] == tail
        if options.own_ids_only and not (framed if head or tail else self._would_write(ids)):
            raise self._foreign_ids(field)
        tokens = ids
        if len(ids) > most:
            before, after = (len(head), len(tail)) if framed else (0, 0)
            owners = [None] * before + [0] * (len(ids) - before - after) + [None] * after
            tokens = [ids[at] for at in _kept_places(owners, most, options, field)]
        return Passage(tokens, [0] * len(tokens), truncated=len(tokens) < len(ids))

    def _normalised(self, text: str) -> str:
        text = well_formed(text)
        return text.lower() if self._lower_case else text

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        sample = self._inner.encode("a")
        added = [at for at, owner in enumerate(sample.sequence_ids) if owner is None]
        before = sum(at == count for count, at in enumerate(added))
        return sample.ids[:before], [sample.ids[at] for at in added[before:]]

    def _would_write(self, ids: list[int]) -> bool:
        """Whether the ids' text gives them back. Another tokenizer's ids seldom do."""
        size = self._inner.get_vocab_size()
        if not all(type(id) is int and 0 <= id < size for id in ids):
            return False
        [text] = self._inner.decode_batch([ids], skip_special_tokens=False)
        return bool(self._inner.encode_batch_fast([text])[0].ids == ids)

    def _foreign_ids(self, field: str) -> RequestError:
        head, tail = self._frame
        frame = ", ".join(map(str, [*head, "...", *tail]))
        cause = f"frames them as [{frame}]" if head or tail else "would not write them"
        return RequestError(
            f"{field} has token ids that seem to be another tokenizer's, since this model's "
            f"{cause}. Send text: in LangChain's OpenAIEmbeddings, set "
            "check_embedding_ctx_length=False. To embed the ids as they are, pass "
            "add_special_tokens: false",
            field,
        )


def _too_long(field: str, size: str, context: int) -> RequestError:
    return RequestError(
        f"this model's maximum context length is {context} tokens, but an input has {size}; "
        "shorten it, pass truncate or truncate_prompt_tokens, or serve with --truncate-inputs",
        field,
        "context_length_exceeded",
    )


def _batches(texts: Sequence[Text]) -> Iterator[list[Text]]:
    batch, characters = list[Text](), 0
    for text in texts:
        size = sum(map(len, text))
        if batch and (len(batch) == _AT_ONCE or characters + size > _CHARACTERS_AT_ONCE):
            yield batch
            batch, characters = [], 0
        batch.append(text)
        characters += size
    if batch:
        yield batch


def _clipped(text: Text, most: int, options: ReadOptions, field: str) -> tuple[str, ...]:
    """As much of a vast text as is worth tokenising, if `most` tokens may stay."""
    longest = min(most * CHARACTERS_A_TOKEN, max(_LONGEST, most * limits.CHARACTERS_A_TOKEN))
    for part, limit in zip(text, options.max_text_tokens, strict=False):
        if len(part) > longest and not (options.truncate or limit):
            raise _too_long(field, f"more than {longest:,} characters", most)
    return tuple(part[-longest:] if options.keep_end else part[:longest] for part in text)


def _kept_places(
    owners: Sequence[int | None], most: int, options: ReadOptions, field: str
) -> list[int]:
    """The places of the tokens that a cut leaves. The longer of a pair is cut first.

    `owners` says which text of the pair each token is from, or has None for one that must stay.
    """
    fixed, *texts = ([at for at, one in enumerate(owners) if one == n] for n in (None, 0, 1))
    capped = zip(texts, options.max_text_tokens, strict=True)
    sizes = [min(len(text), limit or len(text)) for text, limit in capped]
    if sum(sizes) > (remaining := most - len(fixed)):
        if not options.truncate:
            raise _too_long(field, f"{sum(sizes) + len(fixed)} tokens", most)
        if remaining < 1:
            message = "truncate_prompt_tokens leaves no room for text"
            raise RequestError(message, "truncate_prompt_tokens")
        shorter = int(sizes[1] < sizes[0])
        sizes[shorter] = min(sizes[shorter], remaining // 2)
        sizes[1 - shorter] = remaining - sizes[shorter]
    kept = (
        text[len(text) - size :] if options.keep_end else text[:size]
        for text, size in zip(texts, sizes, strict=True)
    )
    return sorted(itertools.chain(fixed, *kept))
