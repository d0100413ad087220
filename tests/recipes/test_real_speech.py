"""The speech_text recipe on LJSpeech and LibriSpeech."""

import pathlib
import re

import numpy as np
import pytest
import soundfile

from tests.commands import json_of
from tests.recipes.clips import IN_ORDER, speech_text

CONFIG = pathlib.Path(__file__).parents[2] / "configs" / "speech_text.py"


def test_two_corpora_at_their_own_rates_stream_at_one(real_data):
    corpora = real_data / "ljspeech", real_data / "librispeech/dev-clean"
    result = json_of(f"--config={CONFIG}", *(f"--data={path}" for path in corpora), "--steps=2")
    assert [source["name"] for source in result["plan"]["sources"]] == ["ljspeech", "dev-clean"]
    assert (result["batches"], result["bad_records"]) == (2, 0)

    rates = set()
    for batch in speech_text(*corpora, **IN_ORDER).to_numpy():
        for path, length in zip(batch["audio_path"], batch["waveform_lens"], strict=True):
            header = soundfile.info(path)
            assert length == pytest.approx(header.duration * 16_000, abs=0.5)
            rates.add(header.samplerate)
    assert rates == {22_050, 16_000}


def transcribe(batch, rows):
    """Returns what Whisper-tiny hears in some rows of a `log_mel` batch."""
    import torch
    import transformers

    try:
        model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        tokenizer = transformers.WhisperTokenizerFast.from_pretrained("openai/whisper-tiny")
    except OSError:
        pytest.skip("openai/whisper-tiny cannot be downloaded")
    features = batch["features"][rows]
    silence = np.maximum(features.max(axis=(1, 2), keepdims=True) - 2, -1.5)
    padding = np.arange(3000)[:, None] >= batch["feature_lens"][rows, None, None]
    inputs = torch.from_numpy(np.where(padding, silence, features)).transpose(1, 2)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # More would spin, beside other tests.
    try:
        ids = model.generate(inputs, language="en", task="transcribe")
    finally:
        torch.set_num_threads(threads)
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def words_of(text):
    return re.findall("[a-z]+", text.lower())


def test_whisper_tiny_transcribes_our_log_mels(real_data):
    settings = {"audio": "log_mel", "batch__frame_edges": (3000,), "batch_size_s2t": 12}
    batch = speech_text(real_data / "ljspeech", **settings, **IN_ORDER).dataset()[0]
    names = "LJ001-0002", "LJ001-0008", "LJ001-0004"
    rows = [row for row, path in enumerate(batch["audio_path"]) if path[-14:-4] in names]
    expected = [words_of(batch["text"][row]) for row in rows]
    assert len(expected) == 3
    assert list(map(words_of, transcribe(batch, rows))) == expected
