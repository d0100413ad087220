import grain
import numpy as np
import pytest

import input_pipeline as ip

FRAMES, TOKENS = np.random.default_rng(0).integers(1, [[90], [30]], (2, 60))
RECORDS = [
    {
        "number": i,
        "name": f"r{i}",
        "features": np.full((5, t), i + 1, np.float32),
        "audio": {"samples": np.ones(t * 4, np.int16)},
        "text": list(range(1, n + 1)),
    }
    for i, (t, n) in enumerate(zip(FRAMES.tolist(), TOKENS.tolist(), strict=True))
]
DATASET = grain.MapDataset.source(RECORDS)
BOTH = np.stack([FRAMES, TOKENS], axis=1)


def test_each_element_comes_once_with_every_axis_that_follows_the_lengths_padded():
    seen = []
    for batch in ip.batch_by_length(DATASET, BOTH, frame_budget=800, remainder="pad"):
        rows, _, frames = batch["features"].shape
        assert rows * frames <= 800
        assert batch["audio"]["samples"].shape == (rows, 4 * frames)
        assert batch["name"] == [f"r{number}" for number in batch["number"]]
        np.testing.assert_array_equal(batch["lengths"], BOTH[batch["number"]])
        for row, (t, n) in enumerate(batch["lengths"]):
            padded = np.pad(RECORDS[batch["number"][row]]["features"], [(0, 0), (0, frames - t)])
            np.testing.assert_array_equal(batch["features"][row], padded, strict=True)
            assert np.trim_zeros(batch["text"][row], "b").tolist() == list(range(1, n + 1))
        seen += batch["number"][batch["valid"]].tolist()
    assert sorted(seen) == list(range(60))


def test_what_follows_no_length_stays_a_list():
    batch = ip.batch_by_length(DATASET, FRAMES, size=4)[0]
    assert batch["text"] == [RECORDS[number]["text"] for number in batch["number"]]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint64, object])
def test_bare_arrays_become_data_whatever_holds_the_lengths(dtype):
    lengths = np.array([3, 127, 0, 2], dtype)
    arrays = [np.ones(length, np.int8) for length in lengths]
    lengths = lengths.tolist() if dtype is object else lengths
    (batch,) = ip.batch_by_length(arrays, lengths, size=4, shuffle=False)
    assert batch["data"].shape == (4, 127)
    assert batch["data"].sum(axis=1).tolist() == batch["lengths"].tolist() == [3, 127, 0, 2]


def test_it_is_a_grain_dataset_with_shards_epochs_and_checkpoints():
    def numbers(**settings):
        batches = ip.batch_by_length(DATASET, FRAMES, size=4, seed=3, num_epochs=2, **settings)
        return batches.map(lambda batch: batch["number"].tolist())

    whole, halves = list(numbers()), [numbers(shard_index=i, shard_count=2) for i in range(2)]
    assert [a + b for a, b in zip(*halves, strict=True)] == whole
    assert whole[: len(whole) // 2] != whole[len(whole) // 2 :]
    first, second = iter(numbers()), iter(numbers())
    next(first)
    second.set_state(first.get_state())
    assert list(second) == whole[1:]


def test_one_wrong_length_is_found_when_its_element_is_read():
    lengths = FRAMES.copy()
    for number in range(0, 60, 7):  # Some of these are among the elements that are probed.
        lengths[:] = FRAMES
        lengths[number] += 1
        with pytest.raises(ip.DataError, match="Pass the true lengths"):
            list(ip.batch_by_length(DATASET, lengths, size=4, remainder="pad"))


@pytest.mark.parametrize(
    ("dataset", "lengths", "settings", "message"),
    [
        (DATASET.shuffle(0), FRAMES, {}, "not yet shuffled"),
        (DATASET.filter(lambda r: r["number"] % 2), FRAMES, {}, "ilter the data"),
        (DATASET.filter(lambda r: r["number"] != 13), FRAMES, {}, "ilter the data"),
        (DATASET.repeat(), FRAMES, {}, "elements, and lengths 60"),
        (DATASET.to_iter_dataset(), FRAMES, {}, "__len__ and __getitem__"),
        (DATASET.map(lambda r: (r["features"], 1)), FRAMES, {}, "Map them to dicts"),
        (DATASET.map(lambda r: {**r, "valid": 1}), FRAMES, {}, "'valid'"),
        (DATASET, FRAMES / 2, {}, r"lengths is float64 \[60\]"),
        (DATASET, -FRAMES, {}, "whole numbers from 0"),
        (DATASET, BOTH.T, {}, r"\[2, 60\]"),
        (DATASET, [[1, 2], [3]], {}, "whole numbers from 0"),
        (DATASET, 60, {}, "whole numbers from 0"),
        (DATASET, FRAMES, {"frame_budjet": 9}, "Did you mean frame_budget"),
        (DATASET, FRAMES, {"frame_budget": 900}, "exactly one"),
        (DATASET, FRAMES, {"seed": None}, "seed=None"),
        (DATASET, FRAMES, {"num_epochs": -1}, "num_epochs=-1"),
        (DATASET, FRAMES, {"shard_index": 2, "shard_count": 2}, "no shard 2 of 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(dataset, lengths, settings, message):
    with pytest.raises((ip.ConfigError, ip.DataError), match=message):
        list(ip.batch_by_length(dataset, lengths, size=4, **settings))
