"""From the names in a checkpoint to those that a model asks for."""

import re

from tokenmill.weights.tensor import Shapes

_TEXT_HALF = re.compile(r"^(model\.)?language_model\.(model\.|(?=lm_head\.))?")
_MIXTRAL = {
    ".mlp.": ".block_sparse_moe.",
    ".gate_proj.": ".w1.",
    ".up_proj.": ".w3.",
    ".down_proj.": ".w2.",
}
# Other spellings, for the model types that start so.
_SPELLINGS = {
    "": {r"(hc_\w+_fn|index_kpool_compress_gate|tid2eid)$": r"\1.weight"},  # These are matrices.
    "deepseek_v4": {
        r"^head\.": "lm_head.",
        r"^embed\.": "embed_tokens.",
        r"hc_head\.hc_(fn|base|scale)$": r"hc_head_\1",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    },
    "granitemoe": {r"\.router\.layer\.": ".router."},
    "lfm3": {r"\.self_attn\.gate_proj\.": ".self_attn.g_proj."},
    "nemotron_h": {r"\bbackbone\.": "model.", r"\.embeddings?\.": ".embed_tokens."},
}
_SPARE = re.compile(
    r"""(.*\.)?(
        (lm_head|v_head|value_head|medusa_head|cls|pooler|mtp)\..*  # Heads.
        | head\.weight  # DeepSeek V4's, which an embedder does not read.
        | (vision_(tower|model|adapter|projection|embedder)|visual|audio_tower)\..*  # Other media.
        | (multi_modal_projector|mm_projector|embed_(vision|audio))\..*
        | rotary_emb\.inv_freq | position_ids | token_type_ids  # The config implies these.
        | ple_embedding\.(layer_multipliers|ngram_heads_(offsets|vocab_sizes))  # And these.
        | input_zero_point | (.*_)?(input|output|activation|[qkv]|kv|prob)_scale  # Of activations.
        | input_global_scale | k_proj\.k_bias | v_proj\.v_bias  # Of activations and KV, in FP4.
        | h\.\d+\.attn\.(masked_)?bias  # GPT-2's causal mask.
    )""",
    re.VERBOSE,
)


class Names:
    """Maps stored names to a model's. It goes by module, so that quantised parts follow."""

    def __init__(self, shapes: Shapes, kind: str = "") -> None:
        own = (one for start, one in reversed(_SPELLINGS.items()) if kind.startswith(start))
        self._spellings = [
            (re.compile(theirs), ours) for one in own for theirs, ours in one.items()
        ]
        self._modules = set(map(module_of, shapes))

    def ours(self, stored: str) -> str:
        """A name that the model has no place for stays as it is.

        A model has a prefix only if it was saved with a head. Early BERTs name their norms apart.
        """
        name = stored.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        for pattern, spelling in self._spellings:
            name = pattern.sub(spelling, name)
        if module_of(name) in self._modules:
            return name
        name = mixtral = _TEXT_HALF.sub("", name)
        for theirs, ours in _MIXTRAL.items():
            mixtral = mixtral.replace(theirs, ours)
        forms = [
            prefix + form for form in (name, mixtral) for prefix in ("", "model.", "transformer.")
        ]
        forms.append(name.removeprefix("bert.").removeprefix("roberta."))
        return next((form for form in forms if module_of(form) in self._modules), stored)


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_spare(name: str) -> bool:
    """Whether it is saved beside a model, and not always used."""
    return bool(_SPARE.fullmatch(name))
