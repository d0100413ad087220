import io
import struct
import subprocess
import sys
import zlib

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from input_pipeline.errors import DataError
from input_pipeline.formats import images

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)).resize(
    (93, 61), Image.Resampling.BICUBIC
)


def encode(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pillow(data):
    return Image.open(io.BytesIO(data))


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def oriented(kind, orientation):
    exif = Image.Exif()
    exif[0x010F], exif[0x0112] = "maker", orientation
    return encode(PICTURE, kind, exif=exif)


JPEG, PNG = encode(PICTURE, "JPEG", quality=95), encode(PICTURE, "PNG")
FILES = {
    "jpeg": JPEG,
    "progressive": encode(PICTURE, "JPEG", progressive=True, subsampling=0),
    "grey jpeg": encode(PICTURE.convert("L"), "JPEG"),
    "cmyk jpeg": encode(PICTURE.convert("CMYK"), "JPEG"),
    "rotated jpeg": oriented("JPEG", 6),
    "png": PNG,
    "alpha": encode(Image.merge("RGBA", [*PICTURE.split(), PICTURE.convert("L")]), "PNG"),
    "16-bit": encode(Image.fromarray(np.asarray(PICTURE)[..., 0] * np.uint16(257)), "PNG"),
    **{kind: encode(PICTURE, kind) for kind in ("WEBP", "GIF", "BMP", "TIFF", "JPEG2000")},
}


@pytest.mark.parametrize("kind", FILES)
def test_exact_and_stored_pixels_are_pillows(kind):
    data, image = memoryview(FILES[kind]), pillow(FILES[kind])
    assert images.is_image(data)
    np.testing.assert_array_equal(images.decode(data, "a", exact=True), image.convert("RGB"))
    stored = np.asarray(image.convert("RGB") if image.mode == "P" else image)
    np.testing.assert_array_equal(images.decode_stored(data), stored, strict=True)


def test_real_photographs_decode_as_in_pillow(real_data):
    for path in real_data.glob("photos/*.[jp][pn]g"):
        expected = Image.open(path).convert("RGB")
        np.testing.assert_array_equal(images.decode(path.read_bytes(), path.name), expected)


@pytest.mark.parametrize(
    ("at_least", "shape"),
    [((7, 11), (8, 12)), ((8, 11), (16, 24)), ((1, 46), (31, 47)), ((31, 1), (61, 93))],
)
def test_jpegs_shrink_as_far_as_both_sides_allow(at_least, shape):
    assert images.decode(JPEG, "a", at_least=at_least).shape[:2] == shape
    assert images.decode(oriented("JPEG", 6), "a", at_least=at_least[::-1]).shape[1::-1] == shape
    assert images.decode(JPEG, "a", at_least=at_least, exact=True).shape[:2] == (61, 93)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_upright(kind, orientation):
    data = oriented(kind, orientation)
    expected = np.asarray(ImageOps.exif_transpose(pillow(data)))
    np.testing.assert_array_equal(images.decode(data, "a"), expected)
    assert images.read_size(data, "a") == expected.shape[:2]


def test_the_partly_covered_edge_turns_with_the_picture():
    assert images.decode_reduced(JPEG, "a", (15, 15)).box == (0, 0, 23.25, 15.25)
    assert images.decode_reduced(oriented("JPEG", 6), "a", (15, 15)).box == (0.75, 0, 16, 23.25)
    assert images.decode_reduced(oriented("JPEG", 8), "a", (15, 15)).box == (0, 0.75, 15.25, 24)


@pytest.mark.parametrize(
    ("mode", "value", "kind", "options", "shown"),
    [
        ("RGBA", (255, 0, 0, 51), "PNG", {}, (255, 204, 204)),
        ("RGBA", (9, 9, 9, 0), "WEBP", {"lossless": True}, (255, 255, 255)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("P", (1, 2, 3), "PNG", {}, (1, 2, 3)),
        ("P", (1, 2, 3), "GIF", {"transparency": 0}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
        ("L", 77, "JPEG", {"quality": 100}, (77, 77, 77)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("I;16", 77 * 257, "PNG", {}, (77, 77, 77)),
        ("I;16", 500, "PNG", {"transparency": 500}, (255, 255, 255)),
        ("F", 0.2, "TIFF", {}, (51, 51, 51)),
        ("RGB", "red", "GIF", {"append_images": [Image.new("RGB", (3, 2))]}, (255, 0, 0)),
    ],
)
def test_every_mode_looks_as_it_does_on_a_white_page(mode, value, kind, options, shown):
    data = encode(Image.new(mode, (3, 2), value), kind, **options)
    expected = np.full((2, 3, 3), shown, np.uint8)
    np.testing.assert_array_equal(images.decode(data, "a"), expected, strict=True)


def with_segment(marker, body):
    return JPEG[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + JPEG[2:]


FLAWED = {
    "exif": (JPEG, with_segment(0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f")),
    "profile": (JPEG, with_segment(0xE2, b"ICC_PROFILE\0\x09\x02junk")),
    "stray bytes": (JPEG, JPEG.replace(b"\xff\xdb", b"junk\xff\xdb", 1)),
    "no end marker": (JPEG, JPEG[:-2]),
    "trailer": (JPEG, JPEG + b"<html>"),
    "checksum": (PNG, PNG[:33] + chunk(b"tEXt", b"a\0b")[:-4] + bytes(4) + PNG[33:]),
    "text": (PNG, PNG[:33] + chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**22))) + PNG[33:]),
}


@pytest.mark.parametrize("flaw", FLAWED)
@pytest.mark.parametrize("exact", [False, True])
def test_sound_pixels_survive_broken_metadata(flaw, exact):
    sound, flawed = FLAWED[flaw]
    np.testing.assert_array_equal(images.decode(flawed, "a", exact=exact), pillow(sound))
    assert images.read_size(flawed, "a") == (61, 93)


BAD = {
    "half a jpeg": (JPEG[: len(JPEG) // 2], "ends early"),
    "half a jpeg, closed": (JPEG[: len(JPEG) // 2] + b"\xff\xd9", "ends early"),
    "half a png": (PNG[: len(PNG) // 2], "truncated"),
    "half a header": (JPEG[:30], "damaged header|cannot be decoded"),
    "html": (b"<!DOCTYPE html><title>404</title>", "not an image.*DOCTYPE"),
    "empty": (b"", "0 bytes"),
    "postscript": (encode(PICTURE, "EPS"), "PostScript"),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_files_are_named_with_their_cause(kind):
    data, cause = BAD[kind]
    for read in (images.decode, images.decode_stored, lambda *a: images.decode(*a, exact=True)):
        with pytest.raises(DataError, match=f"^cat: .*({cause})"):
            read(data, "cat")


def test_half_a_jpeg_is_bad_even_if_pillow_was_told_to_accept_it(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(DataError, match="ends early"):
        images.decode(JPEG[: len(JPEG) // 2], "a")


@pytest.mark.parametrize("data", [b"", b"BMW makes cars", b"RIFF\0\0\0\0WAVEfmt ", b"<html>"])
def test_other_bytes_are_not_taken_for_images(data):
    assert not images.is_image(data)


@pytest.mark.filterwarnings("ignore")
@hypothesis.settings(max_examples=400)
@hypothesis.given(st.sampled_from(list(FILES)), st.integers(0, 300), st.binary(max_size=3))
def test_damage_gives_pixels_or_a_data_error(kind, at, junk):
    data = FILES[kind][:at] + junk + FILES[kind][at + 2 :]
    try:
        pixels = images.decode(data, "a", at_least=(20, 20))
    except DataError:
        return
    assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, (3,))


CAPPED = """
import pathlib, resource, sys
from PIL import Image
from input_pipeline.errors import DataError
from input_pipeline.formats import images

Image.MAX_IMAGE_PIXELS = None  # As many training scripts do.
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))
for path in sys.argv[1:]:
    for read in (images.decode, images.decode_stored, images.read_size):
        try:
            read(pathlib.Path(path).read_bytes(), "huge")
        except DataError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_huge_headers_are_refused_within_a_memory_cap(tmp_path, pytestconfig):
    at = JPEG.index(b"\xff\xc0") + 5
    (tmp_path / "a.jpg").write_bytes(
        JPEG[:at] + struct.pack(">HH", 20_000, 20_000) + JPEG[at + 4 :]
    )
    header = chunk(b"IHDR", struct.pack(">II", 20_000, 20_000) + PNG[24:29])
    (tmp_path / "a.png").write_bytes(PNG[:8] + header + PNG[33:])
    command = [sys.executable, "-c", CAPPED, *tmp_path.iterdir()]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert output.count("huge: claims 20000 x 20000 pixels") == 6
