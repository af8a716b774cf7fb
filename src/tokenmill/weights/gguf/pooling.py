"""What a file says of an embedder or a classifier, as a folder's files would put it."""

import json
import logging
import math
import re
from typing import Any

from tokenmill.weights.gguf.header import GgufHeader
from tokenmill.weights.gguf.metadata import Metadata, Settings
from tokenmill.weights.modules import MODULES, POOLING

logger = logging.getLogger(__name__)

_MODES = {0: None, 1: "mean", 2: "cls", 3: "lasttoken", 4: None}  # 0 is none, and 4 classifies.
_LABELS = "classifier.output_labels"
_DENSE = {"2_Dense": "dense_2.weight", "3_Dense": "dense_3.weight"}


def encoder(meta: Metadata) -> Settings:
    meta.require("attention.causal", False)
    return {}


def bert(meta: Metadata) -> Settings:
    """RoBERTa's files are like BERT's, less its unused positions. DistilBERT's have no types."""
    has_last = meta.has_tensor("cls.output.weight")
    if meta.has_tensor("cls.weight") != has_last:
        remedy = "use the model's own folder"
        raise meta.header.unsupported("a classifier that has lost one of its two layers", remedy)
    types = meta.header.tensors.get("token_types.weight")
    if not types:
        return {"model_type": "distilbert"}
    return {"type_vocab_size": math.prod(types.shape) // meta.hidden}


def modernbert(meta: Metadata) -> Settings:
    """Files that do not say how their classifier pools take the mean, as in llama.cpp."""
    pooling = meta.get(key := "classifier.pooling_type", int) or 1
    if pooling not in (1, 2):
        raise meta.unsupported(key)
    meta.require("rope.scaling.factor", 1)
    return {
        "rope_parameters": None,
        "global_rope_theta": meta.get("rope.freq_base", float),
        "norm_bias": meta.has_tensor("output_norm.bias"),
        "classifier_bias": meta.has_tensor("cls.bias"),
        "classifier_pooling": _MODES[pooling],
    }


def classifier(meta: Metadata, model_type: str) -> Settings:
    """A decoder's is a reranker, with the rows for yes and no of its head."""
    if (meta.get("pooling_type", int) or 0) not in _MODES:
        raise meta.unsupported("pooling_type")
    if not (last := meta.header.tensors.get("cls.output.weight")):
        return {}
    own: Settings = {"architectures": [f"{model_type}ForSequenceClassification"]}
    labels = meta.items(_LABELS, str) if meta.peek(_LABELS) else []
    if labels == ["yes", "no"] and not meta.has_tensor("cls.weight"):
        return own | {"scores_yes_and_no": True}
    names = {str(index): label for index, label in enumerate(labels)}
    return own | {"id2label": names, "num_labels": math.prod(last.shape) // meta.hidden}


def embedding_gemma(meta: Metadata) -> Settings:
    if not meta.has_tensor(*_DENSE.values()):
        logger.warning(
            f"{meta.header.file} was converted without --sentence-transformers-dense-modules, "
            "so its embeddings are not those of the original model"
        )
    return {"use_bidirectional_attention": True, "architectures": ["Gemma3TextModel"]}


def pooling_files(header: GgufHeader) -> dict[str, Any]:
    """Those of sentence-transformers. A file does not say whether to normalise, so it is on."""
    meta = Metadata(header)
    mode = _MODES[meta.get("pooling_type", int) or 0]
    files: dict[str, Any] = {POOLING: {"pooling_mode": mode}} if mode else {}
    dense = {path: header.tensors[name] for path, name in _DENSE.items() if name in header.tensors}
    if not dense:
        return files
    for path, tensor in dense.items():
        plain = {"bias": False, "activation_function": "Identity"}
        files[f"{path}/config.json"] = plain | {"out_features": tensor.shape[0]}
    modules = [{"type": "Dense", "path": path} for path in dense]
    return {POOLING: {}, MODULES: ["Pooling", *modules, "Normalize"]} | files


def rerank_template(header: GgufHeader) -> str | None:
    """In Jinja. A file has it as plain text with two placeholders."""
    if not (text := header.get("tokenizer.chat_template.rerank", str)):
        return None
    places = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
    parts = re.split("({query}|{document})", text)
    each = (places.get(part) or json.dumps(part, ensure_ascii=False) for part in parts)
    return "{{ " + " ~ ".join(each) + " }}"
