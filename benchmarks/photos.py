"""Seeded JPEG files that cost as much to decode as photographs do.

They are cut from real photographs where the test data is at hand, and are synthetic otherwise.
"""

import functools
import io
import os
import pathlib

import numpy as np
from PIL import Image

# The colour photographs of the test data. The others are grey, or mostly black.
_NAMES = ("astronaut.png", "chelsea.png", "china.jpg", "coffee.png", "flower.jpg", "rocket.jpg")
_SYNTHETIC_SHAPE = (432, 576)


def kind() -> str:
    """Says in a few words what `jpeg` gives on this machine. Print it beside a result."""
    return "crops of real photographs" if _real_paths() else "synthetic photographs"


def jpeg(seed: int, width: int, height: int, quality: int = 88) -> bytes:
    """Returns a 4:2:0 JPEG file, which is the same for the same arguments and `kind`.

    Nothing is enlarged, as that would blur it and make it cheap to decode: a picture that is larger
    than a photograph is a mosaic of crops.
    """
    rng, originals = np.random.default_rng(seed), _originals()
    tile_height, tile_width = np.min([original.shape[:2] for original in originals], axis=0)
    pixels = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, tile_height):
        for left in range(0, width, tile_width):
            tile = pixels[top : top + tile_height, left : left + tile_width]
            original = originals[rng.integers(len(originals))][:, :: rng.choice([1, -1])]
            y, x = rng.integers(np.subtract(original.shape, tile.shape)[:2] + 1)
            tile[...] = original[y : y + tile.shape[0], x : x + tile.shape[1]]
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def _real_paths():
    default = pathlib.Path(__file__).parents[2] / "shared" / "data"
    folder = pathlib.Path(os.environ.get("INPUT_PIPELINE_TEST_DATA", default), "photos")
    return [folder / name for name in _NAMES if (folder / name).exists()]


@functools.cache
def _originals():
    real = [np.asarray(Image.open(path).convert("RGB")) for path in _real_paths()]
    return real or [_synthetic(seed) for seed in range(len(_NAMES))]


def _synthetic(seed):
    """Noise whose spectrum falls so that it compresses as well as the real photographs do."""
    rng, (height, width) = np.random.default_rng(seed), _SYNTHETIC_SHAPE
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectrum = np.fft.rfft2(rng.normal(size=(3, height, width))) / (frequency + 0.004) ** 1.8
    planes = np.fft.irfft2(spectrum)
    planes *= np.array([45, 12, 12])[:, None, None] / planes.std()
    ycbcr = (128 + planes).clip(0, 255).astype(np.uint8)
    return np.asarray(Image.merge("YCbCr", [*map(Image.fromarray, ycbcr)]).convert("RGB"))
