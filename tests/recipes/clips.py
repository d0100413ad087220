"""Tiny corpora of noise clips, token caches for them, and ways to look at their batches."""

import hashlib
import json

import numpy as np
import soundfile

import input_pipeline as ip
from tests.stores import config_for

RATE = 16_000
IN_ORDER = {"shuffle": False, "num_epochs": 1, "batch__remainder": "pad", "batch__max_shapes": 1}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_clips(folder, seconds, rate=RATE, suffix="flac", durations=True):
    """Writes clips "0.flac", "1.flac"... whose texts are "clip 0", "clip 1"..., and a manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for i, own in enumerate(seconds):
        samples = np.random.default_rng(i).normal(0, 0.1, round(own * rate))
        soundfile.write(folder / f"{i}.{suffix}", samples, rate)
        row = {"audio_filepath": f"{i}.{suffix}", "text": f"clip {i}"}
        rows.append(row | ({"duration": own} if durations else {}))
    write_lines(folder / "manifest.jsonl", rows)
    return folder


def samples_of(path):
    return soundfile.read(path, dtype="float32")[0]


def token_file(root, key):
    name = hashlib.sha1(str(key).encode()).hexdigest()
    return root / name[:2] / name[2:4] / f"{name}.pt"


def save_tokens(root, key, value):
    """Saves `value` as a trainer does; an array becomes a tensor."""
    import torch

    path = token_file(root, key)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(torch.from_numpy(value) if isinstance(value, np.ndarray) else value, path)
    return path


def speech_text(*paths, **settings):
    return ip.build(config_for(*paths, recipe="speech_text", **settings))


def only_batch(*paths, rows, **settings):
    """Returns a corpus as one batch of so many rows, in file order."""
    pipeline = speech_text(*paths, batch_size_s2t=rows, **IN_ORDER | settings)
    assert pipeline.steps_per_epoch == 1
    return pipeline.dataset()[0]


def lists(tokens):
    return [None if own is None else own.tolist() for own in tokens]
