import collections

import numpy as np
import pytest
from scipy.stats import chisquare

import input_pipeline as ip
from tests.stores import config_for, epoch_of, names_in, numbers_in, write_store

PAD = {"batch__remainder": "pad"}


def ids_of(pipeline, epoch=0):
    return [record["id"] for record in epoch_of(pipeline, epoch)]


def test_without_shuffling_records_come_in_file_order(tmp_path):
    config = config_for(write_store(tmp_path, [8] * 20), batch__frame_budget=64, **PAD)
    config.shuffle = False
    assert ids_of(ip.build(config), 3) == [f"u{i}" for i in range(20)]


def test_no_two_seeds_or_epochs_share_an_order(tmp_path):
    store = write_store(tmp_path, [8] * 24)
    pipelines = [ip.build(config_for(store, seed=seed)) for seed in range(4)]
    assert len({tuple(ids_of(own, epoch)) for own in pipelines for epoch in range(4)}) == 16


def test_every_order_of_a_tiny_corpus_is_equally_likely(tmp_path):
    pipeline = ip.build(config_for(write_store(tmp_path, [8] * 4), batch__row_multiple=4))
    orders = collections.Counter(tuple(ids_of(pipeline, epoch)) for epoch in range(1200))
    assert len(orders) == 24
    assert chisquare(list(orders.values())).pvalue > 0.001


def test_a_fractional_weight_gives_its_share_and_reaches_every_record(tmp_path):
    stores = [write_store(tmp_path / name, [8] * 10) for name in "ab"]
    weights = {"sources__s0__weight": 2.5, "sources__s1__weight": 0.05}
    pipeline = ip.build(config_for(*stores, **weights, **PAD))
    seen = collections.Counter(
        (record["source"], record["id"]) for e in range(20) for record in epoch_of(pipeline, e)
    )
    assert seen == {(s, f"u{i}"): n for s, n in [("s0", 50), ("s1", 1)] for i in range(10)}


def test_each_tenth_of_an_epoch_has_the_same_mix_of_short_and_long_clips(tmp_path):
    rng = np.random.default_rng(0)
    short = write_store(tmp_path / "short", rng.integers(2, 9, 1600))
    long = write_store(tmp_path / "long", rng.integers(20, 33, 1600))
    records = epoch_of(
        ip.build(config_for(short, long, batch__frame_budget=64, batch__row_multiple=1))
    )
    tenths = np.array_split([record["source"] == "s0" for record in records], 10)
    np.testing.assert_allclose([tenth.mean() for tenth in tenths], 0.5, atol=0.05)


def test_each_batch_has_the_mix_of_the_sources_that_share_its_bucket(tmp_path):
    stores = [write_store(tmp_path / "a", [8] * 240), write_store(tmp_path / "b", [8] * 80)]
    pipeline = ip.build(config_for(*stores, batch__frame_budget=128))
    for step in range(pipeline.steps_per_epoch):
        assert sum(name.startswith("s1/") for name in names_in(pipeline, step)) == 4


@pytest.mark.parametrize(("records", "hosts"), [(101, 4), (3, 8)])
def test_hosts_get_equal_steps_and_shapes_and_each_record_once(tmp_path, records, hosts):
    frames = np.random.default_rng(0).pareto(1.2, records).clip(0, 20).astype(int) * 5 + 1
    texts = ["x" * 300] + ["short"] * (records - 1)  # So one host alone has a long transcript.
    store = write_store(tmp_path, frames, texts)
    pipeline = ip.build(config_for(store, batch__frame_budget=900, num_epochs=1, **PAD))
    runs = [list(pipeline.dataset(host, hosts)) for host in range(hosts)]
    shapes = [[{k: v.shape for k, v in batch.items()} for batch in run] for run in runs]
    assert shapes == shapes[:1] * hosts
    seen = [np.compress(batch["valid"], numbers_in(batch)) for run in runs for batch in run]
    assert sorted(np.concatenate(seen)) == list(range(records))


def test_weights_that_ask_for_too_long_an_epoch_are_refused(tmp_path):
    with pytest.raises(ip.ConfigError, match="3,000,000,000 records an epoch"):
        ip.build(config_for(write_store(tmp_path, [1] * 3000), sources__s0__weight=1e6))
