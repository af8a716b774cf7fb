"""The files that a tokenizer comes in, and a reader for each."""

import base64
import re
from collections.abc import Callable, Container
from pathlib import Path

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from tokenmill.errors import SetupError
from tokenmill.weights.files import check_not_pointer, list_files, read_json, read_text
from tokenmill.weights.vocabulary import bpe
from tokenmill.weights.vocabulary.encoders import word_pieces
from tokenmill.weights.vocabulary.settings import TokenizerSettings

# The first control tokens of a tekken.json that is too old to list them.
_TEKKEN_CONTROLS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
""".split()  # noqa: SIM905
# BertNormalizer's attributes, by their names in tokenizer_config.json.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def tokenizer_files(names: Container[str]) -> tuple[str, ...]:
    """Those of a folder's files that its tokenizer is read from. Empty if it has no tokenizer."""
    return next((files for files in _READERS if all(name in names for name in files)), ())


def read_tokenizer(folder: Path) -> Tokenizer:
    if not (files := tokenizer_files(list_files(folder))):
        *most, last = (" with ".join(files) for files in _READERS)
        raise SetupError(
            f"{folder} has no tokenizer; copy in its base model's {', '.join(most)} or {last}"
        )
    settings, file = TokenizerSettings.read(folder), folder / files[0]
    check_not_pointer(file)
    subject = f"{file} cannot be read"
    try:
        tokenizer = _READERS[files](file, settings)
        subject = f"tokenizer_config.json or added_tokens.json does not fit {file}"
        settings.add_tokens(tokenizer)
        _apply_class_settings(tokenizer, settings)
        if file.name != "tokenizer.json":  # That has its own, whatever add_bos_token says.
            tokenizer.post_processor = _frame(tokenizer, settings, file.name == "tekken.json")
    except SetupError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise SetupError(f"{subject} ({error}); download it again") from error
    return tokenizer


def _tokenizer_json(file: Path, settings: TokenizerSettings) -> Tokenizer:
    return Tokenizer.from_str(read_text(file))


def _vocab_and_merges(file: Path, settings: TokenizerSettings) -> Tokenizer:
    lines = read_text(file.with_name("merges.txt")).split("\n")
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    model = BPE(read_json(file), [(left, right) for left, right in pairs])
    if pattern := {"Qwen2": bpe.QWEN2, "Qwen3_5": bpe.QWEN35}.get(settings.kind):
        tokenizer = bpe.byte_level(model, [pattern])
        tokenizer.normalizer = normalizers.NFC()
        return tokenizer
    if settings.kind not in ("GPT2", "Roberta", "Bart", "CodeGen", "Longformer"):
        raise _unknown_class(file, settings)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _word_pieces(file: Path, settings: TokenizerSettings) -> Tokenizer:
    if settings.kind != "Bert":
        raise _unknown_class(file, settings)
    lines = read_text(file).removesuffix("\n").split("\n")
    ids = {line.rstrip(): id for id, line in enumerate(lines)}
    if (unknown := str(settings.token("unk"))) not in ids:
        raise ValueError(f"it lacks {unknown}")
    return word_pieces(ids, unknown)


def _tekken(file: Path, settings: TokenizerSettings) -> Tokenizer:
    content = read_json(file)
    config, listed = content["config"], content.get("special_tokens") or []
    controls = [one["token_str"] for one in sorted(listed, key=lambda one: one["rank"])]
    controls = controls or list(_TEKKEN_CONTROLS)
    if (count := config.get("default_num_special_tokens", len(controls))) > 1 << 20:
        raise ValueError(f"it claims {count:,} special tokens")
    controls += [f"<SPECIAL_{id}>" for id in range(len(controls), count)]
    size = config.get("default_vocab_size")  # The file has more tokens than the model.
    used = content["vocab"][: size and size - len(controls)]
    ranked = [base64.b64decode(one["token_bytes"]) for one in used]
    return bpe.from_ranks(ranked, config["pattern"], controls)


def _model_file(file: Path, settings: TokenizerSettings) -> Tokenizer:
    """SentencePiece's format or, as in Llama 3 and Kimi, tiktoken's lines of base64 and rank."""
    if not re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", data := file.read_bytes()):
        from tokenmill.weights.vocabulary.sentencepiece import read_sentencepiece

        return read_sentencepiece(data, settings)
    lines = sorted(map(bytes.split, data.strip().splitlines()), key=lambda line: int(line[1]))
    pattern = bpe.KIMI if settings.kind == "TikToken" else bpe.LLAMA3
    tokenizer = bpe.from_ranks([base64.b64decode(token) for token, _ in lines], pattern)
    listed = settings.listed_tokens()
    if (last := max(listed, default=0)) > 1 << 24:
        raise ValueError(f"an added token has the id {last:,}")
    ids = range(len(lines), last + 1)
    tokenizer.add_special_tokens([str(listed.get(id, f"<|reserved_token_{id}|>")) for id in ids])
    return tokenizer


# In order of preference.
_READERS: dict[tuple[str, ...], Callable[[Path, TokenizerSettings], Tokenizer]] = {
    ("tokenizer.json",): _tokenizer_json,
    ("tekken.json",): _tekken,
    ("tokenizer.model",): _model_file,
    ("tiktoken.model",): _model_file,
    ("sentencepiece.bpe.model",): _model_file,
    ("vocab.json", "merges.txt"): _vocab_and_merges,
    ("vocab.txt",): _word_pieces,
}


def _unknown_class(file: Path, settings: TokenizerSettings) -> SetupError:
    return SetupError(
        f"{file} does not say how text is cut into words, and the tokenizer_class "
        f"{settings.stated.get('tokenizer_class')!r} is not supported; add a tokenizer.json"
    )


def _apply_class_settings(tokenizer: Tokenizer, settings: TokenizerSettings) -> None:
    """In these classes the settings overrule even tokenizer.json."""
    stated, normalizer, splitter = settings.stated, tokenizer.normalizer, tokenizer.pre_tokenizer
    if settings.kind == "Bert" and isinstance(normalizer, normalizers.BertNormalizer):
        for name in _BERT_SETTINGS.keys() & stated.keys():
            setattr(normalizer, _BERT_SETTINGS[name], stated[name])
    if settings.kind in ("GPT2", "Roberta") and isinstance(splitter, pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = bool(stated.get("add_prefix_space", splitter.add_prefix_space))


def _frame(
    tokenizer: Tokenizer, settings: TokenizerSettings, usually_bos: bool
) -> processors.TemplateProcessing:
    """The special tokens around a text, and around a pair of texts."""
    if settings.kind == "Bert":
        single, second = ["cls", "$A", "sep"], ["$B:1", "sep:1"]
    elif settings.kind in ("Roberta", "XLMRoberta"):
        single, second = ["cls", "$A", "sep"], ["sep", "$B", "sep"]
    else:
        bos = settings.stated.get("add_bos_token", usually_bos) and settings.token("bos")
        eos = settings.stated.get("add_eos_token") and settings.token("eos")
        single = ["bos"] * bool(bos) + ["$A"] + ["eos"] * bool(eos)
        second = [f"{part.replace('$A', '$B')}:1" for part in single]
    texts = {name: str(settings.token(name)) for name in single if name != "$A"}
    tokens = [
        {"id": name, "ids": [tokenizer.token_to_id(text)], "tokens": [text]}
        for name, text in texts.items()
    ]
    return processors.TemplateProcessing(single, single + second, tokens)
