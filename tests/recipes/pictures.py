"""Small datasets of pictures, and what the `image_text` recipe makes of them."""

import io
import json

import numpy as np
from PIL import Image

import input_pipeline as ip
from tests.stores import config_for

RAW = {"image_size": 4, "image_dtype": "uint8", "channels_last": True}
"""The settings with which a batch holds small pictures as they are."""


def encode(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def grey(level):
    return encode(Image.new("RGB", (4, 4), (level,) * 3))


def write_files(folder, files, texts=None):
    """Writes pictures and their table. Each is named `.jpg`, whatever it is, as on the web."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for i, data in enumerate(files):
        (folder / f"{i}.jpg").write_bytes(data)
        lines.append(json.dumps({"file_name": f"{i}.jpg", "text": texts[i] if texts else str(i)}))
    (folder / "metadata.jsonl").write_text("\n".join(lines))
    return folder


def in_order(*paths, size=4, **settings):
    """Returns the config of one unshuffled epoch."""
    settings = {"batch__size": size, "shuffle": False, "num_epochs": 1, **settings}
    return config_for(*paths, recipe="image_text", **settings)


def first_batch(*paths, **settings):
    return ip.build(in_order(*paths, **settings)).dataset()[0]


def captions(batch):
    pairs = zip(np.asarray(batch["text_tokens"]).tolist(), batch["text_lens"], strict=True)
    return [bytes(ids[1 : length - 1]).decode() for ids, length in pairs]
