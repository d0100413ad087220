import contextlib
import io
import os
import pickle
import re
import subprocess
import sys
import zipfile

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from input_pipeline.errors import DataError
from input_pipeline.formats import plain_pickle, tensor_file
from tests.formats.damage import damaged

torch = pytest.importorskip("torch")

GRID = torch.arange(24.0).reshape(4, 6)
DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e8m0fnu"),
]
VIEWS = {
    "transposed": GRID.T,
    "sliced": GRID[1:, 2::2],
    "untyped slice": GRID.to(torch.uint16)[1:, 2::2],
    "expanded": GRID[2].expand(3, 6),
    "scalar": GRID[3, 5],
    "empty": torch.zeros(128, 0),
    "empty slice": GRID[4:, 6:],
    "parameter": torch.nn.Parameter(GRID),
    "conjugated": (GRID + 2j).conj(),
    "negated": (GRID + 2j).conj().imag,
}
both_layouts = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(value, zipped=True, **options):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped, **options)
    return file.getvalue()


def npy(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def safetensors(tensors):
    return pytest.importorskip("safetensors.torch").save(tensors, metadata={"by": "test"})


def rezipped(data, compression=zipfile.ZIP_STORED, **members):
    """Returns a torch file with members replaced; "pkl" stands for "data.pkl"."""
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, members.get(name.split("/")[-1].split(".")[-1], old.read(name)))
    return file.getvalue()


def pickle_of(value):
    return zipfile.ZipFile(io.BytesIO(saved(value))).read("archive/data.pkl")


def assert_same(array, tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    assert (f"torch.{array.dtype}", array.shape) == (str(tensor.dtype), tensor.shape)
    assert array.tolist() == tensor.tolist()
    assert not array.flags.writeable


@both_layouts
@pytest.mark.parametrize("case", [*DTYPES, *VIEWS])
def test_tensors_equal_those_saved(case, zipped):
    tensor = VIEWS[case] if case in VIEWS else (GRID + 1).to(getattr(torch, case))
    data = saved(tensor, zipped)
    assert_same(tensor_file.load(data, "x.pt"), tensor)
    assert_same(tensor_file.load_array(memoryview(data), "x.pt"), tensor)


@both_layouts
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_containers_and_numpy_values(zipped, protocol):
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    plain = {
        "numbers": [0, 255, 256, -1, 2**31, -(2**70), 0.5, True, None, *range(3000)],
        ("key", 1): ("é", b"\xff\0", b"", (), (1,), (1, 2, 3, 4)),
        "arrays": [array, array, array.T, array.astype(">f8"), np.array(["ab", "é"]), array[:0]],
        "scalars": [np.float32(1.5), np.str_("é")],
    }
    state, tagged = torch.nn.Linear(2, 3).state_dict(), GRID.clone()
    tagged.note = "an attribute"
    value = {"plain": plain, "state": state, "shared": [GRID, GRID[1], tagged], "size": GRID.shape}
    loaded = tensor_file.load(saved(value, zipped, pickle_protocol=protocol), "x.pt")
    np.testing.assert_equal(loaded["plain"], plain)
    assert loaded["size"] == (4, 6)
    assert list(loaded["state"]) == ["weight", "bias"]
    for pair in zip(
        [*loaded["state"].values(), *loaded["shared"]],
        [*state.values(), *value["shared"]],
        strict=True,
    ):
        assert_same(*pair)


def test_files_named_on_disk_from_a_gpu_or_big_endian(tmp_path):
    torch.save(GRID, tmp_path / "clip é.1.pt")
    assert_same(tensor_file.load_array((tmp_path / "clip é.1.pt").read_bytes(), "x"), GRID)
    on_gpu = pickle_of(GRID).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0")
    assert b"cuda" in on_gpu
    assert_same(tensor_file.load_array(rezipped(saved(GRID), pkl=on_gpu), "x"), GRID)
    for tensor in (GRID.T, GRID.bfloat16(), GRID + 1j):
        big = rezipped(saved(tensor), byteorder=b"big")
        assert tensor_file.load_array(big, "x").tolist() != tensor.tolist()
        assert_same(tensor_file.load_array(big, "x"), torch.load(io.BytesIO(big)))


@pytest.mark.parametrize(
    "write",
    [
        saved,
        lambda tensor: saved(tensor, zipped=False),
        lambda tensor: saved({"rate": 75, "codes": [tensor], "text": "x" * 2000}),
        lambda tensor: npy(tensor.numpy()),
        lambda tensor: safetensors({"x": tensor}),
    ],
    ids=["zip", "legacy", "nested", "npy", "safetensors"],
)
def test_load_array_views_each_file_even_when_headers_are_equal(write):
    for tensor in (GRID, GRID + 1):
        data = bytearray(write(tensor))
        array = tensor_file.load_array(memoryview(data), "x")
        assert_same(array, tensor)
        assert np.shares_memory(array, np.frombuffer(data, np.uint8))
    with pytest.raises(DataError, match=r"^x: .*in full"):
        tensor_file.load_array(bytes(data[:-1]), "x")


@pytest.mark.parametrize("value", [[], [7], [*range(-5, 70_000, 9), 2**40], [[1, 2], [3, 4]]])
def test_lists_of_ints_become_arrays(value):
    assert_same(tensor_file.load_array(saved(value), "x"), torch.tensor(value, dtype=torch.int64))


def test_load_array_needs_exactly_one_tensor():
    loop = []
    loop.append(loop)
    for value in ([GRID, GRID + 1], {"a": 1}, [1, 0.5], [[1], [2, 3]], loop):
        with pytest.raises(DataError, match=r"^x: it holds [02] tensors"):
            tensor_file.load_array(saved(value), "x")
    with pytest.raises(DataError, match=r"^x: it holds 2 tensors"):
        tensor_file.load_array(safetensors({"a": GRID, "b": GRID + 1}), "x")


@both_layouts
def test_code_is_refused_and_never_run(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for load in (tensor_file.load, tensor_file.load_array):
        with pytest.raises(DataError, match=r"^x: byte \d+ .*\.mkdir', which is refused.*run code"):
            load(saved([GRID, MakesFolder()], zipped), "x")
    assert not (tmp_path / "ran").exists()


OFFSET_SHAPE_STRIDES = re.compile(rb"K\x00K\x04K\x06\x86q.K\x06K\x01\x86", re.DOTALL)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (b"K\x01K\x04K\x06\x86K\x06K\x01\x86", "needs 100 bytes, but has 96"),
        (b"K\x00K\x05K\x06\x86K\x06K\x01\x86", "needs 120 bytes, but has 96"),
        (b"K\x00K\x04K\x06\x86J\xff\xff\xff\xffK\x01\x86", "negative"),
        (b"K\x00K\x04K\x06\x86K\x01\x85", r"has strides \(1,\)"),
        (b"K\x00J\xff\xff\xff\x7fK\x06\x86K\x00K\x01\x86", "expands 6 stored values"),
    ],
)
def test_views_cannot_leave_their_storage(replacement, message):
    data = rezipped(saved(GRID), pkl=OFFSET_SHAPE_STRIDES.sub(replacement, pickle_of(GRID)))
    with pytest.raises(DataError, match=message):
        tensor_file.load_array(data, "x")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"}()" + b"q\0h\0\x86" * 99 + b"Nu", "a dict's key"),  # 2**99 steps to hash.
        (b"\x8e" + (2**50).to_bytes(8, "little"), "expected"),
        (b"ctorch\nSize\n}b", "sets the state"),
        (b"cnumpy\ndtype\n\x8c\2O8\x85R", "only numbers and text"),
        (b"ccollections\nOrderedDict\n]R", "not a short tuple"),
    ],
)
def test_pickles_that_would_exhaust_or_alter_an_unpickler(body, message):
    with pytest.raises(DataError, match=message):
        tensor_file.load(rezipped(saved(0), pkl=b"\x80\2" + body + b"."), "x")


def test_memo_index_allocates_nothing():
    assert tensor_file.load(rezipped(saved(0), pkl=b"K\7r\xff\xff\xff\xff."), "x") == 7


@pytest.mark.parametrize("limit", ["MAX_OPCODES", "MAX_COPIED_BYTES"])
def test_pickle_limits_hold(monkeypatch, limit):
    data = saved([VIEWS["negated"][:] for _ in range(9)])
    assert len(tensor_file.load(data, "x")) == 9
    monkeypatch.setattr(plain_pickle, limit, 200)
    with pytest.raises(DataError, match="builds far more"):
        tensor_file.load(data, "x")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_equals_numpy(version):
    grid = GRID.numpy()
    for array in (grid, grid.T, grid[0], grid[:0], np.array(True), grid.astype(">i2"), grid + 1j):
        loaded = tensor_file.load(npy(array, version), "x")
        np.testing.assert_array_equal(loaded, array, strict=True)


def test_safetensors_equal_those_saved():
    tensors = {name: (GRID + 1).to(getattr(torch, name)) for name in DTYPES if name != "complex128"}
    tensors |= {"scalar": torch.tensor(3), "empty": torch.zeros(2, 0)}
    loaded = tensor_file.load(safetensors(tensors), "x")
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert_same(loaded[name], tensor)


def test_safetensors_whose_length_looks_like_a_pickle():
    header = b'{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(0x280)
    assert tensor_file.load_array(b"\x80\x02" + bytes(6) + header + b"\7", "x").tolist() == [7]


def test_other_files_are_explained():
    np.savez(archive := io.BytesIO(), x=np.zeros(1))
    for data, message in [
        (b"", "unlike a torch"),
        (b"version https://git-lfs", "starts with b'version"),
        (pickle.dumps([1]), "not one that torch.save wrote"),
        (archive.getvalue(), "without the member 'data.pkl'"),
        (rezipped(saved(GRID), zipfile.ZIP_DEFLATED), "compressed"),
        (npy(np.array([{}])), "pickles, which can run code"),
        (npy(np.zeros(1, "i4,i4")), "not that of a plain array"),
        (safetensors({"x": GRID}).replace(b"[4,6]", b"[4,5]"), "has 80 bytes, not 0 to 96"),
    ]:
        with pytest.raises(DataError, match=f"^x: .*{message}"):
            tensor_file.load(data, "x")


def test_reading_does_not_import_torch():
    code = (
        "import sys; from input_pipeline.formats.tensor_file import load_array;"
        "print(load_array(sys.stdin.buffer.read(), 'x').sum(), 'torch' in sys.modules)"
    )
    root = os.path.join(os.path.dirname(__file__), "..", "..")
    output = subprocess.check_output([sys.executable, "-c", code], input=saved(GRID), cwd=root)
    assert output.split() == [b"276.0", b"False"]


@pytest.fixture(scope="module")
def originals():
    mixed = {
        "a": VIEWS["negated"],
        "b": [1, 300, np.ones(2), np.int8(1)],
        "c": GRID.to(torch.uint16),
    }
    files = [saved(GRID), saved(mixed, zipped=False), npy(np.ones(2)), safetensors({"x": GRID[0]})]
    return files, pickle_of(mixed), saved(mixed)


@pytest.mark.filterwarnings("ignore:.*invalid (octal )?escape")  # From pickletools.
@hypothesis.settings(max_examples=300)
@hypothesis.given(st.data())
def test_damaged_files_raise_only_data_error(originals, data):
    files, inner, outer = originals
    file = data.draw(damaged(files[data.draw(st.integers(0, 3))]))
    for broken in (file, rezipped(outer, pkl=data.draw(damaged(inner)))):
        with contextlib.suppress(DataError):
            tensor_file.load(broken, "x")
        with contextlib.suppress(DataError):
            tensor_file.load_array(broken, "x").tobytes()
