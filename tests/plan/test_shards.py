"""What the shard-aware order promises, whatever the shards, lanes and window."""

import collections
import json
import math
import pathlib
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import input_pipeline as ip
from tests import demos
from tests.demos import build_numbered, numbers_of
from tests.stores import epoch_of, names_in

GOLDEN = pathlib.Path(__file__).parents[1] / "golden/shard_order_v1.json"

shard_sizes = st.lists(st.sampled_from([1, 2, 7, 8, 30]), min_size=1, max_size=12)
orders = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**63 - 1),
        "shuffle_lanes": st.sampled_from([8, 8, 3, 1, 0]),
        "shuffle_buffer": st.sampled_from([0, 0, 5, 1000]),
        "batch__size": st.sampled_from([4, 6, 8, 24]),
        "loader__threads": st.just(0),
        "num_epochs": st.just(2),
    }
)


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")

    def write(sizes):
        samples = map(demos.numbered, range(sum(sizes)))
        return demos.write_mds(tempfile.mkdtemp(dir=root), demos.NUMBERS, samples, sizes)

    return write


@settings(max_examples=30)
@given(
    st.lists(st.tuples(shard_sizes, st.sampled_from([1, 1, 2, 1.5])), min_size=1, max_size=2),
    orders,
)
def test_each_record_comes_as_often_as_its_weight_says(write, sources, order):
    weights = {f"sources__s{i}__weight": weight for i, (_, weight) in enumerate(sources)}
    pipeline = build_numbered(*(write(sizes) for sizes, _ in sources), **order, **weights)
    for epoch in (0, 1, 10**6):
        visits = collections.Counter((r["source"], r["id"]) for r in epoch_of(pipeline, epoch))
        for i, (sizes, weight) in enumerate(sources):
            own = [count for (source, _), count in visits.items() if source == f"s{i}"]
            assert len(own) == sum(sizes)
            assert set(own) <= {math.floor(weight), math.ceil(weight)}


@settings(max_examples=15)
@given(shard_sizes, orders, st.sampled_from([2, 3, 4]), st.data())
def test_a_run_resumes_exactly_on_any_number_of_hosts(write, sizes, order, hosts, data):
    pipeline = build_numbered(write(sizes), **order)
    batches = pipeline.to_numpy()
    for _ in range(data.draw(st.integers(0, 2 * pipeline.steps_per_epoch))):
        next(batches)
    state = json.loads(json.dumps(batches.get_state()))
    resumed = [pipeline.to_numpy(host, hosts) for host in range(hosts)]
    for own in resumed:
        own.set_state(state)
    rows = [
        b["observation"]["arm_jp"][b["valid"], 0]
        for step in zip(*resumed, strict=True)
        for b in step
    ]
    assert [number for own in rows for number in own] == numbers_of(batches)


def test_a_lane_reads_a_few_shards_at_a_time_and_epochs_differ(write):
    pipeline = build_numbered(write([16] * 64), batch__size=16)
    uses = collections.defaultdict(list)
    for step in range(pipeline.steps_per_epoch):
        for row, record in enumerate(pipeline.records(step)):
            uses[row // 2, record["path"]].append(step)
    assert len(uses) <= 64 + 2 * 8  # Only the shards at a lane's ends are shared with another.
    assert max(steps[-1] - steps[0] for steps in uses.values()) < 2 * 16 // 2
    first, second = ([r["id"] for r in epoch_of(pipeline, epoch)] for epoch in (0, 1))
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 16


@pytest.mark.parametrize("setting", ["shuffle_lanes", "shuffle_buffer"])
def test_a_state_records_the_lanes_and_the_window(write, setting):
    folder = write([8, 8])
    state = build_numbered(folder).to_numpy().get_state()
    with pytest.raises(ip.StateError, match=f"{setting} was .* and is now 4"):
        build_numbered(folder, **{setting: 4}).to_numpy().set_state(state)


def golden_pipeline(write):
    folders = write([5, 9, 1, 7, 6, 8, 3, 9, 4]), write([4, 6, 3])
    settings = {"seed": 7, "batch__size": 12, "sources__s1__weight": 1.5, "num_epochs": 0}
    return build_numbered(*folders, batch__remainder="fill", **settings)


def test_a_saved_state_goes_on_in_the_order_that_followed_it(write):
    saved, pipeline = json.loads(GOLDEN.read_text()), golden_pipeline(write)
    batches = pipeline.to_numpy()
    batches.set_state(saved["state"])
    assert batches.get_state() == saved["state"]
    assert len(saved["next_batches"]) > pipeline.steps_per_epoch
    for step, names in enumerate(saved["next_batches"], saved["state"]["step"]):
        assert " ".join(names_in(pipeline, step)) == names
