"""Mel spectrograms, against transformers' filters and numpy's FFT."""

import numpy as np
import pytest
from transformers.audio_utils import mel_filter_bank, window_function

from tokenmill.multimodal.mel import MelSpectrogram, frames_of

SAMPLES = np.random.default_rng(0).uniform(-1, 1, 48_000).astype(np.float32)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize(
    ("length", "mel"),
    [
        (400, MelSpectrogram(16_000, 400, 80, "slaney", True)),
        (320, MelSpectrogram(16_000, 512, 128, "htk", False)),
        (63, MelSpectrogram(8000, 126, 9, "slaney", False)),
    ],
)
def test_energies_match_and_depend_on_their_own_frame_alone(length, mel):
    frames = frames_of(SAMPLES, length, 160)
    spectra = np.abs(np.fft.rfft(frames * window_function(length), mel.fft_length))
    norm = "slaney" if mel.scale == "slaney" else None
    filters = mel_filter_bank(
        spectra.shape[1], mel.mels, 0, mel.rate / 2, mel.rate, norm, mel.scale
    )
    ours = mel.energies(frames)
    assert np.allclose(ours, spectra ** (1 + mel.squared) @ filters, 1e-4, 1e-5)
    assert np.array_equal(ours[270:271], mel.energies(frames[270:271]))
    assert mel.energies(frames_of(SAMPLES[:9], length, 160)).shape == (0, mel.mels)
