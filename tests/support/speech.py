"""A tiny random Whisper, and made-up sounds and speech."""

import subprocess

import numpy as np
import transformers

from support.encoder_decoders import save_encoder_decoder
from tokenmill.multimodal.audio import decode_audio

RATE = 16_000
NAMES = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech"
SPECIAL = [f"<|{name}|>" for name in (*NAMES.split(), "notimestamps")]
END, START, EN, DE, TRANSLATE, TRANSCRIBE, _, PREVIOUS, NO_SPEECH, _ = range(258, 268)
ZERO = 268  # The first timestamp. The tokenizer lacks those, as many fine-tunes' do.


def save_whisper(folder):
    """Its window is 5.5 s. Gives the reference."""
    tokens = {"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": END}
    settings = tokens | {"vocab_size": ZERO + 276, "max_target_positions": 48, "num_mel_bins": 16}
    model = save_encoder_decoder(folder, "whisper", settings)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.eos_token = SPECIAL[0]
    tokenizer.save_pretrained(folder)
    return model


def noise(seconds, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, int(seconds * RATE)).astype(np.float32)


def bursts(seconds, seed=0):
    """Noise that comes and goes, as speech does."""
    samples = noise(seconds, 0.1, seed)
    return samples * np.where(np.arange(len(samples)) // 4000 % 2, 0.01, 1).astype(np.float32)


def spoken(text, folder, voice="en-us"):
    subprocess.run(
        ["espeak-ng", "-v", voice, "-s", "150", "-w", folder / "s.wav", text], check=True
    )
    return np.concatenate(list(decode_audio((folder / "s.wav").read_bytes(), RATE))) / 2
