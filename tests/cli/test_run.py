import json
import subprocess
import sys

import pytest

import input_pipeline as ip
from tests.commands import MAIN, error_of, json_of, output_of
from tests.stores import config_for, names_in, write_store


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "store", [20, 30, 40], spk=["mia", "bo", "bo"])


def test_a_killed_run_on_the_bundled_sample_goes_on_with_the_very_next_batch(tmp_path):
    words = [f"--config={MAIN.parent}/configs/speech.py", "--config.batch.frame_budget=20000"]
    words.append(f"--checkpoint_dir={tmp_path}")
    command = [sys.executable, MAIN, *words, "--steps=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert "bundled synthetic sample" in process.stdout.readline()
        assert any(line.startswith("step 2:") for line in process.stdout)
        process.kill()
    step = json.loads((tmp_path / "state.json").read_text())["step"]
    assert step >= 3

    out = output_of(*words, "--steps=2")
    names = names_in(ip.build(config_for(batch__frame_budget=20_000)), step)
    assert f"Resuming at step {step}," in out
    assert f"step {step}: {len(names)} records, from {names[0]}\n" in out
    assert json.loads((tmp_path / "state.json").read_text())["step"] == step + 2


def test_a_finished_run_has_nothing_more_to_stream(store, tmp_path):
    words = [f"--data={store}", f"--checkpoint-dir={tmp_path}/new/run", "--config.num_epochs=3"]
    runs = [json_of(*words, "--steps=2") for _ in range(3)]
    assert [(run["first_step"], run["batches"]) for run in runs] == [(0, 2), (2, 1), (3, 0)]


def test_after_the_data_changed_start_step_goes_on_with_the_saved_ids(store, tmp_path):
    words = [f"--data={store}", f"--checkpoint_dir={tmp_path}/run", "--steps=2"]
    output_of(*words)
    write_store(store, [20, 30], spk=["mia", "al"])
    message = error_of(*words)
    assert "run/state.json" in message
    assert "had 3 records and now has 2" in message
    assert "--start_step=2" in message
    assert json_of(*words, "--start_step=2")["step"] == 4
    ids = json.loads((tmp_path / "run/ids.json").read_text())
    assert ids["speakers"] == {"bo": 0, "mia": 1, "al": 2}


def test_a_checkpoint_that_cannot_be_written_whole_leaves_the_earlier_one(store, tmp_path):
    import resource

    words = [f"--data={store}", f"--checkpoint_dir={tmp_path}/run", "--steps=2"]
    output_of(*words)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        message = error_of(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message
    assert json_of(*words)["first_step"] == 2


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 99}'])
def test_a_damaged_checkpoint_is_named_and_left_alone(store, tmp_path, text):
    (tmp_path / "state.json").write_text(text)
    assert "state.json" in error_of(f"--data={store}", f"--checkpoint_dir={tmp_path}")
    assert (tmp_path / "state.json").read_text() == text


def test_a_checkpoint_dir_that_is_no_local_folder_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (store / "meta.jsonl", "file:///run"):
        assert "is no local folder" in error_of(f"--data={store}", f"--checkpoint_dir={folder}")


def test_a_missing_or_empty_store_gives_one_line(tmp_path):
    assert f"{tmp_path}/absent: no such file or folder" in error_of(f"--data={tmp_path}/absent")
    assert "the folder is empty" in error_of(f"--data={tmp_path}")
    assert "is empty. Check the path" in error_of(f"--data={write_store(tmp_path / 'a', [])}")


def test_short_features_give_one_line(store):
    (store / "mels.f16").write_bytes(bytes(200 * 60))
    assert 'meta.jsonl:3: record "u2" ends at frame 90' in error_of(f"--data={store}")


def test_a_broken_manifest_line_gives_one_line(store):
    (store / "meta.jsonl").write_text((store / "meta.jsonl").read_text()[:-9])
    assert "meta.jsonl:3: not valid JSON" in error_of(f"--data={store}")


def test_an_unknown_speaker_gives_one_line(store, tmp_path):
    (tmp_path / "table.json").write_text('{"bo": 0}')
    message = error_of(f"--data={store}", f"--config.ids.speakers={tmp_path}/table.json")
    assert 'record "u0" has spk "mia", which is not in config.ids.speakers' in message


def test_too_small_a_budget_gives_one_line_with_a_budget_that_works(store):
    assert "Raise it to 320," in error_of(f"--data={store}", "--config.batch.frame_budget=319")
    assert (
        json_of(f"--data={store}", "--config.batch.frame_budget=320", "--steps=1")["batches"] == 1
    )
