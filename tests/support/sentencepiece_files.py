"""A SentencePiece tokenizer, as transformers saves one."""

import tokenizers
import transformers

from support import TEMPLATE


def save_sentencepiece(folder):
    """In Llama 2's style: bytes as a fallback, and control tokens matched after normalisation."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", "▁a", "▁t", "he", "▁the"]
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    n, d = tokenizers.normalizers, tokenizers.decoders
    inner.normalizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
    inner.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)])
    inner.add_special_tokens(["<s>", tokenizers.AddedToken("</s>", normalized=True, special=True)])
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content | trim }} ")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder
