"""Our resize against Pillow's."""

import platform

import numpy as np
import PIL
import pytest
from PIL import Image

from tokenmill.multimodal import resize as resizing
from tokenmill.multimodal.resize import resize

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or int(PIL.__version__.partition(".")[0]) < 13,
    reason="other builds of Pillow round otherwise, or order the two directions otherwise",
)
EDGES = [(1, 1, 9, 7), (9, 7, 1, 1), (30, 20, 30, 20), (3, 900, 8, 40), (5000, 2, 33, 2)]


@pytest.mark.parametrize("chunk", [resizing._CHUNK_ITEMS, 1000])
@pytest.mark.parametrize("resample", range(6))
def test_equals_pillow(resample, chunk, monkeypatch):
    monkeypatch.setattr(resizing, "_CHUNK_ITEMS", chunk)
    random = np.random.default_rng(resample)
    for width, height, *size in [*EDGES, *random.integers(1, 300, (20, 4)).tolist()]:
        pixels = random.integers(0, 256, (height, width, 3), np.uint8)
        expected = Image.fromarray(pixels).resize(size, resample)
        assert np.array_equal(resize(pixels, size, resample), expected), (width, height, size)
