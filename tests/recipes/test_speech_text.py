import os

import jax
import numpy as np
import pytest
import soundfile

import input_pipeline as ip
from tests.commands import json_of
from tests.recipes.clips import (
    IN_ORDER,
    RATE,
    only_batch,
    samples_of,
    save_tokens,
    speech_text,
    write_clips,
    write_lines,
)
from tests.stores import config_for, epoch_of

SECONDS = [0.5, 0.2031, 0.35, 0.1]
FIELDS = {
    "waveform": {"waveform", "waveform_lens"},
    "log_mel": {"features", "feature_lens"},
    "tokens": {"audio_tokens", "audio_token_lens"},
    "paths": {"audio_tokens"},
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = write_clips(tmp_path_factory.mktemp("corpus"), SECONDS, durations=False)
    for i in range(4):
        save_tokens(folder / "tokens", folder / f"{i}.flac", [i] * (i + 1))
    return folder


@pytest.mark.parametrize(("flow", "rows"), [("s2t", 4), ("t2s", 2)])
@pytest.mark.parametrize("audio", FIELDS)
def test_each_form_has_its_fields_and_each_flow_its_size(corpus, audio, flow, rows):
    settings = {"batch_size_s2t": 4, "batch_size_t2s": 2, "token_cache__root": corpus / "tokens"}
    pipeline = speech_text(corpus, audio=audio, flow=flow, **settings, **IN_ORDER)
    batch = pipeline.dataset()[0]
    common = {"audio_path", "text", "text_tokens", "text_lens", "valid"}
    assert batch.keys() == common | FIELDS[audio]
    assert batch["audio_path"] == [str(corpus / f"{i}.flac") for i in range(rows)]
    assert batch["text"] == [f"clip {i}" for i in range(rows)]
    assert batch["text_tokens"].tolist() == [[b + 1 for b in t.encode()] for t in batch["text"]]
    assert batch["text_lens"].tolist() == [6] * rows
    arrays = {name: value for name, value in batch.items() if isinstance(value, np.ndarray)}
    assert {value.dtype.name for value in arrays.values()} <= {"float32", "int32", "bool"}
    (spec,) = pipeline.specs()
    with pipeline.to_jax() as batches:
        on_devices = next(batches)
    assert on_devices.keys() == arrays.keys()
    assert jax.tree.map(np.shape, spec) == jax.tree.map(np.shape, on_devices)


def test_waveforms_are_the_files_padded_with_zeros(corpus):
    batch = only_batch(corpus, rows=4)
    assert batch["waveform_lens"].tolist() == [8000, 3250, 5600, 1600]
    for i, row in enumerate(batch["waveform"]):
        own = samples_of(corpus / f"{i}.flac")
        np.testing.assert_array_equal(row, np.pad(own, (0, 8000 - len(own))))


@pytest.mark.parametrize("wanted", [16_000, 22_050])
def test_any_codec_rate_and_channel_count_gives_mono_at_one_rate(tmp_path, wanted):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)

    files = {"a.wav": 8000, "b.flac": 44_100, "c.mp3": 32_000, "d.ogg": 22_050, "e.opus": 48_000}
    for name, rate in files.items():
        kind = {"format": "OGG", "subtype": "OPUS"} if name == "e.opus" else {}
        soundfile.write(tmp_path / name, np.outer(tone(rate), [1.5, 0.5]), rate, **kind)
    write_lines(tmp_path / "manifest.jsonl", [{"audio_filepath": n, "text": n} for n in files])
    batch = only_batch(tmp_path, rows=5, sample_rate=wanted)
    assert batch["waveform_lens"].tolist() == [wanted // 2] * 5
    errors = batch["waveform"][:, : wanted // 2] - tone(wanted)
    assert np.abs(errors[:, 1000:-1000]).max() < 0.05


@pytest.mark.parametrize(
    ("preset", "rate", "bins", "lengths"),
    [
        ("whisper", 16_000, 80, [50, 20, 35, 10]),
        ("kaldi", 16_000, 80, [50, 20, 35, 10]),
        ("vocos", 24_000, 100, [47, 20, 33, 10]),
    ],
)
def test_features_are_the_presets_of_each_clip_alone(corpus, preset, rate, bins, lengths):
    batch = only_batch(corpus, rows=4, audio="log_mel", features=preset)
    assert batch["features"].shape == (4, lengths[0], bins)
    assert batch["feature_lens"].tolist() == lengths
    clips = ip.sources.read_audio(corpus, sample_rate=rate)
    for row, length, clip in zip(batch["features"], lengths, clips, strict=True):
        np.testing.assert_array_equal(row[:length], ip.transforms.LogMel(preset).map(clip)["mel"])
        assert not row[length:].any()


def test_the_speech_recipe_computes_the_same_mels_from_audio(corpus):
    batch = ip.build(config_for(corpus, batch__row_multiple=4, **IN_ORDER)).dataset()[0]
    features = only_batch(corpus, rows=4, audio="log_mel", features="vocos")
    np.testing.assert_array_equal(batch["mel"], features["features"])
    np.testing.assert_array_equal(batch["mlens"], features["feature_lens"])
    for prior, frames, tokens in zip(batch["prior"], batch["mlens"], batch["tlens"], strict=True):
        np.testing.assert_allclose(np.exp(prior[:frames, :tokens]).sum(axis=1), 1, rtol=1e-3)


def test_a_frame_is_10_ms_with_3000_to_a_clip_and_40000_to_a_batch(tmp_path):
    seconds = [30] * 50 + [30 + 1 / RATE]
    rows = [{"audio_filepath": "a.wav", "text": "a", "duration": own} for own in seconds]
    manifest = write_lines(tmp_path / "manifest.jsonl", rows)
    flags = ["--config=speech_text", f"--data={manifest}", "--config.batch.row_multiple=1"]
    plan = json_of("plan", *flags)
    assert plan["sources"][0]["filtered"] == {"over max_frames=3000": 1}
    assert [(shape["rows"], shape["frames"]) for shape in plan["shapes"]] == [(13, 3000)]


def test_segments_are_slices_of_their_recording(corpus, tmp_path):
    row = {"audio_filepath": str(corpus / "0.flac"), "text": "a"}
    rows = [row | {"offset": 0.1, "duration": 0.2}, row | {"offset": 0.3}]
    batch = only_batch(write_lines(tmp_path / "manifest.jsonl", rows), rows=2)
    whole = samples_of(corpus / "0.flac")
    np.testing.assert_array_equal(batch["waveform"], [whole[1600:4800], whole[4800:]])


def test_a_tokenizer_and_a_letter_case_decide_the_text_tokens(corpus):
    settings = {"tokenizer": lambda text: [ord(text[0]), 999], "sources__s0__case": "upper"}
    batch = only_batch(corpus, rows=4, **settings)
    assert batch["text"][0] == "CLIP 0"
    assert batch["text_tokens"].tolist() == [[ord("C"), 999]] * 4


@pytest.mark.parametrize("audio", ["waveform", "log_mel"])
def test_a_grain_source_of_waveforms_joins_a_mix(corpus, audio):
    config = config_for(corpus, recipe="speech_text", audio=audio, batch_size_s2t=8, **IN_ORDER)
    own = [{"waveform": samples_of(corpus / f"{i}.flac"), "text": f"clip {i}"} for i in range(4)]
    config.sources["own"] = ip.SourceConfig(source=own)
    batch = ip.build(config).dataset()[0]
    for name in batch.keys() - {"audio_path"}:
        np.testing.assert_array_equal(batch[name][:4], batch[name][4:])


@pytest.mark.parametrize(
    ("audio", "field", "lengths"),
    [
        ("waveform", "waveform_lens", [16_000, 16_000, 14_400]),
        ("log_mel", "feature_lens", [100, 100, 90]),
    ],
)
def test_audio_a_little_off_at_a_buckets_edge_fits_and_far_off_is_bad(
    tmp_path, caplog, audio, field, lengths
):
    write_clips(tmp_path, [1, 1.2, 0.9, 1.5, 0.5])
    rows = [{"audio_filepath": f"{i}.flac", "text": "a", "duration": 1} for i in range(5)]
    batch = only_batch(write_lines(tmp_path / "manifest.jsonl", rows), rows=5, audio=audio)
    assert batch["valid"].tolist() == [True, True, True, False, False]
    assert batch[field][:3].tolist() == lengths
    assert "decodes to 1.50 s" in caplog.text
    assert "decodes to 0.50 s" in caplog.text


SPOILERS = {
    "missing": os.remove,
    "empty": lambda path: path.write_bytes(b""),
    "html": lambda path: path.write_text("<html>Not Found</html>"),
    "half": lambda path: os.truncate(path, path.stat().st_size // 2),
    "nan": lambda path: soundfile.write(path, [np.nan] * RATE, RATE, "FLOAT", format="WAV"),
}


@pytest.mark.parametrize("spoil", SPOILERS)
def test_a_bad_file_on_one_host_changes_no_shape_or_other_row(tmp_path, caplog, spoil):
    pipeline = speech_text(write_clips(tmp_path, [1] * 4), batch_size_s2t=4, shuffle=False)
    clean = pipeline.dataset()[0]["waveform"]
    SPOILERS[spoil](tmp_path / "3.flac")
    hosts = [pipeline.dataset(host, 2)[0] for host in range(2)]
    rows = np.concatenate([batch["waveform"] for batch in hosts])
    np.testing.assert_array_equal(rows, clean[[0, 1, 2, int(hosts[1]["text"][1][-1])]])
    assert hosts[1]["text"][1] != "clip 3"
    assert f"{tmp_path / '3.flac'}: " in caplog.text


def test_a_file_with_no_header_is_left_out_until_it_is_mended(tmp_path):
    write_clips(tmp_path, [0.1] * 3, durations=False)
    sound = (tmp_path / "1.flac").read_bytes()
    SPOILERS["html"](tmp_path / "1.flac")
    plan = json_of("plan", "--config=speech_text", f"--data={tmp_path}")
    assert plan["sources"][0]["filtered"] == {"empty or unreadable": 1}
    (tmp_path / "1.flac").write_bytes(sound)
    assert len(epoch_of(speech_text(tmp_path, **IN_ORDER))) == 3


def test_a_limit_that_paths_cannot_meet_is_named(corpus):
    with pytest.raises(ip.ConfigError, match=r"Set config\.batch_size_t2s"):
        speech_text(corpus, audio="paths", flow="t2s", batch_size_s2t=4)
