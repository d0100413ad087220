import json
import os

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.storage import quick_read
from tests.stores import config_for


def test_files_of_any_size_are_held_whole_and_failures_keep_their_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(quick_read, "_BLOCK", 1024)
    rng, sizes = np.random.default_rng(0), [700, 0, 1, 1024, 1025, 300, 700]
    contents = {f"{tmp_path}/é{i}": rng.bytes(size) for i, size in enumerate(sizes)}
    for path, content in contents.items():
        with open(path, "wb") as file:
            file.write(content)
    bad = {str(tmp_path): "directory", f"{tmp_path}/none": "No such", f"{tmp_path}/é0\0": "NUL"}
    with quick_read.holding(dict(enumerate([*bad, *contents]))):
        for path, size in zip(contents, sizes, strict=True):
            if 0 < size <= 1024:
                os.remove(path)
        assert {path: bytes(quick_read.read(path)) for path in contents} == contents
        for path, cause in bad.items():
            with pytest.raises(ip.DataError, match=cause):
                quick_read.read(path)
    with pytest.raises(ip.DataError, match="No such"):
        quick_read.read(f"{tmp_path}/é0")


def test_a_file_that_never_opens_is_named(tmp_path):
    lines = [{"emb_path": f"{i}.npy", "emb_frames": 4, "text": "a"} for i in range(8)]
    (tmp_path / "manifest.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for i in range(8):
        np.save(tmp_path / f"{i}.npy", np.zeros((2, 4), np.float32))
    pipeline = ip.build(config_for(tmp_path, recipe="codec", batch__size=8, loader__timeout=1))
    pipeline.dataset()[0]  # Compiles the kernels.
    os.remove(tmp_path / "5.npy")
    os.mkfifo(tmp_path / "5.npy")
    with pipeline.to_numpy() as batches:
        with pytest.raises(ip.DataError, match=r"5\.npy"):
            next(batches)
        writer = os.open(tmp_path / "5.npy", os.O_RDWR)  # Frees the workers.
    os.close(writer)
