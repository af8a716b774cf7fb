"""Random matrices in every coding that a checkpoint may have."""

import numpy as np
import torch

from tokenmill.backends.torch.packing import pack, packing_of, rounded_coding
from tokenmill.backends.torch.weights import Part
from tokenmill.host import ceil_div
from tokenmill.weights.coding import Codes, Coding, Steps, grid
from tokenmill.weights.gguf.blocks import QUANTISED

CODINGS = {name: kind.coding for name, kind in QUANTISED.items()} | {
    "int8": rounded_coding(8),
    "int4": rounded_coding(4),
    "GPTQ": Coding(4, 32, 128, offset_steps=Steps(4)),
    "GPTQ, 8 bits": Coding(8, 16, 16, "F32", offset_steps=Steps(8)),
    "W8A16": Coding(8, 32, 256, "BF16", zero=128),
    "FP8": Coding(8, 128, 128, "BF16", e4m3=True),
}


def random_codes(coding, outputs, inputs, seed=0):
    generator = np.random.default_rng(seed)

    def integers(end, cover, start=0, dtype=np.uint8):
        return generator.integers(start, end, (outputs, ceil_div(inputs, cover))).astype(dtype)

    def floats():  # bf16 and float16 both hold them.
        return integers(128, coding.span, -128, np.float32) / 2**13

    def steps(kind):
        if kind.form == "integer":
            return integers(2**kind.bits, coding.group) if kind.bits else None
        return integers(127, coding.group, 120 if kind.form == "e8m0" else 0)

    low, entry = integers(2**coding.bits, 1), 16 // coding.bits
    if coding.grid:
        low = integers(len(grid(coding.grid)), entry, dtype=np.uint16)
    elif coding.e4m3:
        low -= low & 127 == 127  # That is no number.
    high = integers(2**coding.high_bits, entry if coding.shares_high else 1)
    high, offsets = high if coding.high_bits else None, floats() if coding.has_offsets else None
    return Codes(
        low, floats(), high, offsets, steps(coding.scale_steps), steps(coding.offset_steps)
    )


def random_part(name, outputs, inputs, device, seed=0):
    coding = CODINGS[name]
    codes = random_codes(coding, outputs, inputs, seed)
    return Part(pack(codes, coding, inputs, torch.device(device)), packing_of(coding, inputs))
