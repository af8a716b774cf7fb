"""From the names in a checkpoint to those that a model asks for."""

import re

from tokenmill.weights.tensor import Shapes

_TEXT_HALF = re.compile(r"^(model\.)?language_model\.(model\.|(?=lm_head\.))?")
_ENCODER = re.compile(r"^(bert|distilbert|mpnet|nomic_bert|roberta)\.")
_MIXTRAL = {
    ".mlp.": ".block_sparse_moe.",
    ".gate_proj.": ".w1.",
    ".up_proj.": ".w3.",
    ".down_proj.": ".w2.",
}
# Other spellings, for the model types that start so.
_SPELLINGS = {
    "": {
        r"(hc_\w+_fn|index_kpool_compress_gate|tid2eid)$": r"\1.weight",  # These are matrices.
        r"^(language_model\.)?backbone\.": "model.",  # Nemotron's, which its adapters have too.
    },
    "deepseek_v4": {
        r"^head\.": "lm_head.",
        r"^embed\.": "embed_tokens.",
        r"hc_head\.hc_(fn|base|scale)$": r"hc_head_\1",
        r"\.attn\.norm\.": ".attn.kv_norm.",
        r"\.scale$": ".weight_scale",
    },
    "gemma3": {r"vision_tower\.vision_model\.": "vision_tower."},
    "gemma4_unified": {
        r"embed_vision\.(?=patch_|pos_)": "vision_embedder.",
        r"\.multimodal_embedder\.": ".",
    },
    "granitemoe": {r"\.router\.layer\.": ".router."},
    "kimi_k25": {r"model\.blocks\.": "model.layers."},  # As transformers saves it again.
    "lfm3": {r"\.self_attn\.gate_proj\.": ".self_attn.g_proj."},
    "nemotron_h": {r"(backbone|model)\.embeddings?\.": r"\1.embed_tokens."},
}
_SHARD = re.compile(r"\.shard_\d+$")


class Names:
    """Maps stored names to a model's. It goes by module, so that quantised parts follow."""

    def __init__(self, shapes: Shapes, kind: str = "") -> None:
        self._spellings = [
            (re.compile(theirs), ours)
            for start, spellings in reversed(_SPELLINGS.items())
            if kind.startswith(start)
            for theirs, ours in spellings.items()
        ]
        modules = set(map(module_of, shapes))
        around_tables = {module_of(one) for one in modules if one.endswith("ngram_embedding")}
        self._modules = modules | around_tables

    def ours(self, stored: str) -> str:
        """A name that the model has no place for stays as it is.

        A model has a prefix only if it was saved with a head. Early BERTs name their norms apart.
        """
        name = stored.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        for pattern, spelling in self._spellings:
            name = pattern.sub(spelling, name)
        if self._has_place(name):
            return name
        name = mixtral = _TEXT_HALF.sub("", name)
        for theirs, ours in _MIXTRAL.items():
            mixtral = mixtral.replace(theirs, ours)
        forms = [
            prefix + form for form in (name, mixtral) for prefix in ("", "model.", "transformer.")
        ]
        forms.append(_ENCODER.sub("", name))
        return next((form for form in forms if self._has_place(form)), stored)

    def _has_place(self, name: str) -> bool:
        return _SHARD.sub("", module_of(name)) in self._modules


def module_of(name: str) -> str:
    return name.rpartition(".")[0]
