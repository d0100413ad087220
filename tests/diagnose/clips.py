"""Small corpora of WAV files, and ways to spoil them."""

import contextlib
import json
import os

import numpy as np
import soundfile

RATE = 16_000


def write_corpus(folder, count=12, *, stated=False, waveforms=None, changes=None):
    """Writes c0.wav, c1.wav... and a manifest. `changes` maps a number to keys of its line."""
    folder.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, RATE)
    waveforms = waveforms or [noise[: RATE // 4 + 480 * i] for i in range(count)]
    lines = []
    for i, waveform in enumerate(waveforms):
        soundfile.write(folder / f"c{i}.wav", waveform, RATE)
        line = {"audio_filepath": f"c{i}.wav", "text": f"clip {i}"}
        line |= {"duration": len(waveform) / RATE} if stated else {}
        lines.append(json.dumps(line | (changes or {}).get(i, {})) + "\n")
    (folder / "manifest.jsonl").write_text("".join(lines))
    return folder


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@contextlib.contextmanager
def pipe_at(path):
    """Puts a named pipe in a file's place. At the end, it frees the threads that wait on it."""
    path.unlink()
    os.mkfifo(path)
    try:
        yield
    finally:
        os.close(os.open(path, os.O_RDWR))


def write_config(folder, transform="pass", setup=""):
    """Writes a config for the corpus in `folder`/data. `transform` is a line that has `name`."""
    path = folder / "config.py"
    path.write_text(
        f"""
import ctypes, os, time
import input_pipeline as ip

def meddle(record):
    name = record["id"]
    {transform}
    return record

def get_config():
    config = ip.SpeechTextConfig(batch_size_s2t=4, record_transforms=(meddle,), num_epochs=1)
    config.sources = {{"clips": ip.SourceConfig(path={str(folder / "data")!r})}}
    config.batch.max_shapes, config.loader.threads = 1, 1
    {setup}
    return config
"""
    )
    return path


def trained_on(pipeline):
    """Returns the names of the clips in the valid rows of a whole run."""
    with pipeline.to_numpy() as batches:
        paths = [np.array(batch["audio_path"])[batch["valid"]] for batch in batches]
    return {os.path.basename(path).removesuffix(".wav") for path in np.concatenate(paths)}
