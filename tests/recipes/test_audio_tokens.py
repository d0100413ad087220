"""The token cache, and `audio=paths`."""

import logging
import os
import pathlib

import numpy as np
import pytest
import soundfile
import torch

import input_pipeline as ip
from input_pipeline.config.common import TokenCacheConfig
from tests.commands import json_of
from tests.recipes.clips import (
    IN_ORDER,
    RATE,
    lists,
    only_batch,
    samples_of,
    save_tokens,
    speech_text,
    token_file,
    write_clips,
    write_lines,
)
from tests.stores import config_for, epoch_of


@pytest.fixture
def corpus(tmp_path):
    """Four files that block whoever opens them, as no audio or header may be read."""
    rows = [{"speech": f"é{i}.wav", "text": f"clip {i}"} for i in range(4)]
    folder = write_lines(tmp_path / "corpus/manifest.jsonl", rows).parent
    for row in rows:
        os.mkfifo(folder / row["speech"])
    return folder


@pytest.fixture
def root(tmp_path):
    return tmp_path / "tokens"


def fill(root, corpus, values):
    for i, value in enumerate(values):
        if value is not None:
            save_tokens(root, corpus / f"é{i}.wav", value)


def paths_batch(*paths, rows=4, **settings):
    return only_batch(*paths, rows=rows, audio="paths", **settings)


def test_tensors_and_lists_are_padded_and_records_without_are_counted(corpus, root, caplog):
    fill(root, corpus, [np.array([[5, 6, 70_000]]), None, [8, 0], np.array([9], np.int16)])
    caplog.set_level(logging.INFO)
    batch = only_batch(corpus, rows=3, audio="tokens", token_cache__root=root)
    assert batch["audio_tokens"].tolist() == [[5, 6, 70_000], [8, 0, 0], [9, 0, 0]]
    assert batch["audio_token_lens"].tolist() == [3, 2, 1]
    assert "s0: 75.0% of 4 records have cached tokens" in caplog.text
    flags = [f"--data={corpus}", "--config.audio=tokens", f"--config.token_cache.root={root}"]
    plan = json_of("plan", "--config=speech_text", *flags, "--config.max_frames=2")
    assert plan["sources"][0]["filtered"] == {"no cached tokens": 1, "over max_frames=2": 1}


def test_codebooks_get_an_axis_and_a_file_with_others_is_bad(corpus, root, caplog):
    values = [np.array([[[1, 2], [3, 4]]]), [[5], [6]], np.array([[7, 9], [8, 0]]).T, [1, 2]]
    fill(root, corpus, values)
    settings = {"audio": "tokens", "token_cache__root": root, "batch_size_s2t": 4}
    pipeline = speech_text(corpus, **settings, **IN_ORDER)
    batch = pipeline.dataset()[0]
    expected = [[[1, 2], [3, 4]], [[5, 0], [6, 0]], [[7, 8], [9, 0]]]
    assert batch["audio_tokens"][batch["valid"]].tolist() == expected
    assert batch["audio_token_lens"][:3].tolist() == [2, 1, 2]
    assert pipeline.info["num_codebooks"] == 2
    assert "has shape [2], not [2, frames]" in caplog.text


def test_paths_give_tokens_or_none_and_open_no_audio(corpus, root):
    assert paths_batch(corpus)["audio_tokens"] == [None] * 4
    fill(root, corpus, [np.array([[5, 6]]), None, [8]])
    settings = {"audio": "paths", "token_cache__root": root, "batch_size_s2t": 4}
    pipeline = speech_text(corpus, **settings, **IN_ORDER)
    batch = pipeline.dataset()[0]
    assert batch["audio_path"] == [str(corpus / f"é{i}.wav") for i in range(4)]
    assert lists(batch["audio_tokens"]) == [[5, 6], None, [8], None]
    fill(root, corpus, [None, [7]])  # As the trainer does with what it has encoded.
    (tensors,) = pipeline.to_torch()
    assert lists(tensors["audio_tokens"]) == [[5, 6], [7], [8], None]
    assert tensors["audio_tokens"][0].dtype == torch.int64


def test_paths_batches_have_one_size_whatever_their_texts(corpus):
    rows = [{"speech": "é0.wav", "text": "x" * (1 + i * i % 200)} for i in range(101)]
    manifest = write_lines(corpus / "manifest.jsonl", rows)
    pipeline = speech_text(manifest, audio="paths", batch_size_s2t=6, num_epochs=1)
    assert {len(batch["audio_path"]) for batch in pipeline.to_numpy()} == {6}


def test_required_tokens_filter_paths_too(corpus, root):
    fill(root, corpus, [None, [1], None, [3]])
    batch = paths_batch(corpus, rows=2, token_cache=TokenCacheConfig(root=root, required=True))
    assert lists(batch["audio_tokens"]) == [[1], [3]]


def test_a_missing_file_is_bad_unless_its_tokens_are_cached(corpus, root, caplog):
    fill(root, corpus, [[1]])
    for i in range(2):
        (corpus / f"é{i}.wav").unlink()
    assert paths_batch(corpus, token_cache__root=root)["valid"].tolist() == [1, 0, 1, 1]
    assert "é1.wav: no such file" in caplog.text


def test_the_key_has_home_and_links_resolved(corpus, root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "folder").symlink_to(corpus)
    (tmp_path / "file.wav").symlink_to(corpus / "é2.wav")
    names = ["~/corpus/é0.wav", "folder/é1.wav", "file.wav", "corpus/../corpus/é3.wav"]
    manifest = write_lines(tmp_path / "list.jsonl", [{"speech": n, "text": "a"} for n in names])
    fill(root, corpus, [[0], [1], [2], [3]])
    batch = paths_batch(manifest, token_cache__root="~/tokens")
    assert lists(batch["audio_tokens"]) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("audio", ["tokens", "paths"])
def test_no_hit_is_an_error_that_shows_a_key_and_a_prefix_mends_it(corpus, root, audio):
    fill(root, pathlib.Path("/mnt/old"), [[0], [1], [2], [3]])
    settings = {"rows": 4, "audio": audio, "sources__s0__token_cache__root": root}
    with pytest.raises(ip.DataError, match="old_prefix") as raised:
        only_batch(corpus, **settings)
    assert f'"{corpus}/é0.wav"' in str(raised.value)
    assert str(token_file(root, corpus / "é0.wav")) in str(raised.value)
    settings |= {"token_cache__old_prefix": "/mnt/old/", "token_cache__new_prefix": corpus}
    assert lists(only_batch(corpus, **settings)["audio_tokens"]) == [[0], [1], [2], [3]]


def test_a_prefix_is_whole_folders_and_a_source_with_no_hit_is_a_warning(corpus, root, caplog):
    other = write_clips(corpus.with_name("corpus2"), [0.1])
    fill(root, pathlib.Path("/old"), [[7]])
    save_tokens(root, "/old2/0.flac", [8])
    cache = TokenCacheConfig(root=root, old_prefix="/old", new_prefix=corpus)
    batch = paths_batch(corpus, other, rows=5, token_cache=cache)
    assert lists(batch["audio_tokens"]) == [[7], None, None, None, None]
    assert f'Source s1: found no cached tokens. For the key "{other}/0.flac"' in caplog.text


def test_a_hit_that_the_sample_misses_is_no_error(tmp_path, root, caplog):
    rows = [{"speech": f"{i}.wav", "text": "a"} for i in range(600)]
    manifest = write_lines(tmp_path / "manifest.jsonl", rows)
    save_tokens(root, tmp_path / "599.wav", [1])
    caplog.set_level(logging.INFO)
    speech_text(manifest, audio="paths", batch_size_s2t=4, token_cache__root=root)
    assert "0.0% of 300 sampled records" in caplog.text


def test_tokens_need_a_cache_but_not_for_every_source(corpus, root, caplog):
    with pytest.raises(ip.ConfigError, match=r"Set config\.token_cache\.root"):
        speech_text(corpus, audio="tokens")
    with pytest.raises(ip.DataError, match="no such folder of cached tokens"):
        speech_text(corpus, audio="tokens", token_cache__root=root)
    fill(root, corpus, [[1]])
    settings = {"audio": "tokens", "sources__s1__token_cache__root": root}
    assert only_batch(corpus, corpus, rows=1, **settings)["audio_tokens"].tolist() == [[1]]
    assert "every record filtered out: 4 no cached tokens" in caplog.text


def test_tokens_added_or_written_anew_are_counted_anew(corpus, root, caplog):
    def build():
        return speech_text(corpus, audio="tokens", token_cache__root=root, **IN_ORDER)

    fill(root, corpus, [[1], [2]])
    assert len(epoch_of(build())) == 2
    fill(root, corpus, [None, None, [3]])
    running = build()
    assert len(epoch_of(running)) == 3
    fill(root, corpus, [[1] * 9])
    assert running.dataset()[0]["valid"].sum() == 2
    assert "has 9 cached tokens, but had 1" in caplog.text
    assert build().dataset()[0]["audio_token_lens"][:3].tolist() == [9, 1, 1]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.array([0.5]), "not whole numbers"),
        (np.array([2**31]), "past 32 bits"),
        (np.zeros((2, 2, 2), int), "not whole numbers"),
        (os.getcwd, "run code"),
    ],
)
def test_a_file_that_holds_no_tokens_is_never_used(corpus, root, caplog, value, cause):
    fill(root, corpus, [[1], value])
    assert paths_batch(corpus, token_cache__root=root)["valid"].tolist() == [1, 0, 1, 1]
    assert cause in caplog.text
    caplog.clear()
    assert only_batch(corpus, rows=1, audio="tokens", token_cache__root=root)["text"] == ["clip 0"]
    assert cause in caplog.text


def write_segments(folder, suffix="flac"):
    write_clips(folder, [1], rate=22_050, suffix=suffix)
    row = {"audio_filepath": f"0.{suffix}", "text": "a", "duration": 0.4}
    write_lines(folder / "manifest.jsonl", [row | {"offset": 0}, row | {"offset": 0.6}])
    whole = samples_of(folder / f"0.{suffix}")
    return [whole[:8820], whole[13_230:]]


def write_table(folder):
    import pyarrow as pa
    import pyarrow.parquet

    clips = write_clips(folder.with_name("clips"), [0.1, 0.2], rate=22_050)
    audio = [{"bytes": (clips / f"{i}.flac").read_bytes(), "path": "a.flac"} for i in range(2)]
    folder.mkdir()
    table = pa.table({"id": ["same", "same"], "audio": audio, "text": ["a", "b"]})
    pyarrow.parquet.write_table(table, folder / "train.parquet")
    return [samples_of(clips / f"{i}.flac") for i in range(2)]


@pytest.mark.parametrize("write", [write_segments, write_table])
def test_parts_of_files_are_extracted_to_files_that_keep_their_tokens(tmp_path, root, write):
    data, cache = tmp_path / "data", tmp_path / "cache"
    expected, before = write(data), sorted(data.rglob("*"))
    paths = paths_batch(data, rows=2, cache__dir=cache)["audio_path"]
    for path, samples in zip(paths, expected, strict=True):
        assert soundfile.info(path).samplerate == 22_050
        np.testing.assert_array_equal(samples_of(path), samples)
    assert sorted(data.rglob("*")) == before

    save_tokens(root, paths[1], [4, 2])
    settings = {"cache__dir": cache, "token_cache__root": root}
    written = os.stat(paths[0])
    again = paths_batch(data, rows=2, seed=1, **settings)
    assert (again["audio_path"], lists(again["audio_tokens"])) == (paths, [None, [4, 2]])
    assert os.stat(paths[0]).st_ino == written.st_ino

    moved = data.rename(tmp_path / "moved")
    settings |= {"token_cache__old_prefix": data, "token_cache__new_prefix": moved}
    batch = only_batch(moved, rows=1, audio="tokens", **settings)
    assert batch["audio_tokens"].tolist() == [[4, 2]]


def test_lossy_audio_is_extracted_as_it_decodes(tmp_path):
    expected = write_segments(tmp_path, "ogg")
    path = paths_batch(tmp_path, rows=2)["audio_path"][0]
    np.testing.assert_array_equal(samples_of(path), expected[0])


def test_an_extracted_file_follows_its_recording(tmp_path):
    write_segments(tmp_path)
    paths = paths_batch(tmp_path, rows=2)["audio_path"]
    soundfile.write(tmp_path / "0.flac", np.full(RATE, 0.25), RATE)
    assert paths_batch(tmp_path, rows=2)["audio_path"] == paths
    assert samples_of(paths[0]).tolist() == [0.25] * 6400


def test_the_name_of_an_extracted_file_never_changes(tmp_path):
    write_segments(tmp_path)
    config = config_for(tmp_path, recipe="speech_text", audio="paths", batch_size_s2t=2, **IN_ORDER)
    config.token_cache = TokenCacheConfig(old_prefix="/data", new_prefix=tmp_path)
    path = ip.build(config).dataset()[0]["audio_path"][1]
    assert path == f"{config.cache.dir}/extracted/8e/8ec23a14093ebda3fdddeca90aca6d7f246d8039.wav"
