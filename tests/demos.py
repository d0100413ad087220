"""Tiny robot datasets, written by mosaicml-streaming, and pipelines over them."""

import io
import itertools
import json
import math

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from tests.stores import config_for

NUMBERS = {"action_chunk": "ndarray", "arm_joint_pos": "ndarray", "gripper_pos": "float32"}


def jpeg(seed, height=16, width=24, mode="RGB", **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def write_mds(folder, columns, samples, per_shard=0, **options):
    """Writes `samples`, with a new shard after each `per_shard` of them, which may be a list."""
    sizes = per_shard if isinstance(per_shard, list) else itertools.repeat(per_shard or math.inf)
    ends = itertools.accumulate(sizes)
    end = next(ends)
    streaming = pytest.importorskip("streaming")
    with streaming.MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for i, sample in enumerate(samples):
            if i == end:
                end = next(ends)
                writer.flush_shard()
                writer._reset_cache()
            writer.write(sample)
    return folder


def numbered(i):
    """A sample with no camera, whose number is its first joint's position."""
    return {
        "action_chunk": np.full((2, 3), i, np.float32),
        "arm_joint_pos": np.array([i, -i], np.float32),
        "gripper_pos": i % 2,
    }


def write_numbered(folder, shards, per_shard, first=0, **options):
    samples = map(numbered, range(first, first + shards * per_shard))
    return write_mds(folder, NUMBERS, samples, per_shard, **options)


def edit_index(folder, edit):
    """Calls `edit` on the list of shards in a dataset's index, and saves it."""
    index = json.loads((folder / "index.json").read_text())
    edit(index["shards"])
    (folder / "index.json").write_text(json.dumps(index))


def build_numbered(*paths, **settings):
    """Returns a pipeline for one epoch of numbered samples, in batches of 8."""
    defaults = {"cameras": {}, "batch__size": 8, "batch__remainder": "pad", "num_epochs": 1}
    return ip.build(config_for(*paths, recipe="robot", **{**defaults, **settings}))


def numbers_of(batches):
    """Returns the numbers of the samples that an iterator gives, and closes it."""
    with batches:
        rows = (batch["observation"]["arm_jp"][batch["valid"], 0] for batch in batches)
        return [int(number) for own in rows for number in own]
