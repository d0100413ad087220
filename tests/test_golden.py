"""Files that users keep must go on meaning the same. tests/golden holds one of each version.

A golden file is never rewritten. A change that breaks one needs a new version and a new file.
"""

import json
import pathlib
import shutil

import pytest

import input_pipeline as ip
from tests.commands import json_of, output_of
from tests.stores import config_for, names_in, write_store

GOLDEN = pathlib.Path(__file__).parent / "golden"
SOURCES = {"books": (40, 1.0, "en"), "studio": (14, 2.5, "hi"), "web": (30, 0.3, "de")}


def golden(name):
    content = json.loads((GOLDEN / name).read_text())
    assert content.get("state", content)["version"] == 1
    return content


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


def write_sources(root):
    for name, (size, _, lang) in SOURCES.items():
        frames = [1 + (i * 37 + size) % 60 for i in range(size)]
        texts = ["x" * (i * 11 % 7 if i % 3 else 40) for i in range(size)]
        speakers = [f"{name}{i % 2}" for i in range(size)]
        write_store(root / name, frames, texts, lang=[lang] * size, spk=speakers)
    return root


def build(root, **settings):
    sources = {n: ip.SourceConfig(path=root / n, weight=own[1]) for n, own in SOURCES.items()}
    limits = {"batch__frame_budget": 240, "batch__row_multiple": 4, "batch__max_shapes": 6}
    return ip.build(config_for(sources=sources, seed=7, **limits, **settings))


def run_flags(root, folder):
    return [
        f"--data={root}",
        f"--checkpoint_dir={folder}",
        "--config.seed=7",
        "--config.batch.frame_budget=240",
        "--config.batch.row_multiple=4",
        "--config.batch.max_shapes=6",
        *(f"--config.sources.{name}.weight={own[1]}" for name, own in SOURCES.items()),
    ]


def test_a_saved_state_goes_on_with_the_batches_that_followed_it(root):
    saved, pipeline = golden("iterator_state_v1.json"), build(root)
    with pipeline.to_numpy() as batches:
        batches.set_state(saved["state"])
        assert batches.get_state() == saved["state"]
        for step, names in enumerate(saved["next_batches"], saved["state"]["step"]):
            assert " ".join(names_in(pipeline, step)) == names
            numbers = [int(name.partition("/u")[2]) for name in names.split()]
            assert next(batches)["mel"][:, 0, 0].tolist() == numbers
    assert len(saved["next_batches"]) > pipeline.steps_per_epoch


def test_a_saved_ids_file_gives_its_ids(root, tmp_path):
    file = shutil.copy(GOLDEN / "checkpoint_v1/ids.json", tmp_path)
    info = ip.build(config_for(root / "studio", ids__file=file)).info
    tables = {name: info[name] for name in ("speakers", "languages", "tokens")}
    assert {"version": 1, **tables} == golden("checkpoint_v1/ids.json")


def test_run_resumes_from_a_saved_checkpoint(root, tmp_path):
    flags = run_flags(root, shutil.copytree(GOLDEN / "checkpoint_v1", tmp_path / "run"))
    first = golden("iterator_state_v1.json")["next_batches"][0].split()
    assert f"step 5: {len(first)} records, from {first[0]}\n" in output_of(*flags, "--steps=1")


def test_run_still_writes_that_checkpoint(root, tmp_path):
    json_of(*run_flags(root, tmp_path), "--steps=5")
    written = {path.name: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    assert written == {name: golden(f"checkpoint_v1/{name}") for name in ("ids.json", "state.json")}
