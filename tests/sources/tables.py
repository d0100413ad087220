"""Small records, and what every sharded layout must give for them."""

import io
import pickle

import grain
import numpy as np
import pytest
import soundfile
from PIL import Image

import input_pipeline as ip
from input_pipeline.storage import remote
from tests.storage import http_server
from tests.storage.s3_server import forget_cloud_settings

RATE = 16_000


def pixels(n):
    return np.random.default_rng(n).integers(0, 256, (8, 8, 3), np.uint8)


def png(n):
    Image.fromarray(pixels(n)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pcm(n):
    return np.random.default_rng(n).integers(-9000, 9000, 1600 + 160 * n, np.int16)


def flac(n, format="FLAC"):
    soundfile.write(file := io.BytesIO(), pcm(n), RATE, format=format)
    return file.getvalue()


def embedding(n):
    return np.random.default_rng(n).normal(size=(4, 5 + n)).astype(np.float32)


def npy(n):
    np.save(file := io.BytesIO(), embedding(n))
    return file.getvalue()


def caption(n):
    return f'"café {n}'


def number_of(text):
    return int(text.split()[-1])


def config_of(recipe, path, cache=None, **source):
    """One unshuffled epoch in which each record comes once."""
    config = ip.load_config(recipe)
    config.sources = {"data": ip.SourceConfig(path=str(path), **source)}
    config.set_batch_size(4)
    config.shuffle, config.num_epochs, config.batch.remainder = False, 1, "pad"
    config.errors.policy = "raise"
    if cache:
        config.cache.dir = str(cache)
    if recipe == "image_text":
        config.image_size, config.image_dtype, config.channels_last = 8, "uint8", True
    return config


def rows_of(config):
    with ip.build(config).to_numpy() as batches:
        return [
            {name: values[row] for name, values in batch.items()}
            for batch in batches
            for row in np.flatnonzero(batch["valid"])
        ]


def check_images(config, numbers):
    rows = rows_of(config)
    texts = [bytes(row["text_tokens"][1 : row["text_lens"] - 1].tolist()).decode() for row in rows]
    assert sorted(texts, key=number_of) == [caption(n) for n in numbers]
    for row, text in zip(rows, texts, strict=True):
        np.testing.assert_array_equal(row["image"], pixels(number_of(text)))


def check_speech(config, numbers):
    rows = sorted(rows_of(config), key=lambda row: number_of(row["text"]))
    assert [row["text"] for row in rows] == [caption(n) for n in numbers]
    for row, n in zip(rows, numbers, strict=True):
        np.testing.assert_array_equal(row["waveform"][: row["waveform_lens"]], pcm(n) / 32768)


def check_codec(config, numbers):
    rows = {bytes(r["text_tokens"][~r["text_mask"]].tolist()).decode(): r for r in rows_of(config)}
    assert sorted(rows, key=number_of) == [caption(n) for n in numbers]
    for text, row in rows.items():
        found = row["codec_emb"][:, ~row["codec_mask"]]
        np.testing.assert_array_equal(found, embedding(number_of(text)))


CHECKS = {"image_text": check_images, "speech_text": check_speech, "codec": check_codec}


def check(recipe, path, numbers, cache=None, **source):
    """Asserts that a recipe's epoch holds exactly the records `numbers`."""
    CHECKS[recipe](config_of(recipe, path, cache, **source), numbers)


def check_in_grain(path, numbers):
    """Asserts the same of the three plain sources, copied as for a worker after a first read."""
    sources = [
        (ip.sources.read_images(path), lambda r, n: bytes(r["image"]) == png(n)),
        (
            ip.sources.read_audio(path, sample_rate=RATE),
            lambda r, n: np.array_equal(r["waveform"], pcm(n) / 32768),
        ),
        (ip.sources.read_codec(path), lambda r, n: np.array_equal(r["codec_emb"], embedding(n))),
    ]
    for source, is_right in sources:
        source[0]
        copy = pickle.loads(pickle.dumps(source))
        options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=8)
        records = list(grain.MapDataset.source(copy).shuffle(1).to_iter_dataset(options))
        assert sorted(number_of(record["text"]) for record in records) == list(numbers)
        assert all(is_right(record, number_of(record["text"])) for record in records)


def numbers_in(path, split="train", cache=None, **source):
    """Returns the records of a dataset of pictures, in order."""
    cache = ip.CacheConfig(dir=str(cache)) if cache else None
    config = ip.SourceConfig(path=str(path), **source)
    source = ip.sources.read_images(config, split=split, cache=cache)
    return [number_of(source[row]["text"]) for row in range(len(source))]


def files_in(folder):
    found = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@pytest.fixture
def web(monkeypatch, tmp_path):
    """A web server, whose `publish` serves a folder and returns its URL."""
    forget_cloud_settings(monkeypatch, tmp_path)
    monkeypatch.setattr(remote, "RETRY_DELAYS_S", (0.001,) * 3)
    with http_server.serve() as server:

        def publish(folder):
            server.files |= {f"/set/{name}": data for name, data in files_in(folder).items()}
            return f"{server.url}/set"

        server.publish = publish
        yield server


def downloads(server):
    """Returns the name of each file that was asked for whole."""
    whole = (path for method, path, sent in server.seen if method == "GET" and not sent["Range"])
    return [path.rpartition("/")[2] for path in whole]
