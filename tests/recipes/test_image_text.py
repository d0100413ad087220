import contextlib
import pathlib
import pickle
import resource
import struct
import sys

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import input_pipeline as ip
from tests.recipes.pictures import RAW, captions, encode, first_batch, grey, in_order, write_files
from tests.stores import config_for, epoch_of

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8))
JPEG = encode(NOISE, "JPEG")


def test_the_defaults_on_the_bundled_sample():
    config = ip.load_config("image_text")
    pipeline = ip.build(config)
    (spec,) = pipeline.specs()
    assert {name: (own.dtype.name, own.shape) for name, own in spec.items()} == {
        "image": ("float32", (256, 3, 224, 224)),
        "text_tokens": ("int32", (256, 512)),
        "text_lens": ("int32", (256,)),
        "valid": ("bool", (256,)),
    }
    assert (pipeline.info["vocab_size"], config.shuffle_buffer) == (260, 5000)
    held_out = epoch_of(ip.build(ip.for_evaluation(config)))
    assert [record["split"] for record in held_out] == ["validation"] * 16


def test_captions_are_bytes_between_specials_and_long_ones_are_cut_and_counted(tmp_path):
    folder = write_files(tmp_path, [grey(0)] * 4, ["né", None, "abcé", "abcd"])
    with ip.build(in_order(folder, max_tokens=6, **RAW)).to_numpy() as batches:
        batch = next(batches)
        assert batches.stats()["cut_texts"] == 1
    assert batch["text_tokens"].tolist() == [
        [257, 110, 195, 169, 258, 256],
        [257, 258, 256, 256, 256, 256],
        [257, 97, 98, 99, 258, 256],
        [257, 97, 98, 99, 100, 258],
    ]
    assert batch["text_lens"].tolist() == [5, 2, 5, 6]
    ids = {"special_ids__pad": 0, "special_ids__eos": 300, "image_prefix": True}
    pipeline = ip.build(in_order(folder, max_tokens=6, **ids, **RAW))
    assert pipeline.dataset()[0]["text_tokens"][1].tolist() == [259, 257, 300, 0, 0, 0]
    assert pipeline.info["vocab_size"] == 301


def test_a_caption_is_the_first_that_its_record_has(tmp_path):
    table = {
        "caption_llava": ["long"] * 5,
        "caption_llava_short": ["d", "d", "d", "d", None],
        "caption": ["c", "c", "c", None, None],
        "txt": ["b", "b", None, None, None],
        "text": ["a", None, None, None, None],
        "image": [grey(0)] * 5,
    }
    pyarrow.parquet.write_table(pyarrow.table(table), path := tmp_path / "all.parquet")
    assert captions(first_batch(path, size=5, **RAW)) == ["a", "b", "c", "d", ""]
    chosen = first_batch(path, size=5, sources__s0__text_key="txt", **RAW)
    assert captions(chosen) == ["b", "b", "", "", ""]


@pytest.mark.parametrize(("most", "kept"), [(0, 128), (32, 32), (40, 40), (999, 128)])
def test_max_samples_keeps_the_first_records_of_a_split(most, kept):
    everything = [record["id"] for record in epoch_of(ip.build(in_order()))]
    pipeline = ip.build(config_for(recipe="image_text", batch__size=8, max_samples=most))
    assert sorted(record["id"] for record in epoch_of(pipeline)) == sorted(everything[:kept])
    assert len(ip.sources.read_images(pipeline.records(0)[0]["path"])) == 32


@pytest.mark.parametrize("channels_last", [False, True])
def test_bytes_normalised_inside_jit_equal_floats_from_the_host(channels_last):
    settings = {"image_size": 16, "mean": (0.1, 0.2, 0.3), "std": (0.5, 0.25, 2)}
    pipeline = ip.build(in_order(image_dtype="uint8", channels_last=channels_last, **settings))
    info = pipeline.info
    normalize = jax.jit(
        lambda b: ip.normalize_images(b["image"], info["image_mean"], info["image_std"])
    )
    with pipeline.to_jax() as batches:
        found = normalize(next(batches))
    floats = first_batch(channels_last=channels_last, **settings)["image"]
    np.testing.assert_allclose(found, floats, atol=1e-6)
    assert floats.shape == ((4, 16, 16, 3) if channels_last else (4, 3, 16, 16))


def test_crops_and_flips_follow_the_step_and_stop_in_evaluation(tmp_path):
    folder = write_files(tmp_path, [JPEG])
    config = in_order(folder, crop="random", flip=True, num_epochs=0, **RAW)
    dataset = ip.build(config).dataset()
    assert len({row.tobytes() for step in (0, 1) for row in dataset[step]["image"]}) == 8
    np.testing.assert_equal(pickle.loads(pickle.dumps(dataset))[1], dataset[1])
    plain = ip.build(ip.for_evaluation(config)).dataset()[0]["image"]
    np.testing.assert_equal(plain, first_batch(folder, crop="center", **RAW)["image"])

    upright = first_batch(folder, **RAW)["image"][0]
    flipped = first_batch(folder, size=32, flip=True, **RAW)["image"]
    assert {row.tobytes() for row in flipped} == {upright.tobytes(), upright[:, ::-1].tobytes()}


def test_a_torch_trainer_gets_pairs_of_images_and_texts(tmp_path):
    torch = pytest.importorskip("torch")
    texts = ["a", "bcd", "ef", "g", "hi", "j"]
    folder = write_files(tmp_path, [grey(51 * i) for i in range(6)], texts)
    pipeline = ip.build(in_order(folder, batch__remainder="pad"))
    loader = pipeline.to_torch(fields=("image", "text_tokens"), trim=True)
    (images, first), (rest, last) = loader
    assert (len(loader), images.dtype, first.dtype) == (2, torch.float32, torch.int64)
    assert (images.shape, rest.shape, first.shape) == ((4, 3, 224, 224), (2, 3, 224, 224), (4, 5))
    assert last.tolist() == [[257, 104, 105, 258], [257, 106, 258, 256]]
    np.testing.assert_allclose(rest[:, 0, 9, 9], [(0.8 - 0.485) / 0.229, 0.515 / 0.229], rtol=1e-5)


def test_records_of_a_grain_source_may_hold_files_arrays_or_pillow_images():
    pictures = [grey(7), np.full((9, 5, 3), 7, np.uint8), Image.new("L", (6, 6), 7)]
    pictures.append({"bytes": grey(7), "path": None})  # As `datasets.Image(decode=False)` gives.
    config = in_order(errors__policy="raise", **RAW)
    records = [{"image": picture, "caption": "x"} for picture in pictures]
    config.sources = {"own": ip.SourceConfig(source=records)}
    batch = ip.build(config).dataset()[0]
    assert (np.unique(batch["image"]).tolist(), captions(batch)) == ([7], ["x"] * 4)


def rotated():
    """Stored with its red half on the left, which a viewer turns to the top."""
    image, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    image.paste("red", (0, 0, 32, 32))
    exif[0x0112] = 6
    return encode(image, "JPEG", exif=exif, quality=100, subsampling=0)


def flat(mode, value, kind="PNG", **options):
    return encode(Image.new(mode, (30, 20), value), kind, **options)


@pytest.mark.parametrize("crop", ["squash", "center"])
def test_odd_pictures_look_as_they_do_in_a_viewer(tmp_path, crop):
    red = flat("RGB", "red", "JPEG", quality=100)
    odd = [
        (rotated(), (255, 0, 0)),
        (flat("RGBA", (255, 0, 0, 51)), (255, 204, 204)),
        (flat("P", (1, 2, 3)), (1, 2, 3)),
        (flat("P", (1, 2, 3), "GIF", transparency=0), (255, 255, 255)),
        (flat("CMYK", (255, 0, 0, 0), "JPEG"), (0, 255, 255)),
        (flat("L", 77, "JPEG", quality=100), (77, 77, 77)),
        (flat("I;16", 77 * 257), (77, 77, 77)),
        (flat("RGB", "red", "GIF", append_images=[Image.new("RGB", (30, 20))]), (255, 0, 0)),
        (flat("RGBA", (9, 9, 9, 0), "WEBP", lossless=True), (255, 255, 255)),
        (red[:2] + b"\xff\xe1\0\x10Exif\0\0II*\0\xff\xff\xff\x7f" + red[2:], (255, 0, 0)),
    ]
    folder = write_files(tmp_path, [data for data, _ in odd])
    batch = first_batch(folder, size=len(odd), crop=crop, errors__policy="raise", **RAW)
    np.testing.assert_allclose(batch["image"][:, 0, -1], [colour for _, colour in odd], atol=1)


@contextlib.contextmanager
def memory_cap(extra):
    """Lets this process map only `extra` more bytes, on Linux."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + extra, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def claiming(side):
    at = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:at] + struct.pack(">HH", side, side) + JPEG[at + 4 :]


BAD = {
    "ends early": JPEG[: len(JPEG) // 2],
    "is not an image": b"<!DOCTYPE html><title>404</title>",
    "claims 20000 x 20000 pixels": claiming(20_000),
    "its 0 bytes": b"",
}


@pytest.mark.parametrize("settings", [{}, {"exact": True}, {"crop": "random"}])
def test_bad_pictures_are_replaced_and_counted_within_a_memory_cap(tmp_path, caplog, settings):
    folder = write_files(tmp_path, [*(grey(i) for i in range(4)), *BAD.values()])
    pipeline = ip.build(in_order(folder, size=8, loader__threads=0, **settings, **RAW))
    first_batch(**settings, **RAW)  # Compiles the kernels.
    with pipeline.to_numpy() as batches, memory_cap(200 << 20):
        batch = next(batches)
        assert batches.stats()["bad_records"] == 4
    assert batch["valid"].all()
    assert captions(batch)[:4] == ["0", "1", "2", "3"]
    assert captions(batch) == [str(level) for level in batch["image"][:, 0, 0, 0]]
    for i, (cause, message) in enumerate(zip(BAD, caplog.messages, strict=True), 4):
        assert f"{i}.jpg" in message
        assert cause in message


def test_a_third_of_the_pictures_may_be_bad_but_not_most(tmp_path):
    def epoch(name, pattern):
        files = [grey(0) if good else b"gone" for good in pattern * 32]
        return list(
            ip.build(in_order(write_files(tmp_path / name, files), size=48, **RAW)).dataset()
        )

    assert all(batch["valid"].all() for batch in epoch("dirty", [True, True, False]))
    with pytest.raises(ip.DataError, match=r"errors\.max_rate"):
        epoch("broken", [True, False, False])
