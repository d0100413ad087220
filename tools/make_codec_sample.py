"""Writes the bundled codec sample, whose embeddings are a synthetic stand-in for EnCodec's.

They have its width and frame rate, but no codec made them and none can decode them: each is the
log-mel of a clip of the synthetic speech sample, through a fixed random projection.

Run it from the repository's root: python tools/make_codec_sample.py
"""

import json
import pathlib

import numpy as np
import torch

import input_pipeline as ip

SPEECH = pathlib.Path("input_pipeline/samples/speech")
FOLDER = pathlib.Path("input_pipeline/samples/codec")
WIDTH, FRAME_RATE = 128, 75
CLIPS = {
    "train": "de_m7_0 el_m7_0 en_m7_0 es_m7_0 hi_m7_0 ru_m7_0 en_m7_1 hi_m7_1 en_m7_2 ru_m7_1",
    "validation": "el_m7_4 en_m7_6",
}
NOTE = """\
These embeddings are a synthetic stand-in. They have EnCodec's width and frame rate, but no codec
made them: they are random projections of the log-mels of synthetic speech, saved as float16.
tools/make_codec_sample.py writes them.
"""


def embed(waveform):
    """Returns float16 [WIDTH, frames] for a waveform at 24 kHz."""
    mel = ip.transforms.LogMel("vocos").map({"waveform": waveform})["mel"]
    frames = -(-len(waveform) * FRAME_RATE // 24_000)
    mel = mel[np.linspace(0, len(mel) - 1, frames).round().astype(int)]
    projection = np.random.RandomState(0).normal(0, 0.1, (WIDTH, mel.shape[1]))
    return torch.from_numpy(projection @ mel.T).half()


def main():
    """Saves a tensor for each chosen clip, and lists them in a manifest."""
    (FOLDER / "synthetic").mkdir(parents=True, exist_ok=True)
    rows = []
    for split, names in CLIPS.items():
        speech = ip.sources.read_audio(SPEECH, sample_rate=24_000, split=split)
        for record in (record for record in speech if record["id"] in names.split()):
            path, embedding = f"synthetic/{record['id']}.pt", embed(record["waveform"])
            torch.save(embedding, FOLDER / path)
            row = {"emb_path": path, "emb_frames": embedding.shape[1], "text": record["text"]}
            rows.append(json.dumps({**row, "split": split}, ensure_ascii=False))
    (FOLDER / "manifest.json").write_text("[\n" + ",\n".join(rows) + "\n]\n", encoding="utf-8")
    (FOLDER / "README.txt").write_text(NOTE, encoding="utf-8")


if __name__ == "__main__":
    main()
