import numpy as np
import pytest

from input_pipeline.errors import ConfigError, DataError
from input_pipeline.formats import audio
from input_pipeline.transforms.log_mel import PRESETS, LogMel


def log_mel(waveform, preset):
    return LogMel(preset).map({"waveform": waveform})["mel"]


@pytest.fixture(params=["speech", 1601, 1680, 1759, 2560])
def waveform(request):
    if request.param == "speech":
        path = next(request.getfixturevalue("real_data").glob("librispeech/dev-clean/*/*/*.flac"))
        return audio.decode(str(path), path.name, sample_rate=16_000)
    return np.random.default_rng(0).normal(0.05, 0.1, request.param).astype(np.float32)


def assert_close(ours, theirs, tolerance):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def test_vocos_matches_torch_stft(waveform):
    import torch
    from transformers.audio_utils import mel_filter_bank

    window = torch.hann_window(1024, dtype=torch.float64)
    samples = torch.tensor(waveform, dtype=torch.float64)
    spectra = torch.stft(samples, 1024, 256, window=window, return_complex=True).abs().numpy()
    filters = mel_filter_bank(513, 100, 0, 12_000, 24_000, norm=None, mel_scale="htk")
    assert_close(log_mel(waveform, "vocos"), np.log(np.maximum(spectra.T @ filters, 1e-7)), 1e-3)


def test_whisper_matches_transformers_and_differs_from_its_padding_as_documented(waveform):
    from transformers import WhisperFeatureExtractor

    def extract(padding):
        features = WhisperFeatureExtractor()(waveform, sampling_rate=16_000, padding=padding)
        return np.asarray(features["input_features"][0]).T

    ours, padded = log_mel(waveform, "whisper"), extract("max_length")
    assert_close(ours, extract("longest"), 1e-4)
    assert_close(ours[:-1], padded[: len(ours) - 1], 1e-4)
    np.testing.assert_allclose(padded[len(ours) + 3 :], max(ours.max() - 2, -1.5), atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_kaldi_matches_lhotse(waveform):
    import lhotse

    assert_close(log_mel(waveform, "kaldi"), lhotse.Fbank().extract(waveform, 16_000), 2e-3)


@pytest.mark.parametrize("preset", PRESETS)
def test_very_short_clips_give_the_predicted_frames(preset):
    lengths = np.array([0, 1, 2, 79, 80, 159, 160, 255, 256, 400, 513])
    for length, frames in zip(lengths, PRESETS[preset].num_frames(lengths), strict=True):
        mel = log_mel(np.linspace(-1, 1, length), preset)
        assert (mel.shape, mel.dtype) == ((frames, PRESETS[preset].num_bins), np.float32)
        assert np.isfinite(mel).all()


def test_a_clip_shorter_than_the_window_is_mirrored_again_and_again():
    clip = np.random.default_rng(0).normal(size=100)
    mirrored = np.pad(clip, 512, mode="reflect")
    np.testing.assert_allclose(log_mel(clip, "vocos")[0], log_mel(mirrored, "vocos")[2], atol=1e-5)


def test_silence_is_the_floor_and_the_record_is_left_alone():
    record = {"audio": np.frombuffer(bytes(4000), np.float32)}
    result = LogMel(key="audio", out_key="features").map(record)
    assert (list(record), list(result)) == (["audio"], ["audio", "features"])
    np.testing.assert_allclose(result["features"], -16.118, atol=1e-3)


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="vocos, whisper, kaldi"):
        LogMel("mfcc")
    with pytest.raises(DataError, match=r"float64 \[2, 900\]"):
        log_mel(np.zeros((2, 900)), "vocos")
    with pytest.raises(DataError, match="int16"):
        log_mel(np.zeros(900, np.int16), "vocos")
