import contextlib
import gzip
import io
import tarfile

import hypothesis
import pytest
from hypothesis import strategies as st

from input_pipeline.errors import DataError
from input_pipeline.formats import tar
from tests.formats.damage import damaged

FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}


def info(name, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry


def pack(entries, kind="pax", **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=FORMATS[kind], **options) as archive:
        for entry in entries:
            archive.addfile(entry, io.BytesIO(b"x" * entry.size) if entry.isreg() else None)
    return file.getvalue()


def members(data):
    return list(tar.members(lambda start, stop: data[start:stop], len(data), "a.tar"))


@pytest.mark.parametrize("kind", FORMATS)
def test_members_equal_those_of_tarfile(kind):
    entries = [
        info("BZh folder", type=tarfile.DIRTYPE),
        *[info(f"{size}.bin", size=size, mtime=1.5) for size in (0, 1, 511, 512, 513, 40_000)],
        info("d" * 120 + "/" + "f" * 100, size=3),
        info("link", type=tarfile.SYMTYPE, linkname="1.bin"),
        info("hard", type=tarfile.LNKTYPE, linkname="1.bin", size=1),
        info("old folder/", type=tarfile.AREGTYPE),
        info("./naïve 語 \udcff.txt", size=7),
        info("\udcff" * 150 + "/" + "\udcff" * 99, linkname="\udcff" * 100),  # The largest sums.
    ]
    if kind != "ustar":
        entries += [
            info("l" * 200, type=tarfile.SYMTYPE, linkname="t" * 200),
            info("short", size=2),
            info("n=\n" * 9000, size=5),
        ]
    data = pack(entries, kind, pax_headers={"comment": "for the whole archive"})
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [
            (entry.name, entry.offset_data, entry.size) for entry in archive if entry.isreg()
        ]
    assert len(expected) >= 9
    assert members(data) == expected


@pytest.mark.parametrize("kind", ["gnu", "pax"])
def test_member_too_large_for_octal_is_skipped_without_reading_it(kind):
    header = info("big.bin", size=2**34).tobuf(FORMATS[kind])
    rest, jump = pack([info("next.bin", size=1)], kind), len(header) + 2**34

    def read(start, stop):
        assert stop - start <= 2**14
        return rest[start - jump : stop - jump] if start >= jump else header.ljust(stop, b"x")

    assert list(tar.members(read, jump + len(rest), "a.tar")) == [
        ("big.bin", len(header), 2**34),
        ("next.bin", jump + 512, 1),
    ]


def test_a_cut_anywhere_before_the_end_marker_is_an_error():
    data = pack([info("a.txt", size=600), info("b" * 200, size=600)])
    end = members(data)[-1].offset + 1024 + 512
    for size in range(0, end, 64):
        with pytest.raises(DataError, match=rf"^a.tar: byte \d+.*cut short, at {size} bytes"):
            members(data[:size])
    assert len(members(data[:end])) == 2


ONE = pack([info("a.txt", size=1)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pack([info("../x.jpg")]), "leaves the archive's folder"),
        (pack([info("/x.jpg")]), "leaves the archive's folder"),
        (pack([info("d" * 200 + "/../../x")]), "leaves the archive's folder"),
        (pack([info("x", type=tarfile.GNUTYPE_SPARSE)], "gnu"), "sparse"),
        (pack([info("x", pax_headers={"GNU.sparse.major": "1"})]), "sparse"),
        (pack([info("x", pax_headers={"size": "-512"})]), "not a number"),
        (info("x", type=tarfile.XHDTYPE, size=2**30).tobuf(), "extends the next"),
        (info("x", type=tarfile.XHDTYPE, size=6).tobuf() + b"0 a=b\n".ljust(512), "wrong length"),
        (b"b" + ONE[1:], "checksum"),
        (gzip.compress(ONE), "Decompress it first"),
        (b"<html>" * 100, "not a tar header"),
        (ONE + ONE, "after 'a.txt': an end marker"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_tars_are_explained(data, message):
    with pytest.raises(DataError, match=rf"^a.tar: byte \d+.*{message}"):
        members(data)


@pytest.mark.parametrize("kind", FORMATS)
def test_samples_equal_those_of_webdataset(kind):
    webdataset = pytest.importorskip("webdataset")
    file = io.BytesIO()
    with webdataset.TarWriter(file, encoder=False, format=f"{kind.upper()}_FORMAT") as writer:
        for key in [
            "007",
            "v1.2/a",
            "v1.2/b",
            "__meta__/a",
            "_/a",
            "007",
            "p" * 90 + "/" + "q" * 50,
        ]:
            writer.write({"__key__": key, "JPG": key.encode(), "seg.png": b"mask", "txt": b""})
        writer.tarstream.addfile(info("README"))
    data = file.getvalue()
    files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": io.BytesIO(data)}])
    expected = list(webdataset.tariterators.group_by_keys(files))
    assert len(expected) == 6
    assert expected == [
        {"__key__": key, "__url__": ""}
        | {extension: data[m.offset : m.offset + m.size] for extension, m in files.items()}
        for key, files in tar.samples(members(data))
    ]


def test_hidden_files_do_not_split_a_sample():
    data = pack(info(name) for name in ["d/._a.jpg", "d/a.jpg", "d/._a.txt", "d/a.txt", ".x"])
    assert [(key, list(files)) for key, files in tar.samples(members(data))] == [
        ("d/a", ["jpg", "txt"])
    ]


def test_repeated_extension_is_an_error():
    with pytest.raises(DataError, match=r"^a.tar: byte 1024: sample 'a' has a second .jpg"):
        list(tar.samples(members(pack([info("a.jpg"), info("a.JPG")])), "a.tar"))


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.data(), st.sampled_from(["gnu", "pax"]))
def test_damaged_tars_raise_only_data_error(data, kind):
    original = pack([info("é" * 220 + ".txt", size=1, mtime=0.5), info("b.txt")], kind)
    broken = data.draw(damaged(original[:3072]))
    with contextlib.suppress(DataError):
        found = members(broken)
        assert all(0 <= member.size <= len(broken) - member.offset for member in found)
        list(tar.samples(found))
