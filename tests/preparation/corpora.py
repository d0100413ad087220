"""Tiny synthetic datasets to prepare, and ways to compare what comes of them."""

import json
import os
import pathlib

import numpy as np
import soundfile

import input_pipeline as ip
from tests.stores import config_for

ROOT = pathlib.Path(__file__).parents[2]


def write_manifest(folder, rows):
    (folder / "manifest.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def write_speech(folder, count=6, rate=22_050):
    """Clips of noise, of which every third is for validation."""
    folder.mkdir(parents=True)
    rows = []
    for i in range(count):
        noise = np.random.default_rng(i).normal(0, 0.1, 1500 + 300 * i)
        soundfile.write(folder / f"u{i}.wav", noise, rate)
        labels = {"id": f"u{i}", "text": f"é {i}", "lang": "en", "speaker": f"s{i % 2}"}
        split = "validation" if i % 3 == 2 else "train"
        rows.append({"audio_filepath": f"u{i}.wav", "split": split, **labels})
    return write_manifest(folder, rows)


def write_tensors(folder, count=12):
    """Codec embeddings: record i is filled with i. Preparing them imports no JAX."""
    folder.mkdir(parents=True)
    for i in range(count):
        np.save(folder / f"e{i}.npy", np.full((4, 3 + i % 5), i, np.float32))
    rows = [{"id": f"e{i}", "emb_path": f"e{i}.npy", "text": f"t{i}"} for i in range(count)]
    return write_manifest(folder, rows)


def numbers_in(out):
    """Returns, in their stored order, the numbers of the embeddings that were prepared."""
    return [int(record["codec_emb"][0, 0]) for record in ip.sources.read_codec(str(out), split="")]


def files_in(folder):
    """Maps each file, hidden ones too, to its bytes."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def rows_from(path, recipe, split="train", **settings):
    """Returns each record of a split as the recipe gives it: a batch of one, in file order."""
    config = config_for(
        str(path), recipe=recipe, batch__row_multiple=1, batch__max_shapes=1, **settings
    )
    config.set_batch_size(1)
    with ip.build(ip.for_evaluation(config, split)).to_numpy() as batches:
        return list(batches)


def environment(**more):
    return {**os.environ, "PYTHONPATH": str(ROOT), **more}
