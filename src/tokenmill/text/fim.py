"""Fill-in-the-middle (FIM): a prompt for the text between a prefix and a suffix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.errors import RequestError
from tokenmill.text.tokenizer import Tokenizer


class Snippet(NamedTuple):
    """A part of another file, which the model reads as context."""

    filename: str
    text: str


@dataclass(frozen=True)
class Infill:
    """The text around a cursor. The reply is what goes between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    snippets: Sequence[Snippet] = ()  # The oldest first.
    trims: bool = False  # What does not fit the context is left out, and not refused.
    min_indent: int = 0  # The reply ends at a new line with fewer spaces and tabs.
    max_seconds: float = 0  # If positive, it ends at the first newline so long after it began.
    field: str = "suffix"  # The one to blame if the model cannot fill in.

    @property
    def limits_lines(self) -> bool:
        return self.min_indent > 0 or self.max_seconds > 0

    def texts(self) -> list[str]:
        return [*(text for snippet in self.snippets for text in snippet), self.prefix, self.suffix]


class _Markers(NamedTuple):
    """The tokens that open each part, as a vocabulary spells them."""

    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False


_FAMILIES = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama
    _Markers("<PRE>", "<SUF>", "<MID>"),  # CodeLlama, in some conversions
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    _Markers("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _Markers("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)
_REPOSITORY = "<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>"
_FILE_SEPARATOR = "<|file_sep|>", "<file_sep>", "<|file_separator|>"
# A chat model lists only the end of a turn, but ends a middle as it did in pre-training.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<eos>"),  # noqa: RUF001
    *("▁<EOT>", "<EOT>", "<|EOT|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|filename|>", "<filename>", "<|reponame|>", "[MIDDLE]", *_REPOSITORY, *_FILE_SEPARATOR),
)
_CHARACTERS_A_TOKEN = 8  # More than code has. Trimming does not tokenise text that is further off.


class FimFormat:
    """Writes one model's FIM prompts. `end_ids` are the tokens that end a middle."""

    def __init__(self, tokenizer: Tokenizer, markers: _Markers) -> None:
        def ids(spellings: Iterable[str | None]) -> list[int]:
            found = (tokenizer.token_id(text) for text in spellings if text)
            return [id for id in found if id is not None]

        named = tokenizer.named_tokens
        self._prefix, self._suffix, *self._middle = own = ids(markers[:3])
        self._suffix_first = markers.suffix_first
        self._repository = ids([named.get("fim_rep_token"), *_REPOSITORY])[:1]
        self._separator = ids([named.get("fim_sep_token"), *_FILE_SEPARATOR])[:1]
        ends = ids([named.get("fim_pad_token"), *_ENDS])
        self.end_ids = frozenset([*own, *ends, *self._repository, *self._separator])
        self.tokenizer = tokenizer.with_controls(self.end_ids)

        word, framed = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=True)
        self._start = framed[: framed.index(word[0])]  # BOS, without any EOS after the text.
        # SentencePiece models saw a space before the prefix, and none before the suffix.
        self._space = " " if tokenizer.token_bytes(word[0]).startswith(b" ") else ""

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "FimFormat | None":
        """By the tokens that a GGUF file names, or else by their spelling."""
        prefix, suffix, middle = (
            tokenizer.named_tokens.get(f"fim_{part}_token") for part in ("pre", "suf", "mid")
        )
        families = list(_FAMILIES)
        if prefix and suffix and middle and prefix not in (one.prefix for one in families):
            families.insert(0, _Markers(prefix, suffix, middle))
        for markers in families:
            if all(tokenizer.token_id(text) is not None for text in markers[:3] if text):
                return cls(tokenizer, markers)
        return None

    def encode(self, infill: Infill, context: int, add_special_tokens: bool) -> list[int]:
        """Trimming gives snippets half of the context, and leaves an eighth for the reply.

        Their share is fixed, so that they stay a cached prefix while the cursor moves.
        """
        head = (self._start if add_special_tokens else []) + self._snippets(infill, context // 2)
        before, after = infill.prefix, infill.suffix
        if infill.trims:
            reach = _CHARACTERS_A_TOKEN * context
            before, after = before[-reach:], after[:reach]
        prefix, suffix = self._text(before and self._space + before), self._text(after)
        if infill.trims:
            room = max(context - context // 8 - len(head) - len(self._middle) - 2, 0)
            suffix = suffix[: max(room // 4, room - len(prefix))]
            prefix = prefix[max(len(prefix) + len(suffix) - room, 0) :]
        first, second = [self._prefix, *prefix], [self._suffix, *suffix]
        return head + (second + first if self._suffix_first else first + second) + self._middle

    def _snippets(self, infill: Infill, room: int) -> list[int]:
        """The newest that fit, as llama.cpp lays them out. Editors do not name the open file."""
        opening = self._repository and self._repository + self._text("myproject\n")
        closing = self._separator and self._separator + self._text("filename\n")
        room -= len(opening) + len(closing)
        kept: list[list[int]] = []
        for filename, text in reversed(infill.snippets):
            if infill.trims and len(filename) + len(text) > _CHARACTERS_A_TOKEN * room:
                break
            title = f"{filename}\n" if self._separator else "\n\n--- snippet ---\n\n"
            tokens = self._separator + self._text(title) + self._text(text)
            if (room := room - len(tokens)) < 0 and infill.trims:
                break
            kept.append(tokens)
        return [id for part in (opening, *reversed(kept), closing) for id in part] if kept else []

    def _text(self, text: str) -> list[int]:
        return self.tokenizer.encode_continuation(self.tokenizer.shield(text))


def cannot_fill_in(infill: Infill) -> RequestError:
    return RequestError(
        f"{infill.field} needs a model with fill-in-the-middle tokens, and this one has none; "
        "use a code model, such as Qwen2.5-Coder",
        infill.field,
    )
