import hashlib
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

import input_pipeline as ip
from tests.commands import error_of, json_of
from tests.sources.corpora import write, write_audio, write_common_voice, write_lines
from tests.storage import http_server
from tests.storage.s3_server import forget_cloud_settings
from tests.storage.test_hub import Hub
from tests.stores import config_for, write_store

MIXED = """
experiment:
  name: run-${now:%H}
  output: ${hydra:runtime.output_dir}/${oc.env:NO_SUCH_VARIABLE}
  owner: ???
root: ROOT
dataset:
  params:
    num_workers: 2
    dataloader_timeout: 120
    prefetch_factor: 3
    persistent_workers: false
    pin_memory: true
    shuffle_buffer_size: ${nowhere}
    audio_data:
      - name: CommonVoice
        commonvoice_path: ${root}/cv
        split: train
        note: ${nowhere}
      - name: jsonl
        jsonl_path: ${root}/lines.jsonl
        text_key: said
        audio_root: ${root}/wavs
        use_precomputed_tokens: true
        precomputed_tokens_root: ${root}/tokens
      - dataset_id: speechcolab/gigaspeech
        subset: xs
        split: train+validation
training:
  batch_size_s2t: 4
  batch_size_t2s: 3
"""

CARD = """---
configs:
- config_name: xs
  data_files:
  - {split: train, path: data/a-*}
  - {split: validation, path: data/b-*}
  - {split: test, path: data/c-*}
---
"""


def load(folder, corpus="{name: librispeech}", params="", training=""):
    text = (
        f"dataset:\n  params:\n    audio_data: [{corpus}]\n    {params}\ntraining: {{{training}}}"
    )
    return ip.load_config(write(folder / "train.yaml", text))


@pytest.fixture
def mixed(tmp_path, monkeypatch):
    """Twelve records: four from each corpus. The first two of the JSON lines have tokens."""
    write_common_voice(tmp_path / "cv", train=[f'"voice {i}' for i in range(4)], dev=["no"])
    keys = ("speech", "audio_path", "path", "speech")
    lines = [{key: f"{i}.wav", "said": f"line {i}"} for i, key in enumerate(keys)]
    write_lines(tmp_path / "lines.jsonl", lines)
    for i in range(4):
        write_audio(tmp_path / "cv" / "clips" / f"train_{i}.mp3")
        path = write_audio(tmp_path / "wavs" / f"{i}.wav").resolve()
        name = hashlib.sha1(str(path).encode()).hexdigest()
        if i < 2:
            tokens = write(tmp_path / "tokens" / name[:2] / name[2:4] / f"{name}.pt")
            torch.save(torch.tensor([[i, 7, 9]]), tokens)

    files = {"README.md": CARD.encode()}
    for part in "abc":
        texts = [f"{part} <COMMA> {i} <PERIOD>" for i in range(2)]
        audio = [{"bytes": path.read_bytes(), "path": None}] * 2
        ids = {"segment_id": [f"{part}0", f"{part}1"], "audio_id": [part] * 2}
        times = {"begin_time": [0.0, 9.0], "end_time": [0.3, 9.3]}
        table = pa.table({**ids, **times, "text": texts, "audio": audio})
        pq.write_table(table, tmp_path / "part")
        files[f"data/{part}-00000.parquet"] = (tmp_path / "part").read_bytes()
    forget_cloud_settings(monkeypatch, tmp_path)
    with http_server.serve() as server:
        server.route = hub = Hub(None)
        hub.files = files

        def with_ranges(request, name, query):
            if name in files and "Range" in request.headers:
                server.files[request.path] = files[name]
                return request.serve()
            return Hub.resolve(hub, request, name, query)

        hub.resolve = with_ranges
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "letmein")
        yield write(tmp_path / "train.yaml", MIXED.replace("ROOT", str(tmp_path)))


@pytest.mark.parametrize(("flow", "rows"), [("s2t", 4), ("t2s", 3)])
def test_three_corpora_with_some_cached_tokens_run_in_each_flow(mixed, flow, rows):
    config = ip.load_config(mixed)
    config.flow, config.num_epochs, config.batch.remainder = flow, 1, "pad"
    tokens = {}
    with ip.build(config).to_numpy() as batches:
        for batch in batches:
            assert len(batch["text"]) == rows
            for row in batch["valid"].nonzero()[0]:
                assert soundfile.info(batch["audio_path"][row]).duration > 0.2
                own = batch["audio_tokens"][row]
                tokens[batch["text"][row]] = None if own is None else own.tolist()
    assert tokens == {
        **{f'"VOICE {i}': None for i in range(4)},
        **{f"line {i}": [i, 7, 9] if i < 2 else None for i in range(4)},
        **{f"{part}, {i}.": None for part in "ab" for i in range(2)},
    }


def test_the_command_line_picks_the_flows_batch_size(mixed):
    plan = json_of("plan", f"--config={mixed}", "--config.flow=t2s")
    assert {shape["rows"] for shape in plan["shapes"]} == {3}
    report = json_of("debug", "--config", mixed, "--flow=t2s", "--max-batches=1", "--num-workers=0")
    assert (report["batches"], report["records"]) == (1, 3)


def test_batch_sizes_are_per_rank(mixed, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    config = ip.load_config(mixed)
    loader = config.loader
    assert (loader.threads, loader.timeout, loader.prefetch_factor) == (2, 120, 3)
    assert loader.pin_memory
    pipeline = ip.build(config)
    assert len(pipeline.records(0)) == 8
    with pipeline.to_torch() as batches:
        assert len(next(iter(batches))["text"]) == 4


@pytest.mark.parametrize(
    ("corpus", "expected"),
    [
        (
            "{name: LibriSpeech_ASR, config: clean, split: train.100 + train.360}",
            (
                "librispeech",
                "hf://datasets/openslr/librispeech_asr",
                "clean",
                "train.100+train.360",
            ),
        ),
        (
            "{name: gigaspeech, dataset_id: lab/copy}",
            ("gigaspeech", "hf://datasets/lab/copy", "", ""),
        ),
        ("{dataset_id: lab/talks, config: 2020}", ("talks", "hf://datasets/lab/talks", "2020", "")),
        ("{name: common_voice, data_root: d, subset: other}", ("commonvoice", "d", "", "other")),
        ("{name: mine, dataset_id: JSONL, jsonl_path: a, split: null}", ("jsonl", "a", "", "")),
    ],
)
def test_every_spelling_of_a_corpus(corpus, expected, tmp_path):
    sources = load(tmp_path, f"{corpus}, {corpus}").sources
    name, source = next(iter(sources.items()))
    assert (name, source.path, source.subset, source.split) == expected
    assert list(sources) == [name, f"{name}_2"]


@pytest.mark.parametrize("factor", [1, 5])
def test_prefetch_factor_is_the_batches_ahead_for_each_worker(factor, tmp_path):
    store, loaded = write_store(tmp_path, [5] * 8), threading.Semaphore(0)
    config = config_for(store, loader__threads=2, loader__prefetch_factor=factor)
    pipeline = ip.build(config, batch_transforms=[lambda batch: loaded.release() or batch])
    with pipeline.to_numpy() as batches:
        next(batches)
        assert all(loaded.acquire(timeout=60) for _ in range(1 + 2 * factor))
        assert not loaded.acquire(timeout=0.1)


def test_values_may_come_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKERS", "0")
    corpus = """{name: jsonl, jsonl_path: a, wav_root: w, audio_key: clip,
      require_precomputed_tokens: "${oc.env:STRICT,true}", precomputed_tokens_root: t}"""
    config = load(tmp_path, corpus, "num_workers: ${oc.env:WORKERS}")
    source = config.sources["jsonl"]
    assert (config.loader.threads, source.root, source.file_key) == (0, "w", "clip")
    assert (source.token_cache.root, source.token_cache.required) == ("t", True)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"corpus": ""}, r"audio_data is \[\]"),
        ({"corpus": "librispeech"}, r"audio_data\[0\] is 'librispeech'"),
        ({"corpus": "{name: gigaspech}"}, "Did you mean gigaspeech"),
        ({"corpus": "{name: commonvoice}"}, r"audio_data\[0\] has no commonvoice_path"),
        ({"corpus": "{name: gigaspeech, subset: no}"}, "subset is False.*quotes"),
        ({"corpus": "{name: gigaspeech, use_precomputed_tokens: yes}"}, "precomputed_tokens_root"),
        ({"params": "num_workers: ${nowhere}"}, "num_workers cannot be resolved.*nowhere"),
        ({"params": "num_workers: ???"}, "num_workers cannot be resolved"),
        ({"params": "num_workers: -1"}, "dataset.params.num_workers=-1 is out of range"),
        ({"training": "batch_size_t2s: big"}, "training.batch_size_t2s='big'"),
        ({"params": "a: b: c"}, "train.yaml:4: not a YAML config"),
        ({"params": "a: " + "b" * 2**20}, "over 1 MB"),
    ],
)
def test_mistakes_name_the_file_and_the_key(parts, message, tmp_path):
    with pytest.raises(ip.ConfigError, match=message) as caught:
        load(tmp_path, **parts)
    assert str(caught.value).startswith(str(tmp_path / "train.yaml"))


def test_a_python_tag_is_not_run(tmp_path):
    path = write(tmp_path / "a.yml", f"a: !!python/object/apply:os.mkdir [{tmp_path}/ran]")
    assert "a.yml:1" in error_of("plan", f"--config={path}")
    assert not (tmp_path / "ran").exists()


def test_loading_imports_neither_grain_nor_jax(tmp_path):
    load(tmp_path)
    code = (
        "import sys, input_pipeline as ip; ip.load_config(sys.argv[1]);"
        "assert not {'grain', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "train.yaml"], check=True)
