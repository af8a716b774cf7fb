"""Text of many kinds, which shows quantisation what the inputs of each layer tend to be."""

from pathlib import Path

from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.files import read_text

_CHARACTERS_PER_ID = 8  # So a toy model, with a few hundred ids, tokenises only the start.


def calibration_tokens(tokenizer: Tokenizer, vocabulary: int) -> list[int]:
    """`vocabulary` is the model's."""
    if not tokenizer.size:  # Random weights need none.
        return list(range(min(vocabulary, 64)))
    text = read_text(Path(__file__).with_suffix(".txt"))[: _CHARACTERS_PER_ID * vocabulary]
    ids = tokenizer.encode(text, add_special_tokens=True)
    return [id for id in ids if id < vocabulary]
