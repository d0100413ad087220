"""What every plan promises, whatever the lengths, weights and limits."""

import collections
import json
import math
import pathlib
import tempfile

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import input_pipeline as ip
from tests.stores import config_for, epoch_of, names_in, write_store

MAX_FRAMES, MAX_TOKENS = 60, 30


@st.composite
def corpora(draw):
    """Gives the frames and tokens of each record, of which a few are past the limits."""
    rng, size = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(0, 80))
    highest = draw(st.sampled_from([(3, 3), (20, 33), (66, 8), (66, 33)]))
    return [(5, 4), *rng.integers((0, 2), highest, (size, 2)).tolist()]


@st.composite
def setups(draw, remainders=("fill", "pad", "drop"), weights=(1, 1, 2, 2.5, 0.3, 1e-6)):
    sources = draw(st.lists(st.tuples(corpora(), st.sampled_from(weights)), min_size=1, max_size=3))
    multiple, size = draw(st.sampled_from([1, 2, 3, 8])), draw(st.sampled_from([0, 0, 0, 1, 6]))
    rows = size or multiple
    return sources, {
        "seed": draw(st.integers(0, 2**63 - 1)),
        "shuffle": draw(st.booleans()),
        "batch__size": size,
        "batch__frame_budget": 0 if size else rows * MAX_FRAMES + draw(st.integers(0, 600)),
        "batch__row_multiple": multiple,
        "batch__replicas": draw(st.sampled_from([1, 1, 2])),
        "batch__max_shapes": draw(st.sampled_from([1, 2, 5, 32])),
        "batch__max_rows": draw(st.sampled_from([0, rows, 2 * rows + 1])),
        "batch__max_cells": draw(st.sampled_from([0, rows * MAX_FRAMES * MAX_TOKENS])),
        "batch__remainder": draw(st.sampled_from(remainders)),
    }


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")

    def build(sources, options):
        folder = pathlib.Path(tempfile.mkdtemp(dir=root))
        paths = [
            write_store(folder / str(i), [t for t, _ in own], ["x" * (n - 2) for _, n in own])
            for i, (own, _) in enumerate(sources)
        ]
        weights = {f"sources__s{i}__weight": weight for i, (_, weight) in enumerate(sources)}
        limits = {"max_frames": MAX_FRAMES, "max_tokens": MAX_TOKENS, "loader__threads": 0}
        try:
            return ip.build(config_for(*paths, **options, **weights, **limits))
        except ip.ConfigError as error:
            assume("drop leaves no batch" not in str(error))
            raise

    return build


def kept(sources):
    return {
        (f"s{i}", f"u{row}"): weight
        for i, (lengths, weight) in enumerate(sources)
        for row, (frames, tokens) in enumerate(lengths)
        if 0 < frames <= MAX_FRAMES and tokens <= MAX_TOKENS
    }


@given(setups())
def test_each_kept_record_comes_as_often_as_its_weight_says_in_every_epoch(build, setup):
    pipeline, weights, remainder = build(*setup), kept(setup[0]), setup[1]["batch__remainder"]
    for epoch in (0, 1, 10**9):
        seen = collections.Counter((r["source"], r["id"]) for r in epoch_of(pipeline, epoch))
        assert seen.keys() <= weights.keys()
        for name, weight in weights.items():
            if remainder != "drop":
                assert seen[name] >= math.floor(weight)
            whole_weights = all(weight == int(weight) for weight in weights.values())
            if remainder == "pad" or (remainder == "drop" and whole_weights):
                assert seen[name] <= math.ceil(weight)


@given(setups())
def test_every_batch_is_within_the_limits_and_holds_its_planned_records_whole(build, setup):
    pipeline, (sources, options) = build(*setup), setup
    batch = {name.removeprefix("batch__"): value for name, value in options.items()}
    dataset, shapes = pipeline.dataset(), set()
    for step in range(pipeline.steps_per_epoch):
        loaded, records = dataset[step], pipeline.records(step)
        rows, frames, _ = shape = loaded["prior"].shape
        shapes.add(shape)
        used = {"frame_budget": rows * frames, "max_rows": rows, "max_cells": math.prod(shape)}
        for name, value in used.items():
            assert value <= (batch[name] * batch["replicas"] or math.inf)
        if batch["size"]:
            assert rows == batch["size"] * batch["replicas"]
        else:
            assert rows % batch["row_multiple"] == rows % batch["replicas"] == 0
        assert loaded["valid"].tolist() == [record is not None for record in records]
        for row in np.flatnonzero(loaded["valid"]):
            source, number = (int(records[row][key][1:]) for key in ("source", "id"))
            assert loaded["mel"][row, 0, 0] == number
            assert [loaded["mlens"][row], loaded["tlens"][row]] == [*sources[source][0][number]]
        assert loaded["mlens"].min() > 0
    assert len(shapes) <= batch["max_shapes"]
    assert shapes == {spec["prior"].shape for spec in pipeline.specs(jax.devices()[0])}


@settings(max_examples=25)
@given(setups(), st.integers(1, 8), st.integers(0, 10**12))
def test_shards_joined_are_the_global_batch_and_then_filler(build, setup, count, step):
    pipeline = build(*setup)
    try:
        shards = [pipeline.dataset(index, count)[step] for index in range(count)]
    except ip.ConfigError as error:
        assume("more than double" not in str(error))
        raise
    whole = pipeline.dataset()[step]
    rows = len(whole["valid"])
    for name, value in whole.items():
        joined = np.stack([shard[name] for shard in shards]).reshape(-1, *value.shape[1:])
        np.testing.assert_array_equal(joined[:rows], value)
        assert len(joined) - rows < count
        assert name != "valid" or not joined[rows:].any()


@settings(max_examples=20)
@given(setups(), st.integers(0, 10**12))
def test_a_new_pipeline_over_a_copy_of_the_data_resumes_at_any_step(build, setup, step):
    first, second = build(*setup), build(*setup)
    with first.to_numpy(start_step=step) as unbroken, second.to_numpy() as resumed:
        next(unbroken)
        resumed.set_state(json.loads(json.dumps(unbroken.get_state())))
        for _ in range(3):
            np.testing.assert_equal(next(resumed), next(unbroken))
    assert names_in(first, step) == names_in(second, step)
