"""What tokenizer_config.json and its older companions say of a tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenmill.weights.files import read_json

FILES = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
# A setting of our own: the token that each chat starts with, whether or not the template writes it.
CHAT_START = "chat_start_token"

_END = "<|endoftext|>"
_LLAMA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_QWEN = {"eos": _END, "unk": _END, "pad": _END}
_ROBERTA = _LLAMA | {"sep": "</s>", "cls": "<s>", "pad": "<pad>", "mask": "<mask>"}
# The special tokens that each of transformers' classes has unless the files name others.
_DEFAULT_TOKENS = {
    "GPT2": {"bos": _END, "eos": _END, "unk": _END},
    "Qwen2": _QWEN,
    "Qwen3_5": _QWEN,
    "Llama": _LLAMA,
    "Gemma": {name: f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "Bert": {name: f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
}
# The class for a folder that names none, by the start of its model_type.
_CLASSES = {
    "gpt2": "GPT2",
    "qwen3_5": "Qwen3_5",
    "qwen": "Qwen2",
    "gemma": "Gemma",
    "bert": "Bert",
    "distilbert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


@dataclass(frozen=True)
class TokenizerSettings:
    """What a folder states of its tokenizer, and what that tokenizer's class implies."""

    folder: Path
    model_type: str
    kind: str  # The class in transformers, such as "Qwen2" for Qwen2TokenizerFast.
    stated: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "TokenizerSettings":
        config = read_json(folder / "config.json", optional=True)
        stated = read_json(folder / "tokenizer_config.json", optional=True)
        if "added_tokens_decoder" not in stated:  # That key replaced the older files.
            stated |= read_json(folder / "special_tokens_map.json", optional=True)
        if isinstance(named := stated.get("extra_special_tokens"), dict):
            stated |= named
        model_type = str(config.get("model_type"))
        usual = next((kind for start, kind in _CLASSES.items() if model_type.startswith(start)), "")
        kind = str(stated.get("tokenizer_class") or config.get("tokenizer_class") or usual)
        kind = kind.removesuffix("Fast").removesuffix("Tokenizer").replace("DistilBert", "Bert")
        if usual == "Qwen3_5" and kind == "Qwen2":  # Its published files name the older class.
            kind = usual
        return cls(folder, model_type, kind, stated)

    def with_defaults(self) -> dict[str, Any]:
        """The settings, with the special tokens that their class implies."""
        tokens = _DEFAULT_TOKENS.get(self.kind, {})
        if not tokens and not (self.folder / "tokenizer.json").exists():
            tokens = _LLAMA  # As SentencePiece and Tekken name them.
        return {f"{name}_token": text for name, text in tokens.items()} | self.stated

    def token(self, name: str) -> str | None:
        return token_text(self.with_defaults().get(f"{name}_token"))

    def listed_tokens(self) -> dict[int, AddedToken]:
        """The tokens that are listed with ids, in the order of those."""
        special = set(map(token_text, self._special_tokens(self.with_defaults())))
        if (listed := self.stated.get("added_tokens_decoder")) is None:
            ids = read_json(self.folder / "added_tokens.json", optional=True)
            listed = {id: {"content": text, "special": text in special} for text, id in ids.items()}
        return {int(id): _added_token(listed[id]) for id in sorted(listed, key=int)}

    def add_tokens(self, tokenizer: Tokenizer) -> None:
        """Adds the listed and the special tokens. A new one takes the next free id."""
        own = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        listed = {token.content: token for token in self.listed_tokens().values()}
        if "added_tokens_decoder" in self.stated:  # Its flags overrule the tokenizer's own.
            new = {text: one for text, one in listed.items() if repr(one) != repr(own.get(text))}
        else:
            new = {text: one for text, one in listed.items() if text not in own}
        stated = list(self._special_tokens(self.stated))
        for value in self._special_tokens(self.with_defaults()):
            if not (text := token_text(value)) or text in own or text in new:
                continue
            # A class's default that the vocabulary lacks has no embedding.
            if value in stated or tokenizer.token_to_id(text) is not None:
                fields = value if isinstance(value, dict) else {"content": text}
                new[text] = _added_token({"special": True} | fields)
        if new:
            tokenizer.add_tokens(list(new.values()))

    @staticmethod
    def _special_tokens(settings: dict[str, Any]) -> Iterator[Any]:
        """In the order in which transformers adds them."""
        usual = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
        others = [name for name in settings if name.endswith("_token") and name not in usual]
        yield from map(settings.get, usual + others)
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        yield from extra if isinstance(extra, list) else ()


def token_text(value: Any) -> str | None:
    """A setting gives a token as its text, or as an object with its flags."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def _added_token(fields: dict[str, Any]) -> AddedToken:
    flags = {flag: fields[flag] for flag in _FLAGS if flag in fields}
    return AddedToken(fields["content"], **flags)
