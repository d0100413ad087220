import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import input_pipeline as ip
from tests.commands import output_of
from tests.recipes.clips import IN_ORDER, write_lines
from tests.stores import config_for, epoch_of

TEXTS = ["plain", "naïve ☃", "", "nul\0byte", '"quoted', "x" * 40]


def embedding(frames, width=128):
    return torch.randn(width, frames, generator=torch.Generator().manual_seed(frames))


def write_codec(folder, values, frames=None, save=torch.save, suffix="pt"):
    """Saves each value, and lists it in a manifest with its `frames`, by default the true ones."""
    rows = []
    for i, value in enumerate(values):
        save(value, folder / f"{i}.{suffix}")
        count = frames[i] if frames else value.shape[-1]
        rows.append({"emb_path": f"{i}.{suffix}", "emb_frames": count, "text": TEXTS[i % 6]})
    (folder / "manifest.json").write_text(json.dumps(rows, indent=1))
    return folder / "manifest.json"


def build(path, **settings):
    return ip.build(config_for(path, recipe="codec", **settings))


def collated(records, frames, tokens):
    """What a hand-written loader gives, if it pads to these lengths."""
    rows = len(records)
    batch = {
        "codec_emb": torch.zeros(rows, 128, frames),
        "text_tokens": torch.zeros(rows, tokens, dtype=torch.int32),
        "codec_mask": torch.ones(rows, frames, dtype=torch.bool),
        "text_mask": torch.ones(rows, tokens, dtype=torch.bool),
        "valid": torch.ones(rows, dtype=torch.bool),
    }
    for i, record in enumerate(records):
        own, text = torch.load(record["path"]).detach(), list(record["text"].encode())
        batch["codec_emb"][i, :, : own.shape[-1]] = own
        batch["text_tokens"][i, : len(text)] = torch.tensor(text)
        batch["codec_mask"][i, : own.shape[-1]] = batch["text_mask"][i, : len(text)] = False
    return {name: value.numpy() for name, value in batch.items()}


def assert_is_collated(batch, records):
    expected = collated(records, batch["codec_mask"].shape[1], batch["text_mask"].shape[1])
    assert batch.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(batch[name], value, name, strict=True)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    forms = [
        lambda x: x,
        torch.Tensor.half,
        torch.Tensor.bfloat16,
        torch.Tensor.double,
        lambda x: x.T.contiguous().T,
        lambda x: x[:, 1::2],
        lambda x: x[None],
        torch.nn.Parameter,
    ]
    values = [forms[i % 8](embedding(4 + i * 37 % 90)) for i in range(24)]

    def save(value, path):
        torch.save(value, path, _use_new_zipfile_serialization=int(path.stem) % 5 > 0)

    return write_codec(tmp_path_factory.mktemp("codec"), values, save=save)


@pytest.mark.parametrize("size", [1, 6])
def test_batches_equal_those_collated_from_torch_load(manifest, size):
    pipeline = build(manifest, batch__size=size, num_epochs=1)
    for step, batch in enumerate(pipeline.to_numpy()):
        assert len(batch["valid"]) == size
        assert_is_collated(batch, pipeline.records(step))
    assert len({record["id"] for record in epoch_of(pipeline)}) == 24
    assert pipeline.info == {"vocab_size": 256, "codec_width": 128}


def test_they_load_where_torch_cannot_be_imported(manifest, tmp_path):
    script = """
import sys
sys.modules["torch"] = None
import numpy, input_pipeline as ip
config = ip.load_config("codec")
config.sources = {"s0": ip.SourceConfig(path=sys.argv[1])}
with ip.build(config).to_jax() as batches:
    numpy.savez(sys.argv[2], **next(batches))
"""
    command = [sys.executable, "-c", script, manifest, tmp_path / "batch.npz"]
    subprocess.run(command, check=True, cwd=pathlib.Path(ip.__file__).parents[1])
    batch = dict(np.load(tmp_path / "batch.npz"))
    assert len(batch["valid"]) == 64
    assert_is_collated(batch, build(manifest).records(0))


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("npy", lambda value, path: np.save(path, value)),
        ("npy", lambda value, path: np.save(path, np.asfortranarray(value, ">f4"))),
        ("safetensors", lambda value, path: safetensors.torch.save_file({"emb": value}, path)),
        ("pt", lambda value, path: torch.save({"emb": value, "rate": 75}, path)),
    ],
)
def test_other_files_and_widths_give_their_values(tmp_path, suffix, save):
    values = [embedding(5, width=6), embedding(3, width=6)]
    path = write_codec(tmp_path, values, save=save, suffix=suffix)
    pipeline = build(path, batch__size=2, **IN_ORDER)
    expected = [values[0], torch.nn.functional.pad(values[1], (0, 2))]
    np.testing.assert_array_equal(pipeline.dataset()[0]["codec_emb"], torch.stack(expected))
    assert pipeline.info["codec_width"] == 6


def test_900_frames_are_kept_and_lengths_that_are_not_listed_are_read(tmp_path):
    write_codec(tmp_path, [embedding(frames, width=2) for frames in (900, 901, 7)])
    rows = [{"emb_path": f"{i}.pt", "text": "a"} for i in range(3)]
    batch = build(write_lines(tmp_path / "bare.jsonl", rows), batch__size=2, **IN_ORDER).dataset()[
        0
    ]
    assert (~batch["codec_mask"]).sum(axis=1).tolist() == [900, 7]


def test_a_relative_path_is_tried_in_the_working_directory_first(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    path = write_codec(tmp_path / "data", [torch.zeros(2, 3), torch.zeros(2, 3)])
    torch.save(torch.ones(2, 3), tmp_path / "1.pt")
    monkeypatch.chdir(tmp_path)
    dataset = build(path, batch__size=2, **IN_ORDER).dataset()
    monkeypatch.chdir("/")
    assert dataset[0]["codec_emb"][:, 0, 0].tolist() == [0, 1]


def test_a_tensor_a_frame_off_its_listed_length_fits_the_planned_shape(tmp_path):
    path = write_codec(tmp_path, [embedding(n) for n in (20, 21, 19)], frames=[20] * 3)
    batch = build(path, batch__size=3, **IN_ORDER).dataset()[0]
    assert batch["valid"].all()
    assert (~batch["codec_mask"]).sum(axis=1).tolist() == [20, 20, 19]
    np.testing.assert_array_equal(batch["codec_emb"][1], embedding(21)[:, :20])


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: torch.save(Runs(path.with_name("ran")), path), "run code"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "copied in full"),
        (lambda path: path.write_bytes(b""), "copied in full"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: torch.save(embedding(20).log(), path), "NaN or infinity"),
        (lambda path: torch.save(embedding(12), path), "listed with 20 frames"),
        (lambda path: torch.save(embedding(20).T, path), "shape [20, 128]"),
        (lambda path: torch.save(embedding(20, width=64), path), "not [128, frames]"),
        (lambda path: torch.save(embedding(20)[0], path), "not [128, frames]"),
    ],
)
def test_a_bad_file_is_named_and_changes_no_other_row(tmp_path, caplog, spoil, cause):
    path = write_codec(tmp_path, [embedding(20) + i for i in range(6)])
    settings = {"batch__size": 6, "shuffle": False, "batch__max_shapes": 1}
    clean = build(path, **settings).dataset()[0]
    spoil(tmp_path / "0.pt")
    batch = build(path, **settings).dataset()[0]
    assert batch["valid"].all()
    np.testing.assert_array_equal(batch["codec_emb"][1:], clean["codec_emb"][1:])
    assert (batch["codec_emb"][0] == clean["codec_emb"][1:]).all(axis=(1, 2)).any()
    assert str(tmp_path / "0.pt") in caplog.text
    assert cause in caplog.text
    assert not (tmp_path / "ran").exists()


def test_tensors_that_all_lie_the_other_way_are_one_error(tmp_path):
    path = write_codec(tmp_path, [embedding(n).T for n in (20, 30)], frames=[20, 30])
    with pytest.raises(ip.DataError, match=r"shape \[30, 128\], but is listed with 30 frames"):
        build(path)


def test_the_source_works_alone(manifest):
    record = ip.sources.read_codec(manifest)[1]
    assert record["text"] == TEXTS[1]
    np.testing.assert_array_equal(record["codec_emb"], embedding(41).half(), strict=True)


def test_the_config_runs_on_its_sample_which_it_calls_synthetic():
    printed = output_of("--config=codec", "--steps=1")
    assert "bundled synthetic sample" in printed
    assert "float32 [64, 128, 147]" in printed
    held_out = ip.build(ip.for_evaluation(ip.load_config("codec")))
    assert sum(batch["valid"].sum() for batch in held_out.to_numpy()) == 2
